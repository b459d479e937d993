// An xla tensor is an ordinary strided tensor. Its storage points at a cell, which holds the storage's current
// content as one datum, with the dense strides that it was written in. Views are ATen's own and record nothing; reading
// one records a strided read, and writing through one replaces the cell's datum.
#pragma once

#include <ATen/core/Tensor.h>

#include "graph/node.h"

namespace lazuli {

using graph::DatumPtr;
using graph::Geometry;
using GeometryPtr = std::shared_ptr<const Geometry>;

inline constexpr c10::DeviceIndex kDeviceCount = 1;
/// Throws unless `device` names a device that exists.
void check_device(c10::Device device);

/// Throws NotImplementedError for a dtype that XLA lacks.
hlo::DType dtype_of(at::ScalarType type);
at::ScalarType scalar_type_of(hlo::DType dtype);
Geometry geometry_of(const at::Tensor& tensor);

c10::Allocator* cell_allocator();
/// A tensor with no content yet; it reads as zeros.
at::Tensor make_empty(c10::IntArrayRef sizes, c10::IntArrayRef strides, at::ScalarType type);
/// `layout` is dense.
at::Tensor make_tensor(DatumPtr datum, GeometryPtr layout);
/// A contiguous one.
at::Tensor make_tensor(DatumPtr datum, const hlo::Type& type);
/// A tensor that stands for an argument of a body, and may not be written.
at::Tensor make_argument(const graph::ScopePtr& scope, const Geometry& like);

/// The tensor's elements, as a datum of its shape and dtype.
DatumPtr read(const at::Tensor& tensor);
/// The whole of the tensor's storage; null if that was never written.
DatumPtr read_storage(const at::Tensor& tensor);
/// Whether a storage that has a sharding, or is known to be replicated, stays that way.
enum class KeepSharding : uint8_t { No, Yes };
/// `value` has the tensor's shape and dtype.
void write(const at::Tensor& tensor, DatumPtr value, KeepSharding keep = KeepSharding::Yes);
/// Makes a storage larger, and keeps its content.
void grow_storage(const at::Tensor& tensor, size_t bytes);

/// `destination.copy_(source)`, where either may be on the host.
void assign(const at::Tensor& destination, const at::Tensor& source);
/// Computes the tensor, and returns its value on the CPU.
at::Tensor to_host(const at::Tensor& tensor);

}  // namespace lazuli
