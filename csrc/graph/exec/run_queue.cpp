#include "graph/exec/run_queue.h"

#include <ATen/Parallel.h>
#include <c10/core/Device.h>

#include <algorithm>
#include <atomic>
#include <deque>

#include "graph/diagnostics/metrics.h"
#include "graph/exec/failures.h"
#include "graph/interpreter/interpreter.h"
#include "graph/ir/writes.h"
#include "runtime/cpu/host_call.h"

namespace lazuli::graph {
namespace {

struct Run {
  /// An input that is an output of an earlier run in the queue.
  struct Dependency {
    int input;
    uint64_t run;
    int output;
  };

  explicit Run(const Trace& trace) : outcome(trace) {}

  const Graph& graph() const { return program ? program->graph : interpreted_graph; }
  /// Waits for its end.
  std::vector<Failure> failed_checks() const;

  uint64_t number = 0;
  /// Null if it is interpreted, and then the next two are set. No run starts behind such a one.
  std::shared_ptr<const Program> program;
  Graph interpreted_graph;
  std::unique_ptr<DeferredChecks> deferred;
  std::vector<Dependency> dependencies;
  /// The results that have its checks, and on an accelerator, whether they have passed.
  runtime::BufferPtr checks, passed;
  /// Of its checks: the sequence number of the last, and their thread, if the run has only one.
  std::optional<uint64_t> last_check, thread;
  /// Whether its guards heed the run before it.
  bool follows = false;
  std::shared_ptr<const at::ThreadLocalState> profiler = profiler_state();
  std::mutex failures_mutex;
  Outcome outcome;
};

std::vector<Failure> Run::failed_checks() const {
  if (program) return program->interface.failed_checks(*checks);
  try {
    std::vector<Failure> failures = deferred->failures();
    runtime::end_loans();
    return failures;
  } catch (const c10::Error& error) {
    throw runtime::Error(error.what_without_backtrace());
  }
}

std::deque<std::unique_ptr<Run>>& queue() {
  static auto* instance = new std::deque<std::unique_ptr<Run>>;
  return *instance;
}

uint64_t started = 0;

// Host calls find their run here: one that has any is the last to start until it is finished.
std::atomic<Run*> latest = nullptr;

// A failed host call does not fail the run, so that the outputs which do not depend on it survive.
void dispatch_host_call(int64_t site, std::span<const runtime::Bytes> operands,
                        std::span<const runtime::Bytes> results) {
  Run& run = *latest;
  const Interface::HostCall& call = run.program->interface.host_calls[site];
  if (call.is_guarded && operands.back()[0] == std::byte{0}) return;
  operands = operands.first(call.byte_offsets.size());
  std::span<const runtime::Bytes> own_results = results.first(results.size() - (call.is_checked ? 1 : 0));
  c10::SmallVector<void*, 16> addresses;
  for (size_t i = 0; i < operands.size(); ++i) addresses.push_back(operands[i].data() + call.byte_offsets[i]);
  for (runtime::Bytes result : own_results) addresses.push_back(result.data());
  std::byte failed{0};
  try {
    std::span<void* const> all(addresses.data(), addresses.size());
    auto function = [&] { call.function(all.first(operands.size()), all.subspan(operands.size())); };
    run.profiler ? as_span_of(*run.profiler, call.name.c_str(), function) : function();
  } catch (...) {
    if (runtime::host_call_device().is_cpu()) {
      for (runtime::Bytes result : own_results) std::ranges::fill(result, std::byte{0});
    }
    failed = std::byte{1};
    std::lock_guard lock(run.failures_mutex);
    run.outcome.failures.push_back({std::current_exception(), call.instructions, call.is_checked});
  }
  if (call.is_checked) results.back()[0] = failed;
}

void note_checks_in_flight() {
  set_checks_in_flight(std::ranges::any_of(queue(), [](const auto& run) { return run->last_check.has_value(); }));
}

// Whether the trace's guards can be given the checks of this run.
bool can_follow(const Trace& trace, const Run& run) {
  return trace.graph.follows_checks && run.last_check && run.thread == trace.nodes[0]->thread &&
         *run.last_check < trace.nodes[trace.graph.guards[0].instruction]->sequence;
}

// Returns whether anything in it failed.
bool finish_oldest() {
  Run& oldest = *queue().front();
  std::vector<Failure>& failures = oldest.outcome.failures;
  try {
    std::vector<Failure> failed = oldest.failed_checks();
    failures.insert(failures.end(), failed.begin(), failed.end());
  } catch (const runtime::Error&) {
    failures.push_back({std::current_exception(), {}});
  }
  std::unique_ptr<Run> run = std::move(queue().front());
  queue().pop_front();
  Outcome& outcome = run->outcome;
  bool failed = !outcome.failures.empty() || !outcome.stops.empty() || !outcome.lost_inputs.empty();
  if (failed) {
    std::vector<std::exception_ptr> lost = outcome.settle(run->graph());
    for (const std::unique_ptr<Run>& later : queue()) {
      if (later->follows) later->outcome.stops = outcome.stops;
      for (auto [input, number, output] : later->dependencies) {
        if (number == run->number && lost[output]) later->outcome.lost_inputs[input] = lost[output];
      }
    }
  }
  note_checks_in_flight();
  return failed;
}

// After a failure all runs are finished, so that the errors that follow from it are not raised as new ones.
template <typename Condition>
void finish_runs_while(Condition condition) {
  for (bool failed = false; !queue().empty() && (failed || condition());) failed = finish_oldest() || failed;
  raise_own_error();
}

// Takes the nodes off the outputs, which frees the graph. An output whose result is null must then be poisoned.
void store_outputs(const Trace& trace, std::vector<runtime::BufferPtr> results, uint64_t run) {
  std::lock_guard lock(state_mutex());
  for (size_t i = 0; i < trace.outputs.size(); ++i) {
    LazyArray& output = *trace.outputs[i];
    output.buffer = std::move(results[i]);
    output.node.reset();
    output.run = run;
    output.result_index = static_cast<int>(i);
  }
  settle_checks(trace.checks);
}

}  // namespace

void make_room_for_a_run() {
  finish_runs_while([] {
    return queue().size() > 1 || runtime::device_type() == "CPU" || !queue().back()->program ||
           !queue().back()->program->interface.host_calls.empty();
  });
}

void finish_runs_of(std::span<const ArrayPtr> arrays) {
  uint64_t last = 0;
  for (const ArrayPtr& array : arrays) last = std::max(last, array->run);
  finish_runs_while([&] { return queue().front()->number <= last; });
}

void finish_all_runs() {
  finish_runs_while([] { return true; });
}

bool finish_runs_that_could_stop(const Trace& trace) {
  auto could_stop = [&](const std::unique_ptr<Run>& run) {
    bool follows = run == queue().back() && can_follow(trace, *run);
    return run->last_check && std::ranges::any_of(trace.writes, [&](const Trace::Write& write) {
             return write.created_at <= *run->last_check && !(follows && write.guarded);
           });
  };
  if (std::ranges::none_of(queue(), could_stop)) return false;
  finish_all_runs();
  return true;
}

uint64_t runs_started() { return started; }

bool is_running_up_to(uint64_t run) {
  return std::ranges::any_of(queue(), [&](auto& each) {
    return each->number <= run && !(each->program ? runtime::is_ready(*each->checks) : runtime::is_aten_idle());
  });
}

const char* execution_metric() { return settings()->eager ? "EagerOpExecuteTime" : "ExecuteTime"; }

void start_run(const Trace& trace, std::shared_ptr<const Program> program) {
  auto run = std::make_unique<Run>(trace);
  run->number = ++started;
  run->program = std::move(program);
  for (int i = 0; !queue().empty() && i < std::ssize(trace.inputs); ++i) {
    const LazyArray& input = *trace.inputs[i];
    if (input.run >= queue().front()->number) run->dependencies.push_back({i, input.run, input.result_index});
  }
  const Interface& interface = run->program->interface;
  if (!interface.checks.empty()) run->last_check = trace.nodes[interface.checks.back().instruction]->sequence;
  if (trace.thread_count == 1) run->thread = trace.nodes[0]->thread;
  run->follows = !queue().empty() && can_follow(trace, *queue().back());
  const runtime::Executable& executable = run->program->executable;
  runtime::Executable::Arguments arguments =
      executable.prepare(run->program->arguments(trace, run->follows ? queue().back()->passed : nullptr));
  runtime::end_loans();

  Timer timer(execution_metric(), "xla::run");
  count("CompiledRuns");
  auto sharing = static_cast<int>(interface.placement.partitioned ? runtime::devices().local.size() : 1);
  runtime::serve_host_calls(dispatch_host_call, std::max(at::get_num_threads() / sharing, 1));
  latest = run.get();
  std::vector<runtime::BufferPtr> results;
  try {
    results = executable.execute(arguments, interface.donated);
  } catch (...) {
    run->outcome.failures.push_back({std::current_exception(), {}});
    store_outputs(trace, std::vector<runtime::BufferPtr>(trace.outputs.size()), 0);
    run->outcome.settle(trace.graph);
    return raise_own_error();
  }
  run->checks = results[interface.checks_position];
  run->passed = results.back();
  count(interface.calls);
  store_outputs(trace, std::move(results), run->number);
  queue().push_back(std::move(run));
  note_checks_in_flight();
  if (queue().back()->profiler) finish_all_runs();  // Kernels must not write to a trace that has been closed.
}

void run_interpreted(const Trace& trace, std::optional<c10::Device> accelerator) {
  runtime::DeferredInterrupt until_the_outputs_are_stored;
  Interpreted result = interpret(trace, accelerator);
  if (result.checks) {
    auto run = std::make_unique<Run>(trace);
    run->number = ++started;
    run->interpreted_graph = trace.graph;
    if (std::optional<size_t> last = result.checks->last()) run->last_check = trace.nodes[*last]->sequence;
    run->deferred = std::move(result.checks);
    store_outputs(trace, std::move(result.outputs), run->number);
    queue().push_back(std::move(run));
    return note_checks_in_flight();
  }
  if (result.failures.empty()) return store_outputs(trace, std::move(result.outputs), 0);
  Outcome outcome(trace);
  outcome.failures = std::move(result.failures);
  outcome.interpreted = true;
  store_outputs(trace, std::move(result.outputs), 0);
  outcome.settle(trace.graph);
}

}  // namespace lazuli::graph
