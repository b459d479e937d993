// An op with neither a lowering nor a decomposition runs ATen's kernel: as a custom call where it can, otherwise
// after a graph break, on the ATen device or the host. Either way it is counted, and an error in strict mode. It is
// warned about once, unless it has to read values, and graphs may be interpreted, which makes that cheap.
#pragma once

#include "device/record/operators.h"
#include "graph/ir/signature.h"

namespace lazuli {

bool can_fall_back_in_graph(const Operator& op);
graph::KernelPtr make_fallback_kernel(const Operator& op);
void report_fallback(const Operator& op, Arguments arguments);

/// Computes the operands, runs the op now, and reports that.
void break_graph_and_run_on_cpu(const Operator& op, Stack& stack);

}  // namespace lazuli
