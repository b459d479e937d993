// cuDNN reads a convolution's weight with its input channels last, so in row-major order each step would transpose the
// weight, its gradient and the optimizer's state. Where the target asks for it, their buffers are kept in that order.
// They are known by their shape, which finds them through casts and bodies. A wrong guess only costs a transpose.
#pragma once

#include <set>

#include "graph/ir/graph.h"

namespace lazuli::graph {

/// The shapes of the graph's convolution weights, and of its inputs that are stored channels last already.
std::set<hlo::Ints> channels_last_shapes(const Graph& graph);

}  // namespace lazuli::graph
