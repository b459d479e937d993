// Dropout for the interpreter. XLA fuses its own, which keeps the same elements.
#pragma once

#include <ATen/core/Tensor.h>

namespace lazuli::kernels {

/// Whether dropout keeps each element of `x`.
at::Tensor dropout_mask(const at::Tensor& x, double p, int64_t key);

}  // namespace lazuli::kernels
