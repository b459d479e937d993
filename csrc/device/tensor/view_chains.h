// Autograd takes this device to have no strides, so it gives each view a copy of the whole chain of calls that led to
// it from its base. That is quadratic in a loop such as `rest = rest[1:]`.
#pragma once

#include <ATen/core/Tensor.h>

namespace lazuli {

/// Replaces the tensor's chain, if it has one, by one `as_strided`, as on the CPU. Call it before taking a view of it.
void shorten_view_chain(const at::Tensor& tensor);

}  // namespace lazuli
