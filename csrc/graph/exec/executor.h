// Runs pending work, interpreted or compiled. Recording overlaps the compiled runs in the queue: a launch waits only
// for room there, and a host read only for the runs that it depends on. Both raise the errors of this thread's ops that
// are known by then. The outputs that depend on a failed op are poisoned, and raise with the cause when read. The
// writes after it are taken back, as graph/ir/writes.h describes.
#pragma once

#include <span>

#include "graph/ir/graph.h"

namespace at {
class Tensor;
}

namespace lazuli::graph {

struct Program;

/// Launches all that is pending. If that cannot be compiled, it throws, and leaves the nodes to be run by whoever reads
/// them. If it would not fit, the op at which it outgrows the memory fails, and the nodes before it are left so.
/// `cause` completes the sentence "the graph was run by ...".
void launch_pending(std::string_view cause);
/// Launches what these arrays need, which the host is about to read, and the checks that were recorded before that.
void launch(std::span<const ArrayPtr> arrays, std::string_view cause);
/// Launches the collectives recorded so far, for which other processes may be waiting.
void launch_collectives(std::string_view cause);
/// Compiles what `launch_pending` would run, and leaves it pending. Null if there is nothing.
std::shared_ptr<const Program> compile_pending();
/// Waits for all runs.
void wait();
/// How many compiled programs are in memory.
size_t programs_cached();
/// The number of the latest compiled run, and whether that run and all before it have ended. Neither waits for a run.
uint64_t latest_run();
bool has_ended(uint64_t run);
/// Computes arrays, and waits. Nothing is donated while the caller holds its array.
std::vector<runtime::BufferPtr> buffers_of(std::span<const ArrayPtr> arrays);
/// Computes an array, waits, and shows it to `reader` as a dense tensor, on the host or the ATen device, which is
/// valid only during the call.
void read(const ArrayPtr& array, const std::function<void(const at::Tensor&)>& reader);

/// Thrown when the value of an array inside a scope is asked for.
struct NoValue : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace lazuli::graph
