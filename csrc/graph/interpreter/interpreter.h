// The interpreter runs a graph one instruction at a time: with a kernel where one accepts it, and
// otherwise with ATen. It frees each value after its last use, and lets an op overwrite an operand that nothing else
// will read. The caller must hold the launch lock, with no run in flight.
#pragma once

#include "graph/interpreter/deferred_checks.h"

namespace lazuli::graph {

struct Interpreted {
  /// Null for those that depend on a failure.
  std::vector<runtime::BufferPtr> outputs;
  std::vector<Failure> failures;
  /// On an accelerator, unless something has failed already: more failures are known once the run has ended.
  std::unique_ptr<DeferredChecks> checks;
};

/// On the host, or else in the queue of an accelerator's ATen device. It consumes the buffers of the donatable inputs,
/// and does not throw.
Interpreted interpret(const Trace& trace, std::optional<c10::Device> accelerator);

}  // namespace lazuli::graph
