#include "graph/exec/run_queue.h"

#include <ATen/Parallel.h>
#include <c10/core/Device.h>

#include <algorithm>
#include <atomic>
#include <deque>

#include "graph/diagnostics/metrics.h"
#include "graph/exec/failures.h"
#include "graph/interpreter/interpreter.h"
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

  explicit Run(const Trace& trace) : outputs(trace.outputs.begin(), trace.outputs.end()), threads(trace.threads) {}

  uint64_t number = 0;
  std::shared_ptr<const Program> program;  // Null if it is interpreted.
  std::vector<std::weak_ptr<LazyArray>> outputs;
  std::vector<Dependency> dependencies;
  std::vector<uint64_t> threads;  // That recorded each instruction.
  uint64_t launcher = user_thread();
  runtime::BufferPtr last_result;
  std::shared_ptr<const at::ThreadLocalState> profiler = profiler_state();
  std::mutex failures_mutex;
  std::vector<Failure> failures;
};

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
  c10::SmallVector<void*, 16> addresses;
  for (size_t i = 0; i < operands.size(); ++i) addresses.push_back(operands[i].data() + call.byte_offsets[i]);
  for (runtime::Bytes result : results) addresses.push_back(result.data());
  try {
    std::span<void* const> all(addresses.data(), addresses.size());
    auto function = [&] { call.function(all.first(operands.size()), all.subspan(operands.size())); };
    run.profiler ? as_span_of(*run.profiler, call.name.c_str(), function) : function();
  } catch (...) {
    if (runtime::host_call_device().is_cpu()) {
      for (runtime::Bytes result : results) std::ranges::fill(result, std::byte{0});
    }
    std::lock_guard lock(run.failures_mutex);
    run.failures.push_back({std::current_exception(), call.instructions});
  }
}

// Fails the instructions of `later` that read a lost output of `run`.
void pass_on(const std::exception_ptr& error, const Run& run, const std::vector<bool>& lost, Run& later) {
  const Graph& graph = later.program->graph;
  std::vector<bool> lost_inputs(graph.inputs.size());
  for (const Run::Dependency& each : later.dependencies) {
    if (each.run == run.number && lost[each.output]) lost_inputs[each.input] = true;
  }
  Failure failure{error, {}};
  for (size_t i = 0; i < graph.instructions.size(); ++i) {
    auto is_lost = [&](int id) -> bool { return id < 0 && lost_inputs[~id]; };
    if (std::ranges::any_of(graph.operands_of(graph.instructions[i]), is_lost)) failure.instructions.push_back(i);
  }
  std::lock_guard lock(later.failures_mutex);
  if (!failure.instructions.empty()) later.failures.push_back(std::move(failure));
}

// Poisons the outputs that depend on a failure, and queues each error for the thread that recorded the failing op.
void propagate_failures(Run& run, const Graph& graph) {
  std::ranges::stable_sort(run.failures, {}, &Failure::instructions);
  for (const Failure& failure : run.failures) {
    std::vector<bool> lost = failure.instructions.empty() ? std::vector(run.outputs.size(), true)
                                                          : graph.outputs_after(failure.instructions);
    for (const std::unique_ptr<Run>& later : queue()) pass_on(failure.error, run, lost, *later);
    std::exception_ptr poison = poison_for(failure.error);
    if (failure.instructions.empty()) keep_error_for(run.launcher, failure.error, poison);
    for (size_t instruction : failure.instructions) keep_error_for(run.threads[instruction], failure.error, poison);
    std::lock_guard lock(state_mutex());
    for (size_t i = 0; i < run.outputs.size(); ++i) {
      ArrayPtr output = run.outputs[i].lock();
      if (!output || output->poison || !lost[i]) continue;
      output->poison = poison;
      output->buffer.reset();
      output->node.reset();
    }
  }
}

// Returns whether anything in it failed.
bool finish_oldest() {
  Run& oldest = *queue().front();
  try {
    std::vector<Failure> failed = oldest.program->interface.failed_checks(*oldest.last_result);
    oldest.failures.insert(oldest.failures.end(), failed.begin(), failed.end());
  } catch (const runtime::Error&) {
    oldest.failures.push_back({std::current_exception(), {}});
  }
  std::unique_ptr<Run> run = std::move(queue().front());
  queue().pop_front();
  propagate_failures(*run, run->program->graph);
  return !run->failures.empty();
}

// After a failure all runs are finished, so that the errors that follow from it are not raised as new ones.
template <typename Condition>
void finish_runs_while(Condition condition) {
  for (bool failed = false; !queue().empty() && (failed || condition());) failed = finish_oldest() || failed;
  raise_own_error();
}

// Takes the nodes off the outputs, which frees the graph. An output whose result is null has been poisoned.
void store_outputs(const Trace& trace, std::vector<runtime::BufferPtr> results, uint64_t run) {
  std::lock_guard lock(state_mutex());
  for (size_t i = 0; i < trace.outputs.size(); ++i) {
    LazyArray& output = *trace.outputs[i];
    output.buffer = std::move(results[i]);
    output.node.reset();
    output.run = run;
    output.result_index = static_cast<int>(i);
  }
}

}  // namespace

void make_room_for_a_run() {
  finish_runs_while([] {
    return queue().size() > 1 || runtime::device_type() == "CPU" ||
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

uint64_t runs_started() { return started; }

bool is_running_up_to(uint64_t run) {
  return std::ranges::any_of(queue(),
                             [&](auto& each) { return each->number <= run && !runtime::is_ready(*each->last_result); });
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
  const runtime::Executable& executable = run->program->executable;
  const Interface& interface = run->program->interface;
  runtime::Executable::Arguments arguments = executable.prepare(run->program->arguments(trace));

  Timer timer(execution_metric(), "xla::run");
  count("CompiledRuns");
  auto sharing = static_cast<int>(interface.placement.partitioned ? runtime::devices().local.size() : 1);
  runtime::serve_host_calls(dispatch_host_call, std::max(at::get_num_threads() / sharing, 1));
  latest = run.get();
  std::vector<runtime::BufferPtr> results;
  try {
    results = executable.execute(arguments, interface.donated);
  } catch (...) {
    run->failures.push_back({std::current_exception(), {}});
    propagate_failures(*run, trace.graph);
    return raise_own_error();
  }
  run->last_result = results.back();
  count(interface.calls);
  store_outputs(trace, std::move(results), run->number);
  queue().push_back(std::move(run));
  if (queue().back()->profiler) finish_all_runs();  // Kernels must not write to a trace that has been closed.
}

void run_interpreted(const Trace& trace) {
  runtime::DeferredInterrupt until_the_outputs_are_stored;
  Interpreted result = interpret(trace);
  if (!result.failures.empty()) {
    Run run(trace);
    run.failures = std::move(result.failures);
    propagate_failures(run, trace.graph);
  }
  store_outputs(trace, std::move(result.outputs), 0);
}

}  // namespace lazuli::graph
