// The interpreter's strided reads and writes. A view's strides refer to its storage's layout, which is eager's. The
// value of that storage may be in another memory order, such as the channels-last result of a convolution kernel.
#pragma once

#include "graph/aten/aten_array.h"

namespace lazuli::graph {

/// A view of `storage`'s own memory, if strides can express that.
AtenArray read_view(const Signature& signature, AtenArray array, int64_t offset);
/// The storage's new value, in its own memory if that is exclusive.
at::Tensor write_view(const Signature& signature, at::Tensor& storage, int64_t offset, at::Tensor update);
/// Whether two tensors of one shape have the same elements in memory.
bool is_same_view(const at::Tensor& view, const at::Tensor& other);

}  // namespace lazuli::graph
