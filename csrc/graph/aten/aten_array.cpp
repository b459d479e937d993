#include "graph/aten/aten_array.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>

#include "runtime/free_list.h"

namespace lazuli {
namespace {

using hlo::DType;
using Owner = runtime::Recycled<AtenArray>;

void delete_owner(void* owner) { delete static_cast<Owner*>(owner); }

bool same_strides(c10::IntArrayRef sizes, c10::IntArrayRef a, c10::IntArrayRef b) {
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (a[i] != b[i] && sizes[i] != 1) return false;
  }
  return true;
}

const hlo::Ints* strides_unless_row_major(const Geometry& geometry) {
  return geometry.is_row_major() ? nullptr : &geometry.strides;
}

}  // namespace

AtenArray::AtenArray(runtime::BufferPtr buffer, c10::Device device) {
  const hlo::Type& type = runtime::type_of(*buffer);
  if (std::optional<c10::Device> home = runtime::device_of(*buffer)) {
    buffer_ = buffer.get();
    type_ = &type;
    dtype_ = type.dtype;
    device_ = *home;
    if (const hlo::Ints& strides = runtime::strides_of(*buffer); !strides.empty()) strides_ = &strides;
    memory_ = {std::move(buffer), runtime::lend(*buffer_)};
  } else {
    tensor_ = allocate(Geometry::contiguous(type));
    runtime::download(*buffer, tensor_.data_ptr());
  }
  if (this->device() != device) *this = moved_to(device, AtenArray(*this).tensor());
}

AtenArray::AtenArray(const graph::Number& number) {
  static const auto& kTypes =
      *new std::array<hlo::Type, 4>{{{DType::Bool, {}}, {DType::I64, {}}, {DType::C128, {}}, {DType::F64, {}}}};
  auto hold = [&](const hlo::Type& type, auto value) {
    allocate_block(type);
    *static_cast<decltype(value)*>(data()) = value;
  };
  if (number.dtype == DType::Bool) {
    hold(kTypes[0], number.integer != 0);
  } else if (number.dtype == DType::I64) {
    hold(kTypes[1], number.integer);
  } else {
    hlo::is_complex(number.dtype) ? hold(kTypes[2], number.real) : hold(kTypes[3], number.real.real());
  }
}

void AtenArray::allocate_block(const hlo::Type& type) {
  type_ = &type;
  dtype_ = type.dtype;
  block_bytes_ = type.bytes();
  memory_ = runtime::allocate_array(block_bytes_);
}

AtenArray AtenArray::uninitialised(const Geometry& geometry) {
  auto bytes = static_cast<size_t>(geometry.type.bytes());
  if (bytes == 0 || bytes > runtime::kLargestListedArray) return allocate(geometry);
  AtenArray array;
  array.allocate_block(geometry.type);
  array.strides_ = strides_unless_row_major(geometry);
  return array;
}

hlo::Ints AtenArray::strides() const {
  if (!memory_) return tensor_.strides().vec();
  return strides_ != nullptr ? *strides_ : Geometry::contiguous(*type_).strides;
}

bool AtenArray::has_strides(const Geometry& geometry) const {
  if (!memory_) return lazuli::has_strides(tensor_, geometry.strides);
  return strides_ == nullptr ? geometry.is_row_major() : same_strides(type_->shape, *strides_, geometry.strides);
}

bool AtenArray::is_exclusive() const {
  return memory_ ? known_dense_ && memory_.use_count() == 1 : lazuli::is_exclusive(tensor_);
}

std::optional<AtenArray> AtenArray::try_view(const Geometry& view, int64_t offset) const {
  if (!memory_ || view.type.dtype != dtype_ || view.conjugated || view.negated) return std::nullopt;
  AtenArray array = *this;
  array.type_ = &view.type;
  array.strides_ = strides_unless_row_major(view);
  array.known_dense_ = array.strides_ == nullptr;
  array.offset_ += offset * byte_size(dtype_);
  return array;
}

AtenArray AtenArray::copy(const Geometry& geometry) const {
  if (!device().is_cpu()) return allocate(geometry, device()).copy_(AtenArray(*this).tensor());
  AtenArray result = uninitialised(geometry);
  bool rounds_number = geometry.type.rank() == 0 && geometry.type.dtype == DType::F32;
  if (rounds_number && dtype() == DType::F64) {
    *static_cast<float*>(result.data()) = static_cast<float>(*static_cast<const double*>(data()));
  } else if (rounds_number && dtype() == DType::I64) {
    *static_cast<float*>(result.data()) = static_cast<float>(*static_cast<const int64_t*>(data()));
  } else {
    AtenArray(result).tensor().copy_(AtenArray(*this).tensor());
  }
  return result;
}

at::Tensor AtenArray::tensor() && {
  if (!memory_) return std::move(tensor_);
  auto* owner = new Owner(std::move(*this));
  const AtenArray& array = *owner;
  at::DataPtr data(array.memory_.get(), owner, delete_owner, array.device_);
  int64_t bytes = array.buffer_ != nullptr ? runtime::type_of(*array.buffer_).bytes() : array.block_bytes_;
  at::Tensor tensor = recycled_tensor(recycled_storage(bytes, std::move(data), nullptr), dispatch_key_of(array.device_),
                                      scalar_type_of(array.dtype_));
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  array.strides_ == nullptr ? impl.set_sizes_contiguous(array.type_->shape)
                            : impl.set_sizes_and_strides(array.type_->shape, *array.strides_);
  impl.set_storage_offset(array.offset_ / byte_size(array.dtype_));
  return tensor;
}

const AtenArray* AtenArray::behind(const at::Tensor& tensor) {
  return tensor.storage().data_ptr().cast_context<Owner>(delete_owner);
}

runtime::BufferPtr AtenArray::buffer() && {
  // A buffer that was updated in place stays itself. If it is XLA's, the next compiled program needs no copy.
  auto same_buffer = [](const AtenArray& array) { return runtime::BufferPtr(array.memory_, array.buffer_); };
  if (memory_ && is_exclusive()) {
    if (buffer_ != nullptr && type_ == &runtime::type_of(*buffer_)) return same_buffer(*this);
    if (buffer_ == nullptr && type_->bytes() == block_bytes_)
      return runtime::adopt(*type_, std::move(memory_), strides_ != nullptr ? *strides_ : hlo::Ints());
  }
  at::Tensor tensor = std::move(*this).tensor();
  hlo::Type type{dtype_of(tensor.scalar_type()), tensor.sizes().vec()};
  bool usable = lazuli::is_exclusive(tensor) && tensor.nbytes() == tensor.storage().nbytes();
  auto strides = [&] { return tensor.is_contiguous() ? hlo::Ints() : tensor.strides().vec(); };
  const AtenArray* owner = behind(tensor);
  const runtime::Buffer* viewed = owner != nullptr ? owner->buffer_ : nullptr;
  if (usable && viewed != nullptr && runtime::type_of(*viewed) == type && runtime::strides_of(*viewed) == strides())
    return same_buffer(*owner);
  if (!usable || viewed != nullptr) tensor = allocate(Geometry::contiguous(type), tensor.device()).copy_(tensor);
  return runtime::adopt(std::move(type), {runtime::make_recycled<c10::Storage>(tensor.storage()), tensor.data_ptr()},
                        strides(), tensor.device());
}

Tensors tensors_of(AtenArrays arrays) {
  Tensors tensors;
  tensors.reserve(arrays.size());
  for (AtenArray& array : arrays) tensors.push_back(std::move(array).tensor());
  return tensors;
}

AtenArrays arrays_of(Tensors tensors) {
  return {std::make_move_iterator(tensors.begin()), std::make_move_iterator(tensors.end())};
}

bool is_exclusive(const at::Tensor& tensor) {
  if (tensor.use_count() > 1 || tensor.storage().use_count() > 1 || !tensor.is_non_overlapping_and_dense())
    return false;
  const AtenArray* owner = AtenArray::behind(tensor);
  return owner == nullptr || owner->memory_.use_count() == 1;
}

at::Tensor allocate(const Geometry& geometry, c10::Device device) {
  at::ScalarType dtype = scalar_type_of(geometry.type.dtype);
  if (device.is_cpu()) return at::detail::empty_strided_cpu(geometry.type.shape, geometry.strides, dtype);
  return at::empty_strided(geometry.type.shape, geometry.strides, at::TensorOptions(device).dtype(dtype));
}

at::Tensor moved_to(c10::Device device, const at::Tensor& tensor) {
  // CUDA has read memory that is not pinned by the time that the call returns.
  return tensor.device() == device ? tensor : tensor.to(device, /*non_blocking=*/device.is_cuda());
}

at::Tensor in_order_of(const Geometry& geometry, at::Tensor tensor) {
  if (has_strides(tensor, geometry.strides)) return tensor;
  Geometry dense = Geometry::ordered(geometry.type, geometry.order());
  return has_strides(tensor, dense.strides) ? tensor : allocate(dense, tensor.device()).copy_(tensor);
}

bool has_strides(const at::Tensor& tensor, c10::IntArrayRef strides) {
  return same_strides(tensor.sizes(), tensor.strides(), strides);
}

}  // namespace lazuli
