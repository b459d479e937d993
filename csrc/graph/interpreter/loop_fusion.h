// Loop fusion for the interpreter on the host. Consecutive instructions that work row by row on the same rows, such as
// those of a norm, a rotary embedding or an activation, run as one loop, and only the values that are read afterwards
// get memory. Each op still rounds its own result. A loop is planned at each run, for the strides that its operands
// have then, so a new shape costs nothing.
#pragma once

#include <c10/util/FunctionRef.h>

#include "graph/interpreter/frame.h"
#include "graph/interpreter/loop_ops.h"

namespace lazuli::graph {

/// Runs as many instructions from `first` on as make one loop, and returns their number, which may be 0. Nothing may
/// have failed. `op_at` gives null for an instruction that must run by itself, which the first is not.
size_t run_as_loop(const Graph& graph, size_t first, Frame& frame, c10::function_ref<const LoopOp*(size_t)> op_at);

}  // namespace lazuli::graph
