// The few ops that make `xla` a device: allocation, views, resizing and copies. The recorder serves all others.
#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/native/Resize.h>
#include <ATen/native/ResizeCommon.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/util/strides.h>
#include <torch/library.h>

#include "device/tensor/storage.h"
#include "device/tensor/transfer.h"
#include "device/tensor/view_chains.h"

namespace lazuli {
namespace {

using at::Tensor;
using c10::IntArrayRef;
using std::optional;

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<at::ScalarType> dtype,
                     optional<at::Layout> /*layout*/, optional<at::Device> device, optional<bool> pin_memory) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  if (device) check_device(*device);
  return make_empty(sizes, strides, c10::dtype_or_default(dtype));
}

Tensor empty(IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout> layout,
             optional<at::Device> device, optional<bool> pin_memory, optional<at::MemoryFormat> format) {
  if (format.value_or(at::MemoryFormat::Contiguous) == at::MemoryFormat::Contiguous) {
    return empty_strided(sizes, c10::contiguous_strides(sizes), dtype, layout, device, pin_memory);
  }
  at::TensorBase model = at::detail::empty_meta(sizes, at::kByte, format);
  return empty_strided(sizes, model.strides(), dtype, layout, device, pin_memory);
}

// ATen's `_to_copy` does not preserve strides on this device.
Tensor to_copy(const Tensor& self, optional<at::ScalarType> dtype, optional<at::Layout> layout,
               optional<at::Device> device, optional<bool> pin_memory, bool /*non_blocking*/,
               optional<at::MemoryFormat> format) {
  return at::empty_like(self, dtype, layout, device, pin_memory, format).copy_(self);
}

// ATen's `copy_` would call `_copy_from`, where a conjugated destination is replaced by a copy.
Tensor& copy_(Tensor& destination, const Tensor& source, bool /*non_blocking*/) {
  TORCH_CHECK(!destination._is_zerotensor(), "ZeroTensors are immutable");
  if (source._is_zerotensor()) return destination.zero_();
  if (destination.is_same(source) || destination.is_meta()) return destination;
  at::assert_no_internal_overlap(destination);
  at::assert_no_partial_overlap(destination, source);
  TORCH_CHECK_NOT_IMPLEMENTED(!source.is_meta(), "Cannot copy out of meta tensor; no data!");
  if (source.is_complex() && !destination.is_complex() && destination.scalar_type() != at::kBool) {
    TORCH_WARN_ONCE("Casting complex values to real discards the imaginary part");
  }
  assign(destination, source);
  return destination;
}

Tensor copy_from_and_resize(const Tensor& source, const Tensor& destination) {
  assign(destination.resize_(source.sizes()), source);
  return destination;
}

void set_geometry(const Tensor& self, IntArrayRef sizes, IntArrayRef strides, int64_t offset) {
  at::detail::check_size_nonnegative(sizes);
  size_t bytes = at::detail::computeStorageNbytes(sizes, strides, self.itemsize(), offset);
  if (bytes > self.storage().nbytes()) resize_storage(self, bytes);
  self.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
}

const Tensor& resize_(const Tensor& self, IntArrayRef sizes, optional<at::MemoryFormat> format) {
  if (self.sizes() != sizes) set_geometry(self, sizes, c10::contiguous_strides(sizes), self.storage_offset());
  if (format) {
    TORCH_CHECK(*format != at::MemoryFormat::Preserve, "Unsupported memory format ", *format);
    self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  }
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): ATen's signature.
}

Tensor& set_storage(Tensor& self, at::Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  at::native::checkSetStorage(self, std::move(storage), offset, sizes, strides);
  set_geometry(self, sizes, strides.empty() ? IntArrayRef(c10::contiguous_strides(sizes)) : strides, offset);
  return self;
}

Tensor& set_nothing(Tensor& self) { return self.set_(make_empty({0}, {1}, self.scalar_type())); }

at::Scalar item(const Tensor& self) { return to_host(self).item(); }

bool equal(const Tensor& a, const Tensor& b) {
  TORCH_CHECK(a.device() == b.device(), "equal expected tensors on one device, but got ", a.device(), " and ",
              b.device());
  return to_host(a).equal(to_host(b));
}

// With this, `Module.to` moves a parameter's data and keeps the Parameter, and so ties and earlier optimizers.
bool has_compatible_shallow_copy_type(const Tensor& self, const Tensor& from) {
  auto plain = [](const Tensor& t) {
    return (t.is_cpu() || t.is_xla()) && t.layout() == at::kStrided && !t.is_quantized();
  };
  return plain(self) && plain(from);
}

// `clone` shares the immutable array, so it is copy-on-write already.
Tensor lazy_clone(const Tensor& self) { return self.clone(); }

void record_stream(Tensor& /*self*/, at::Stream /*stream*/) {}

// ATen's own kernel for a view.
template <auto kKernel>
struct ViewOp;
template <typename... Arguments, Tensor (*kKernel)(const Tensor&, Arguments...)>
struct ViewOp<kKernel> {
  static Tensor call(const Tensor& self, Arguments... arguments) {
    shorten_view_chain(self);
    return kKernel(self, arguments...);
  }
};

TORCH_LIBRARY_IMPL(aten, XLA, m) {
  m.impl("alias", TORCH_FN(ViewOp<at::native::alias>::call));
  m.impl("empty.memory_format", TORCH_FN(empty));
  m.impl("empty_strided", TORCH_FN(empty_strided));
  m.impl("as_strided", TORCH_FN(ViewOp<at::native::as_strided_tensorimpl>::call));
  m.impl("view", TORCH_FN(ViewOp<at::native::view>::call));
  m.impl("_reshape_alias", TORCH_FN(ViewOp<at::native::_reshape_alias>::call));
  m.impl("unfold", TORCH_FN(ViewOp<at::native::unfold>::call));
  m.impl("view_as_real", TORCH_FN(at::native::view_as_real));
  m.impl("view_as_complex", TORCH_FN(at::native::view_as_complex));
  m.impl("resize_", TORCH_FN(resize_));
  m.impl("set_", TORCH_FN(set_nothing));
  m.impl("set_.source_Storage", TORCH_FN(at::native::set_));
  m.impl("set_.source_Tensor", TORCH_FN(at::native::set_tensor_));
  m.impl("set_.source_Storage_storage_offset", TORCH_FN(set_storage));
  m.impl("is_set_to", TORCH_FN(at::native::is_set_to));
  m.impl("_to_copy", TORCH_FN(to_copy));
  m.impl("_lazy_clone", TORCH_FN(lazy_clone));
  m.impl("copy_", TORCH_FN(copy_));
  m.impl("_copy_from_and_resize", TORCH_FN(copy_from_and_resize));
  m.impl("_local_scalar_dense", TORCH_FN(item));
  m.impl("equal", TORCH_FN(equal));
  m.impl("record_stream", TORCH_FN(record_stream));
  m.impl("_has_compatible_shallow_copy_type", TORCH_FN(has_compatible_shallow_copy_type));
}

TORCH_LIBRARY_IMPL(aten, AutogradXLA, m) {
  m.impl("_has_compatible_shallow_copy_type", TORCH_FN(has_compatible_shallow_copy_type));
}

}  // namespace
}  // namespace lazuli
