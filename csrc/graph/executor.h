// Runs pending work. At most one run is in flight: recording the next step overlaps it, and the next launch or host
// read first waits for it and raises whatever went wrong in it. The outputs that a failure reached are then lost, and
// raise with the cause when read; all others stay readable.
#pragma once

#include <span>

#include "graph/node.h"

namespace lazuli::graph {

/// Launches all that is pending. If that cannot be compiled or would not fit, it throws, and leaves the nodes to be
/// run by whoever reads them.
void launch_pending();
/// Launches what these datums need.
void launch(std::span<const DatumPtr> data);
/// Waits for the run in flight.
void wait();
/// Computes datums, and waits. Nothing is donated while the caller holds its datum.
std::vector<runtime::BufferPtr> buffers_of(std::span<const DatumPtr> data);
/// Computes a datum, waits, and copies it out in row-major order.
void download(const DatumPtr& datum, void* destination);

/// Thrown when the value of a datum inside a scope is asked for.
struct NoValue : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace lazuli::graph
