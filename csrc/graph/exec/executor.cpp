#include "graph/exec/executor.h"

#include <c10/util/Exception.h>

#include <algorithm>

#include "config/callbacks.h"
#include "graph/aten/aten_call.h"
#include "graph/diagnostics/metrics.h"
#include "graph/exec/failures.h"
#include "graph/exec/policy.h"
#include "graph/exec/run_queue.h"
#include "graph/exec/small_ops.h"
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
};

std::vector<NodePtr> nodes_of(std::span<const ArrayPtr> arrays) {
  std::vector<NodePtr> nodes;
  for (const ArrayPtr& array : arrays) {
    if (array->node) nodes.push_back(array->node);
  }
  return nodes;
}

Trace trace_of(std::vector<NodePtr> roots) {
  std::lock_guard lock(state_mutex());
  return trace_to_run(std::move(roots));
}

// Other threads may launch during the compile. If they run a part of the trace, it becomes the rest.
void await_compilation(Compilation& compilation, Trace& trace, std::string_view cause) {
  // Collectives must start in the order in which all processes have recorded them.
  if (!compilation.communicates()) LaunchLock::released_during([&] { compilation.wait(); });
  finish_compilation(compilation, trace, cause);
  make_room_for_a_run();
  std::vector<NodePtr> still_pending = nodes_of(trace.outputs);
  auto is_lost = [](const ArrayPtr& input) { return input->poison != nullptr; };
  if (still_pending.size() == trace.outputs.size() && std::ranges::none_of(trace.inputs, is_lost)) return;
  trace = {};
  trace = trace_of(std::move(still_pending));
}

void run_trace(Trace trace, std::string_view cause) {
  if (!trace.outputs.empty() && settings()->watch_runs) callbacks().before_run(trace.graph, cause);
  for (bool cached = true; !trace.outputs.empty(); cached = false) {
    Choice choice = choose_tier(trace, cause);
    if (choice.compilation) {
      await_compilation(*choice.compilation, trace, cause);
    } else if (choice.program) {
      if (cached) count("CachedCompile");
      return start_run(trace, std::move(choice.program));
    } else {
      Timer timer(execution_metric(), "xla::interpret");
      count("InterpretedRuns");
      return run_interpreted(trace);
    }
  }
}

void run_nodes(std::vector<NodePtr> roots, std::string_view cause) {
  make_room_for_a_run();
  run_trace(trace_of(std::move(roots)), cause);
}

// Returns the ops that the arrays need and that are not small.
std::vector<NodePtr> interpret_small_ops(std::span<const ArrayPtr> arrays) {
  std::shared_ptr<const Settings> current = settings();
  std::unique_lock lock(state_mutex());
  auto [small, large] = split_by_size(arrays, *current);
  lock.unlock();
  if (small.empty()) return large;
  for (const NodePtr& node : small) finish_runs_of(node->operands);
  Trace trace = trace_of(std::move(small));
  for (Graph::Input& input : trace.graph.inputs) input.donatable = false;  // A run in the queue may be reading it.
  runtime::start();
  count("SmallOpsOnHost", std::ssize(trace.graph.instructions));
  run_interpreted(trace);
  return large;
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
  if (std::ranges::any_of(arrays, pending)) run_nodes(nodes_of(arrays), cause);
}

}  // namespace

void launch_pending(std::string_view cause) {
  if (!anything_pending()) return;
  LaunchLock launch_lock;
  make_room_for_a_run();
  std::unique_lock lock(state_mutex());
  Trace trace = trace_to_run(take_pending());
  lock.unlock();
  run_trace(std::move(trace), cause);
}

std::shared_ptr<const Program> compile_pending() {
  LaunchLock launch_lock;
  finish_all_runs();
  std::unique_lock lock(state_mutex());
  Trace trace = trace_to_run(peek_pending());
  lock.unlock();
  if (trace.outputs.empty()) return nullptr;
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

void read_on_host(const ArrayPtr& array, const std::function<void(const at::Tensor&)>& reader) {
  runtime::BufferPtr buffer = buffers_of({&array, 1})[0];
  Timer timer("TransferFromDeviceTime", "xla::download");
  Geometry geometry = Geometry::contiguous(runtime::type_of(*buffer));
  if (!runtime::strides_of(*buffer).empty()) geometry.strides = runtime::strides_of(*buffer);
  runtime::read_on_host(*buffer, [&](const void* data) { reader(tensor_over(const_cast<void*>(data), geometry)); });
}

}  // namespace lazuli::graph
