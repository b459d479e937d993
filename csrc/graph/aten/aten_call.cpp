#include "graph/aten/aten_call.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/from_blob.h>

namespace lazuli {

using hlo::DType;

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
  using Kind = graph::Argument::Kind;
  Stack stack = signature.aten->prototype;
  for (size_t i = 0; i < stack.size(); ++i) {
    const graph::Argument& argument = signature.arguments[i];
    auto operand = [&](int position) { return position < 0 ? c10::IValue() : c10::IValue(operands[position]); };
    if (argument.kind == Kind::TensorList) {
      c10::impl::GenericList list(stack[i].toList().elementType());
      for (int position : argument.operands) list.push_back(operand(position));
      stack[i] = list;
    } else if (argument.kind == Kind::Tensor && stack[i].isNone()) {
      stack[i] = operand(argument.operands[0]);
    } else if (argument.kind != Kind::Constant && !operands[argument.operands[0]].is_meta()) {
      const at::Tensor& number = operands[argument.operands[0]];
      if (argument.kind == Kind::Number) {
        bool above_int64 = stack[i].isUnsigned() && !stack[i].isInt();
        stack[i] = above_int64 ? number.to(at::kUInt64).item() : number.item();
      } else {
        at::Tensor scalar = number.to(stack[i].toTensor().scalar_type(), false, /*copy=*/number.use_count() > 1);
        scalar.unsafeGetTensorImpl()->set_wrapped_number(
            stack[i].toTensor().unsafeGetTensorImpl()->is_wrapped_number());
        stack[i] = scalar;
      }
    }
  }
  return stack;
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
