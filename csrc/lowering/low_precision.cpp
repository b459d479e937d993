// Products of int8 and float8 matrices. The operands keep their types, so that a compiler can use its units for them.
#include "lowering/numerics.h"

namespace lazuli::lowering {
namespace {

LOWER("_int_mm", [](V a, V b) {
  return a.dtype() == b.dtype() ? dot_general(a, b, {{1}}, {{0}}, DType::I32)
                                : dot_general(promote(a), promote(b), {{1}}, {{0}});
});

Value times_int8(V input, V weight, int64_t dim) {
  return wide_dot(input, convert(weight, input.dtype()), {{input.rank() - 1}}, {{dim}});
}

LOWER("lazuli::int8_weight_mm", [](V a, V b) { return times_int8(a, b, 0); });
LOWER("lazuli::int8_weight_linear", [](V input, V weight, const OptionalValue& bias) {
  return bias ? times_int8(input, weight, 1) + widen(*bias) : times_int8(input, weight, 1);
});

// A scale for the whole operand, or one for each of the result's rows or columns.
Value scale_along(V scale, V product, int64_t dim) {
  if (scale.dtype() != DType::F32 ||
      (scale.numel() != 1 && scale.shape() != replace_at({1, 1}, dim, product.size(dim))))
    throw Unsupported("scales for blocks");
  return along(scale, product, dim);
}

Value scaled_product(V a, V b, V scale_a, V scale_b, const OptionalValue& bias) {
  Value product = dot_general(a, b, {{1}}, {{0}}, DType::F32);
  product = product * (scale_along(scale_a, product, 0) * scale_along(scale_b, product, 1));
  return bias ? product + along(*bias, product, 1) : product;
}

LOWER("_scaled_mm", [](V a, V b, V scale_a, V scale_b, const OptionalValue& bias, const OptionalValue& scale_result) {
  Value result = scaled_product(a, b, scale_a, scale_b, bias);
  return scale_result && byte_size(result_type().dtype) == 1 ? result * (1 / reshape(*scale_result, {})) : result;
});

LOWER("_scaled_mm_v2", [](V a, V b, const Values& scale_a, const Ints&, const Ints&, const Values& scale_b, const Ints&,
                          const Ints&, const OptionalValue& bias, std::optional<DType>, const Ints& contracted) {
  if (scale_a.size() != 1 || scale_b.size() != 1 || !contracted.empty()) throw Unsupported("scales for blocks");
  return scaled_product(a, b, scale_a[0], scale_b[0], bias);
});

}  // namespace
}  // namespace lazuli::lowering
