// Interprets branches and loops.
#pragma once

#include "graph/aten/aten_call.h"
#include "graph/ir/graph.h"

namespace lazuli::graph {

/// `run` interprets one body on its inputs, and `goes_on` reads a loop's condition. As XLA does on a GPU, the host
/// waits for each condition.
Tensors run_control_flow(const Signature& signature, Tensors operands, c10::Device device,
                         const std::function<Tensors(const Graph&, Tensors)>& run,
                         const std::function<bool(const at::Tensor&)>& goes_on);

}  // namespace lazuli::graph
