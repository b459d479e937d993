// An op with neither a lowering nor a decomposition runs ATen's CPU kernel: inside the graph where it can, otherwise
// by cutting the graph. Either way it is counted, warned about once, and an error in strict mode.
#pragma once

#include "device/operators.h"
#include "graph/settings.h"

namespace lazuli {

bool can_fall_back_in_graph(const Operator& op);
std::shared_ptr<const graph::Kernel> make_fallback_kernel(const Operator& op);
void report_fallback(const Operator& op);

/// Computes the operands, runs the op now, and reports that.
void cut_and_run_on_cpu(const Operator& op, Stack& stack);

void set_strict(bool strict);
bool is_strict();
/// Shows a warning at the user's line. The bindings set it.
extern void (*warn_user)(const std::string& message);

}  // namespace lazuli
