// Interprets branches and loops.
#pragma once

#include "graph/aten/aten_call.h"
#include "graph/ir/graph.h"

namespace lazuli::graph {

/// `run` interprets one body on its inputs.
Tensors run_control_flow(const Signature& signature, Tensors operands,
                         const std::function<Tensors(const Graph&, Tensors)>& run);

}  // namespace lazuli::graph
