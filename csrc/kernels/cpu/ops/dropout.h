// Dropout for the interpreter. XLA fuses its own, which keeps the same elements.
#pragma once

#include <ATen/core/Tensor.h>

namespace lazuli::kernels {

/// A part of a tensor: of each of its planes of `plane` elements, `count` from `first` on.
struct PlaneRange {
  int64_t plane, first, count;
};

/// Whether dropout keeps each element of `x`, which is that part of what it draws for.
at::Tensor dropout_mask(const at::Tensor& x, double p, int64_t key, PlaneRange part);

}  // namespace lazuli::kernels
