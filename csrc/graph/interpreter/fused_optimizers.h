// The recorded form of a fused optimizer is functional, and ATen's kernel for that copies the weights and their state.
#pragma once

#include "graph/aten/aten_call.h"

namespace lazuli::graph {

bool is_fused_optimizer(const Signature& signature);
/// Updates the operands that are exclusive in place, and copies of the others. It changes nothing if `passed` is
/// defined and false. No results mean that it declines.
Tensors step_in_place(const Signature& signature, Tensors& operands, const at::Tensor& passed);

}  // namespace lazuli::graph
