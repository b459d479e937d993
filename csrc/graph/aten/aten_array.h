// Arrays that ATen can address: as the interpreter holds them, as tensors, and as buffers. Each becomes the others
// without a copy wherever that is safe.
#pragma once

#include <c10/util/ScopeExit.h>

#include "graph/aten/aten_call.h"
#include "runtime/aten_device.h"

namespace lazuli {

/// A tensor, or where no op of ATen's has needed one, just memory and a geometry: making a tensor takes as long as
/// a small op does. It keeps its memory alive, but a geometry that it is given must outlive it.
class AtenArray {
 public:
  AtenArray() = default;
  AtenArray(at::Tensor tensor) : tensor_(std::move(tensor)) {}  // NOLINT(google-explicit-constructor)
  /// Waits for the buffer. Views it if it is in the device's memory, and otherwise copies it.
  AtenArray(runtime::BufferPtr buffer, c10::Device device);
  /// Unrounded, as eager has it.
  explicit AtenArray(const graph::Number& number);
  /// On the host. The geometry is dense.
  static AtenArray uninitialised(const Geometry& geometry);

  bool defined() const { return memory_ || tensor_.defined(); }
  void* data() const { return memory_ ? static_cast<std::byte*>(memory_.get()) + offset_ : tensor_.data_ptr(); }
  hlo::DType dtype() const { return memory_ ? dtype_ : dtype_of(tensor_.scalar_type()); }
  c10::Device device() const { return memory_ ? device_ : tensor_.device(); }
  hlo::Ints strides() const;
  bool is_row_major() const { return memory_ ? strides_ == nullptr : tensor_.is_contiguous(); }
  /// These two are as for tensors, below.
  bool has_strides(const Geometry& geometry) const;
  bool is_exclusive() const;

  /// A view of this memory, if that needs no tensor. This array must have the strides that the view's refer to.
  std::optional<AtenArray> try_view(const Geometry& view, int64_t offset) const;
  /// With the dtype and the dense strides of `geometry`.
  AtenArray copy(const Geometry& geometry) const;

  at::Tensor tensor() &&;
  /// Takes the memory over, in any order of dimensions, if nothing else uses it, and otherwise copies it. No two
  /// buffers share memory.
  runtime::BufferPtr buffer() &&;

 private:
  friend bool is_exclusive(const at::Tensor& tensor);

  void allocate_block(const hlo::Type& type);
  /// The array that a tensor's storage was made from, if any.
  static const AtenArray* behind(const at::Tensor& tensor);

  at::Tensor tensor_;
  // The rest is for an array that is no tensor.
  std::shared_ptr<void> memory_;
  const runtime::Buffer* buffer_ = nullptr;  // If `memory_` is a buffer's, it owns that.
  const hlo::Type* type_ = nullptr;
  const hlo::Ints* strides_ = nullptr;  // Null for row-major order.
  int64_t offset_ = 0;                  // In bytes.
  uint32_t block_bytes_ = 0;            // The size of `memory_`, unless it is a buffer's.
  hlo::DType dtype_{};
  c10::Device device_ = at::kCPU;
  bool known_dense_ = true;
};
using AtenArrays = c10::SmallVector<AtenArray, 5>;

Tensors tensors_of(AtenArrays arrays);
AtenArrays arrays_of(Tensors tensors);
/// Calls `function` on the arrays as tensors. They are left as it leaves them, also if it throws.
auto as_tensors(AtenArrays& arrays, const auto& function) {
  Tensors tensors = tensors_of(std::exchange(arrays, {}));
  auto restore = c10::make_scope_exit([&] { arrays = arrays_of(std::move(tensors)); });
  return function(tensors);
}

/// Whether the tensor is dense, and the only user of its memory, so that its owner may overwrite it.
bool is_exclusive(const at::Tensor& tensor);
/// An uninitialised tensor.
at::Tensor allocate(const Geometry& geometry, c10::Device device = at::kCPU);
/// The tensor itself if it is there. A copy to CUDA does not wait for the queue.
at::Tensor moved_to(c10::Device device, const at::Tensor& tensor);
/// The tensor if it has the geometry's strides, or the dense ones in that order; otherwise a copy with those.
at::Tensor in_order_of(const Geometry& geometry, at::Tensor tensor);
/// Whether its strides are these, but for those of dimensions of size 1, which mean nothing.
bool has_strides(const at::Tensor& tensor, c10::IntArrayRef strides);

}  // namespace lazuli
