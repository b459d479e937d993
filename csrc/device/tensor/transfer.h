// Copies between tensors, on the device and to and from the host.
#pragma once

#include <ATen/core/Tensor.h>

#include "graph/ir/node.h"

namespace lazuli {

/// `destination.copy_(source)`, where either may be on the host.
void assign(const at::Tensor& destination, const at::Tensor& source);
/// Computes the tensor, and returns its value on the CPU.
at::Tensor to_host(const at::Tensor& tensor);

/// In a replayed step, an array that depends on no tensor from outside and no random draw, such as a range of
/// positions, is the same at each call, and may be read. This returns such an array recorded again outside, and any
/// other as it is.
graph::ArrayPtr outside_any_scope(graph::ArrayPtr array);
/// As `tensor.cpu()`, but it may be the device's own memory, which the caller must not write.
at::Tensor borrow_on_host(const at::Tensor& tensor);

}  // namespace lazuli
