// Numerical building blocks that several families of lowerings share: type promotion, elementary functions, softmax.
#pragma once

#include <cmath>
#include <limits>
#include <numbers>

#include "lowering/lowering.h"

namespace lazuli::lowering {

/// Of GELU.
inline constexpr double kSqrt2OverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
inline constexpr double kGeluCubic = 0.044715;

/// Type promotion: `x` rounded to the result's dtype, then converted to that dtype's opmath type.
inline Value promote(V x) { return widen(convert(x, result_type().dtype)); }
/// `x` converted straight to the opmath type of the result's dtype.
inline Value unrounded(V x) { return convert(x, opmath_dtype(result_type().dtype)); }

/// A value per index of `dim`, shaped to broadcast against `x` and in its dtype.
inline Value along(V vector, V x, int64_t dim) {
  return reshape(convert(vector, x.dtype()), replace_at(Ints(x.rank(), 1), dim, vector.numel()));
}

/// A dot_general whose result stays in the opmath type, for when more is computed from it.
inline Value wide_dot(V a, V b, const DotDims& a_dims, const DotDims& b_dims) {
  return dot_general(a, b, a_dims, b_dims, opmath_dtype(a.dtype()));
}

/// The result is in the opmath type if the bias was added there.
inline Value linear(V x, V weight, const OptionalValue& bias) {
  DotDims features{{x.rank() - 1}};
  if (bias && !target().fuses_bias) return wide_dot(x, weight, features, {{1}}) + widen(*bias);
  Value product = dot_general(x, weight, features, {{1}});
  return bias ? product + *bias : product;
}

/// `x` times the weight, if there is one.
inline Value weighted(V x, const OptionalValue& weight) { return weight ? x * convert(*weight, x.dtype()) : x; }

inline Value square(V x) { return x * x; }
inline Value is_inf(V x) {
  return is_complex(x.dtype()) ? is_inf(real(x)) | is_inf(imag(x)) : ~is_finite(x) & ~is_nan(x);
}
/// Zero for NaN, as in PyTorch.
inline Value sign(V x) { return convert(x > 0, x.dtype()) - convert(x < 0, x.dtype()); }
inline Value trunc(V x) { return is_floating(x.dtype()) ? where(x < 0, ceil(x), floor(x)) : x; }
inline Value log_sigmoid(V x) { return min(x, 0) - log1p(exp(-abs(x))); }

/// A correctly rounded division, as in eager, so that 49 / 49 is 1. XLA would multiply by the reciprocal of a broadcast
/// divisor; the select prevents that by making the divisor depend on the dividend.
inline Value divide(V a, Operand b) { return is_floating(a.dtype()) ? a / where(is_nan(a), a, b) : a / b; }

/// Linear interpolation that is exact at weights 0 and 1.
inline Value lerp(V start, V end, V weight) {
  Value is_near_start = abs(weight) < 0.5;
  return where(is_near_start, start, end) + where(is_near_start, weight, weight - 1) * (end - start);
}

/// True for -0.0 too.
inline Value sign_bit(V x) {
  if (!is_floating(x.dtype())) return x < 0;
  return bitcast(widen(x), x.dtype() == DType::F64 ? DType::I64 : DType::I32) < 0;
}

/// For indices below `size`. Accelerators emulate 64-bit arithmetic.
inline DType index_dtype(int64_t size) { return size < std::numeric_limits<int32_t>::max() ? DType::I32 : DType::I64; }

inline int64_t count(V x, const Ints& dims) { return product(pick(x.shape(), dims)); }
inline Value mean(V x, const Ints& dims, bool keepdim = false) { return divide(sum(x, dims, keepdim), count(x, dims)); }

/// The terms of a numerically stable softmax, which is `exponentials / total`. All keep the reduced dimensions.
struct Softmax {
  Softmax(V x, const Ints& dims) : Softmax(x, dims, amax(x, dims, true)) {}
  Softmax(V x, const Ints& dims, V shift)
      : shift(shift), shifted(x - shift), exponentials(exp(shifted)), total(sum(exponentials, dims, true)) {}

  /// Where all of `x` is -inf, the probabilities and `logsumexp` are 0, not NaN.
  static Softmax safe(V x, const Ints& dims) {
    Value greatest = amax(x, dims, true);
    Value masked = greatest == lowest(x.dtype());
    Softmax softmax(x, dims, where(masked, 0, greatest));
    softmax.total = where(masked, 1, softmax.total);
    return softmax;
  }

  Value probabilities() const { return exponentials * (1 / total); }
  Value log_probabilities() const { return shifted - log(total); }
  Value logsumexp() const { return shift + log(total); }

  Value shift, shifted, exponentials, total;
};

inline Value softmax_backward(V grad, V probabilities, const Ints& dims) {
  return probabilities * (grad - sum(grad * probabilities, dims, true));
}

}  // namespace lazuli::lowering
