#include "graph/exec/executor.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <ranges>
#include <set>

#include "config/callbacks.h"
#include "graph/aten/aten_call.h"
#include "graph/aten/clean_state.h"
#include "graph/diagnostics/metrics.h"
#include "graph/exec/failures.h"
#include "graph/exec/policy.h"
#include "graph/exec/rewrite.h"
#include "graph/exec/run_queue.h"
#include "graph/exec/segments.h"
#include "graph/exec/small_ops.h"
#include "graph/ir/updates.h"
#include "graph/ir/writes.h"
#include "runtime/cpu/host_call.h"

namespace lazuli::graph {
namespace {

// Needed to launch a run or to wait for one. Its holder may take the GIL, so the GIL is released first.
class LaunchLock {
 public:
  LaunchLock() {
    runtime::refuse_if_forked();
    TORCH_CHECK(!held && !runtime::inside_host_call(),
                "a kernel cannot use xla tensors or wait for the xla device, because it runs as part of a graph");
    mutex().lock();
    held = true;
  }
  ~LaunchLock() {
    held = false;
    mutex().unlock();
  }
  LaunchLock(LaunchLock&&) = delete;

  /// Lets other threads launch while the holder calls `function`, which must not throw.
  template <typename Function>
  static void released_during(Function function) {
    mutex().unlock();
    function();
    mutex().lock();
  }

 private:
  static std::mutex& mutex() {
    static auto* instance = new std::mutex;
    return *instance;
  }
  static inline thread_local bool held = false;
  runtime::WithoutGil without_gil_;
  c10::impl::ExcludeDispatchKeyGuard unseen_by_modes_{c10::python_ks};
};

std::vector<NodePtr> nodes_of(std::span<const ArrayPtr> arrays) {
  std::vector<NodePtr> nodes;
  for (const ArrayPtr& array : arrays) {
    if (array->node) nodes.push_back(array->node);
  }
  return nodes;
}

// Takes the state's lock, and then gets its roots. With `may_defer`, a pass may leave outputs pending.
Trace trace_of(const auto& roots, bool may_defer = false) {
  std::unique_lock lock(state_mutex());
  Trace trace = trace_to_run(roots());
  lock.unlock();
  guard_writes(trace);
  run_passes(trace, may_defer);
  return trace;
}

// Adds the pending checks that were recorded before this sequence number.
std::vector<NodePtr> with_checks(std::vector<NodePtr> nodes, uint64_t before = UINT64_MAX) {
  const std::vector<NodePtr>& checks = pending_checks();
  nodes.insert(nodes.end(), checks.begin(), std::ranges::lower_bound(checks, before, {}, &Node::sequence));
  return nodes;
}

// After a wait, in which other threads may have run a part of the trace or lost its inputs, it becomes the rest.
void refresh(Trace& trace) {
  std::vector<NodePtr> roots = nodes_of(trace.outputs);
  std::ranges::copy_if(trace.checks, std::back_inserter(roots), &Node::awaits_check);
  auto is_lost = [](const ArrayPtr& input) { return input->poison != nullptr; };
  if (roots.size() == trace.outputs.size() + trace.checks.size() && std::ranges::none_of(trace.inputs, is_lost)) return;
  trace = {};
  trace = trace_of([&] { return std::move(roots); });
}

void await_compilation(Compilation& compilation, Trace& trace, std::string_view cause) {
  // Collectives must start in the order in which all processes have recorded them.
  if (!compilation.communicates()) LaunchLock::released_during([&] { compilation.wait(); });
  finish_compilation(compilation, trace, cause);
  make_room_for_a_run();
  refresh(trace);
}

// The way to run the trace, which may have become empty.
Choice prepare(Trace& trace, std::string_view cause, Portion portion) {
  if (!trace.is_empty() && settings()->watch_runs && portion == Portion::Whole)
    callbacks().before_run(trace.graph, cause);
  for (bool cached = true;; cached = false) {
    if (finish_runs_that_could_stop(trace)) refresh(trace);
    if (trace.is_empty()) return {};
    if (portion != Portion::Whole) donate_only_written(trace);
    Choice choice = choose_tier(trace, cause, portion);
    if (choice.program && cached) count("CachedCompile");
    if (choice.program || !choice.segments.empty()) return choice;
    if (!choice.compilation) break;
    await_compilation(*choice.compilation, trace, cause);
  }
  if (runtime::target().is_accelerator) {  // The interpreter needs its inputs, and may overwrite what a run reads.
    finish_all_runs();
    refresh(trace);
    trace.graph.follows_checks = false;
  }
  return {};
}

void run_trace(Trace trace, std::string_view cause, Portion portion = Portion::Whole);

// Each segment is traced when its turn comes, so to the queue it is a graph like any other.
void run_in_segments(Trace trace, std::span<const size_t> lengths, std::string_view cause) {
  std::vector<NodePtr> nodes = std::move(trace.nodes);
  trace = {};
  auto next = nodes.begin();
  for (size_t length : lengths) {
    make_room_for_a_run();
    Trace segment = trace_of([&] {
      std::vector<NodePtr> roots;
      for (auto end = next + static_cast<int64_t>(length); next != end; ++next) {
        if (NodePtr node = std::move(*next); node->must_run()) roots.push_back(std::move(node));
      }
      return roots;
    });
    run_trace(std::move(segment), cause, next == nodes.end() ? Portion::LastSegment : Portion::Segment);
  }
}

void run_trace(Trace trace, std::string_view cause, Portion portion) {
  Choice choice;
  try {
    choice = prepare(trace, cause, portion);
  } catch (const TooLarge& refusal) {
    fail_before_running(*trace.nodes[refusal.instruction], refusal.error);
  } catch (const std::exception& error) {
    // They would bring what cannot be run into every later launch.
    if (std::lock_guard lock(state_mutex()); !is_interruption(error)) settle_checks(trace.checks);
    throw;
  }
  if (choice.program) return start_run(trace, std::move(choice.program));
  if (!choice.segments.empty()) return run_in_segments(std::move(trace), choice.segments, cause);
  if (trace.is_empty()) return;
  Timer timer(execution_metric(), "xla::interpret");
  count("InterpretedRuns");
  bool is_queued = portion == Portion::Whole && runtime::target().is_accelerator && may_interpret();
  run_interpreted(trace, is_queued ? runtime::aten_device() : std::nullopt);
}

// The pending reads of a small part of an array that the trace updates. Left behind, they would keep it from being
// updated in place.
std::vector<NodePtr> reads_left_behind(const Trace& trace) {
  std::set<const LazyArray*> updated;
  for (const Graph::Instruction& instruction : trace.graph.instructions) {
    int id = updates_a_small_part(*instruction.signature) ? trace.graph.operands_of(instruction)[0] : 0;
    if (id < 0 && !trace.graph.inputs[~id].donatable) updated.insert(trace.inputs[~id].get());
  }
  if (updated.empty()) return {};
  std::lock_guard lock(state_mutex());
  std::vector<NodePtr> reads = peek_pending();
  std::erase_if(reads, [&](const NodePtr& node) {
    return !reads_a_small_part(*node->signature) || !updated.contains(node->operands[0].get());
  });
  return reads;
}

void run_nodes(std::vector<NodePtr> roots, std::string_view cause) {
  make_room_for_a_run();
  auto with_earlier_checks = [&] {
    // An assertion comes after the values that it is about, as that of `linalg.inv` does, and must stop their read.
    std::vector<NodePtr> nodes = roots;
    std::ranges::copy_if(pending_checks(), std::back_inserter(nodes),
                         [](const NodePtr& node) { return node->signature->asserts; });
    uint64_t last = std::ranges::max(nodes, {}, &Node::sequence)->sequence;
    return with_checks(std::move(nodes), last);
  };
  Trace trace = trace_of(with_earlier_checks, true);
  if (std::vector<NodePtr> reads = reads_left_behind(trace); !reads.empty()) {
    trace = {};
    roots.insert(roots.end(), reads.begin(), reads.end());
    trace = trace_of(with_earlier_checks, true);
  }
  roots.clear();
  run_trace(std::move(trace), cause);
}

// Returns the ops that the arrays need and that are not small.
std::vector<NodePtr> interpret_small_ops(std::span<const ArrayPtr> arrays) {
  std::shared_ptr<const Settings> current = settings();
  std::unique_lock lock(state_mutex());
  NeededNodes needed = split_by_size(arrays, *current);
  lock.unlock();
  if (needed.small_and_ready.empty()) return needed.large;
  for (const NodePtr& node : needed.small_and_ready) finish_runs_of(node->operands);
  Trace trace = trace_of([&] { return std::move(needed.small_and_ready); });
  trace.graph.follows_checks = false;
  if (finish_runs_that_could_stop(trace)) refresh(trace);
  for (Graph::Input& input : trace.graph.inputs) input.donatable = false;  // A run in the queue may be reading it.
  runtime::start();
  count("SmallOpsOnHost", std::ssize(trace.graph.instructions));
  run_interpreted(trace);
  return needed.large;
}

void run_for(std::span<const ArrayPtr> arrays, std::string_view cause) {
  raise_own_error();
  for (const ArrayPtr& array : arrays) {
    if (array->scope && !array->scope->open) {
      throw NoValue("this tensor leaked from inside " + array->scope->name +
                    ": only the outputs of a composite may be used outside it");
    }
    if (array->scope) {
      throw NoValue("the body of " + array->scope->name +
                    " reads a tensor's value on the host, but a body is only recorded, so has no values");
    }
  }
  auto pending = [](const ArrayPtr& array) { return array->node != nullptr; };
  if (std::ranges::none_of(arrays, pending)) return;
  // Small ops are interpreted before the graph if their operands are ready, and after it if it does not need them.
  if (std::vector<NodePtr> large = interpret_small_ops(arrays); !large.empty()) {
    run_nodes(std::move(large), cause);
    if (std::ranges::none_of(arrays, pending)) return;
    interpret_small_ops(arrays);
  }
  while (std::ranges::any_of(arrays, pending)) run_nodes(nodes_of(arrays), cause);
}

}  // namespace

void launch_pending(std::string_view cause) {
  if (!anything_pending()) return;
  LaunchLock launch_lock;
  make_room_for_a_run();
  Trace trace = trace_of([] { return with_checks(take_pending()); });
  trace.ends_a_step = true;
  run_trace(std::move(trace), cause);
  std::lock_guard lock(state_mutex());
  forget_handed_over();
}

std::shared_ptr<const Program> compile_pending() {
  LaunchLock launch_lock;
  finish_all_runs();
  Trace trace = trace_of([] { return with_checks(peek_pending()); });
  if (trace.is_empty()) return nullptr;
  runtime::start();
  if (auto program = find_program(cache_key(trace.graph), trace.graph, *settings())) return program;
  Compilation compilation(trace.graph, {}, {"its program was asked for"});
  compilation.publish(trace, "compile_pending()");
  return compilation.program();
}

void launch(std::span<const ArrayPtr> arrays, std::string_view cause) {
  LaunchLock launch_lock;
  run_for(arrays, cause);
}

void launch_collectives(std::string_view cause) {
  auto last_collective = [] {
    std::lock_guard lock(state_mutex());
    auto checks = std::views::reverse(pending_checks());
    auto found = std::ranges::find_if(checks, [](const NodePtr& node) { return node->signature->communicates; });
    return found == checks.end() ? nullptr : *found;
  };
  if (!last_collective()) return;
  LaunchLock launch_lock;
  raise_own_error();
  if (NodePtr last = last_collective()) run_nodes({std::move(last)}, cause);
}

void wait() {
  LaunchLock launch_lock;
  finish_all_runs();
}

size_t programs_cached() {
  LaunchLock launch_lock;
  return cache_size();
}

uint64_t latest_run() {
  LaunchLock launch_lock;
  return runs_started();
}

bool has_ended(uint64_t run) {
  LaunchLock launch_lock;
  return !is_running_up_to(run);
}

std::vector<runtime::BufferPtr> buffers_of(std::span<const ArrayPtr> arrays) {
  LaunchLock launch_lock;
  run_for(arrays, "a host read");
  finish_runs_of(arrays);
  std::vector<runtime::BufferPtr> buffers;
  for (const ArrayPtr& array : arrays) {
    if (array->poison) raise_poison(array->poison);
    buffers.push_back(array->buffer);
  }
  return buffers;
}

void read(const ArrayPtr& array, const std::function<void(const at::Tensor&)>& reader) {
  runtime::BufferPtr buffer = buffers_of({&array, 1})[0];
  Timer timer("TransferFromDeviceTime", "xla::download");
  Geometry geometry = Geometry::contiguous(runtime::type_of(*buffer));
  if (std::optional<c10::Device> device = runtime::device_of(*buffer)) {
    if (!runtime::strides_of(*buffer).empty()) geometry.strides = runtime::strides_of(*buffer);
    reader(tensor_over(runtime::lend(*buffer), geometry, *device));
    return runtime::wait_for_aten();
  }
  runtime::read_on_host(*buffer, [&](const void* data) { reader(tensor_over(const_cast<void*>(data), geometry)); });
}

}  // namespace lazuli::graph
