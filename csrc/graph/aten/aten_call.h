// Leads from a recorded instruction back to ATen, for the kernels, fallbacks and interpreter that run it on the host.
#pragma once

#include "graph/aten/arguments.h"
#include "graph/ir/signature.h"

namespace lazuli {

using graph::Geometry;

/// What it takes to call a signature's op again.
struct graph::AtenCall {
  std::shared_ptr<const c10::FunctionSchema> schema;
  /// The arguments, with None for each xla tensor.
  Stack prototype{};
  /// Empty for a user's composite, which the dispatcher does not know.
  std::optional<c10::OperatorHandle> op{};
};

/// Throws NotImplementedError for a dtype that XLA lacks.
hlo::DType dtype_of(at::ScalarType type);
at::ScalarType scalar_type_of(hlo::DType dtype);
Geometry geometry_of(const at::Tensor& tensor);
std::vector<hlo::Type> types_of(const Tensors& tensors);
/// With the same order of dimensions, and no gaps or overlaps.
Geometry dense_geometry_of(const at::Tensor& tensor);

inline c10::DispatchKey dispatch_key_of(c10::Device device) {
  return device.is_cpu() ? c10::DispatchKey::CPU : c10::computeDispatchKey(at::kFloat, at::kStrided, device);
}

/// These two take their objects from the free lists. Only a storage with an allocator can be resized.
c10::Storage recycled_storage(int64_t bytes, at::DataPtr data, c10::Allocator* allocator);
at::Tensor recycled_tensor(c10::Storage storage, c10::DispatchKey device, at::ScalarType type);

at::Tensor meta_tensor(const Geometry& geometry);
/// A tensor that views this memory.
at::Tensor tensor_over(void* data, const Geometry& geometry, c10::Device device = at::kCPU);
/// The op's arguments around these operands. A number whose operand is a meta tensor keeps the value first seen.
Stack arguments_around(const graph::Signature& signature, const Tensors& operands);
/// Replaces only the numbers among such arguments.
void update_numbers(const graph::Signature& signature, const Tensors& operands, Stack& arguments);
/// Copies what a kernel returned into its results. Throws if their number, shapes or dtypes are wrong.
void copy_results(const std::string& kernel, const Tensors& returned, const Tensors& results);

}  // namespace lazuli
