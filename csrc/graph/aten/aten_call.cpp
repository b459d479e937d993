#include "graph/aten/aten_call.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/from_blob.h>

#include "runtime/free_list.h"

namespace lazuli {

using hlo::DType;
using Kind = graph::Argument::Kind;

constexpr std::array kScalarTypes{at::kBool,         at::kChar,         at::kShort,    at::kInt,    at::kLong,
                                  at::kByte,         at::kUInt16,       at::kUInt32,   at::kUInt64, at::kFloat8_e4m3fn,
                                  at::kFloat8_e5m2,  at::kHalf,         at::kBFloat16, at::kFloat,  at::kDouble,
                                  at::kComplexFloat, at::kComplexDouble};  // In the order of DType.

DType dtype_of(at::ScalarType type) {
  const auto* found = std::ranges::find(kScalarTypes, type);
  TORCH_CHECK_NOT_IMPLEMENTED(found != kScalarTypes.end(), "the xla device has no dtype ", type);
  return static_cast<DType>(found - kScalarTypes.begin());
}

at::ScalarType scalar_type_of(DType dtype) { return kScalarTypes[static_cast<size_t>(dtype)]; }

Geometry geometry_of(const at::Tensor& tensor) {
  return {{dtype_of(tensor.scalar_type()), tensor.sizes().vec()}, tensor.strides().vec()};
}

std::vector<hlo::Type> types_of(const Tensors& tensors) {
  return hlo::map_vector(tensors, [](const at::Tensor& tensor) { return geometry_of(tensor).type; });
}

Geometry dense_geometry_of(const at::Tensor& tensor) {
  Geometry geometry = geometry_of(tensor);
  return Geometry::ordered(geometry.type, geometry.order());
}

c10::Storage recycled_storage(int64_t bytes, at::DataPtr data, c10::Allocator* allocator) {
  return {c10::make_intrusive<runtime::Recycled<c10::StorageImpl>>(c10::StorageImpl::use_byte_size_t(), bytes,
                                                                   std::move(data), allocator, allocator != nullptr)};
}

at::Tensor recycled_tensor(c10::Storage storage, c10::DispatchKey device, at::ScalarType type) {
  return at::detail::make_tensor<runtime::Recycled<c10::TensorImpl>>(std::move(storage), c10::DispatchKeySet(device),
                                                                     c10::scalarTypeToTypeMeta(type));
}

at::Tensor meta_tensor(const Geometry& geometry) {
  return at::detail::empty_strided_meta(geometry.type.shape, geometry.strides, scalar_type_of(geometry.type.dtype));
}

at::Tensor tensor_over(void* data, const Geometry& geometry, c10::Device device) {
  return at::for_blob(data, geometry.type.shape)
      .strides(geometry.strides)
      .options(at::TensorOptions(device).dtype(scalar_type_of(geometry.type.dtype)))
      .target_device(device)
      .make_tensor();
}

Stack arguments_around(const graph::Signature& signature, const Tensors& operands) {
  Stack stack;
  stack.reserve(signature.arguments.size() + 1);  // An `out` may follow.
  stack = signature.aten->prototype;
  for (size_t i = 0; i < stack.size(); ++i) {
    const graph::Argument& argument = signature.arguments[i];
    auto operand = [&](int position) { return position < 0 ? c10::IValue() : c10::IValue(operands[position]); };
    if (argument.kind == Kind::TensorList) {
      c10::impl::GenericList list(stack[i].toList().elementType());
      for (int position : argument.operands) list.push_back(operand(position));
      stack[i] = list;
    } else if (argument.kind == Kind::Tensor && stack[i].isNone()) {
      stack[i] = operand(argument.operands[0]);
    }
  }
  update_numbers(signature, operands, stack);
  return stack;
}

void update_numbers(const graph::Signature& signature, const Tensors& operands, Stack& arguments) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    const graph::Argument& argument = signature.arguments[i];
    const c10::IValue& first_seen = signature.aten->prototype[i];
    if (argument.kind != Kind::Number && (argument.kind != Kind::Tensor || first_seen.isNone())) continue;
    const at::Tensor& number = operands[argument.operands[0]];
    if (number.is_meta()) continue;
    if (argument.kind == Kind::Tensor) {
      at::Tensor scalar = number.to(first_seen.toTensor().scalar_type(), false, /*copy=*/number.use_count() > 1);
      scalar.unsafeGetTensorImpl()->set_wrapped_number(
          first_seen.toTensor().unsafeGetTensorImpl()->is_wrapped_number());
      arguments[i] = scalar;
    } else if (number.is_cpu() && number.scalar_type() == at::kFloat) {
      arguments[i] = static_cast<double>(*number.const_data_ptr<float>());
    } else {
      bool above_int64 = first_seen.isUnsigned() && !first_seen.isInt();
      arguments[i] = above_int64 ? number.to(at::kUInt64).item() : number.item();
    }
  }
}

void copy_results(const std::string& kernel, const Tensors& returned, const Tensors& results) {
  TORCH_CHECK(returned.size() == results.size(), kernel, " should return ", results.size(), " tensors, but returned ",
              returned.size());
  for (size_t i = 0; i < results.size(); ++i) {
    if (!results[i].defined()) continue;
    const at::Tensor& got = returned[i];
    TORCH_CHECK(got.defined() && got.device() == results[i].device() && got.sizes() == results[i].sizes() &&
                    got.dtype() == results[i].dtype(),
                kernel, " should return a ", c10::DeviceTypeName(results[i].device().type()), " tensor of dtype ",
                results[i].scalar_type(), " and shape ", results[i].sizes(), " as result ", i, ", but returned ",
                got.defined() ? c10::str("dtype ", got.scalar_type(), " and shape ", got.sizes(), " on ", got.device())
                              : "None");
    results[i].copy_(got);
  }
}

}  // namespace lazuli
