// Functions of one tensor: copies, rounding, elementary functions, and the parts of complex numbers.
#include "lowering/numerics.h"

namespace lazuli::lowering {
namespace {

LOWER("clone _to_copy", [](V x) { return x; });

LOWER("abs", abs);
LOWER("neg", [](V x) { return -x; });
LOWER("signbit", sign_bit);
LOWER_POINTWISE("sign sgn", [](V x) {
  if (is_complex(x.dtype())) return where(x == 0, 0, complex(real(x) / abs(x), imag(x) / abs(x)));
  return x.dtype() == DType::Bool ? x : sign(x);
});

LOWER("bitwise_not", [](V x) { return ~x; });
LOWER("logical_not", [](V x) { return x == 0; });

LOWER("isnan", is_nan);
LOWER("isinf", is_inf);
LOWER("isposinf", [](V x) { return ~is_finite(x) & (x > 0); });
LOWER("isneginf", [](V x) { return ~is_finite(x) & (x < 0); });

double greatest_finite(DType dtype) {
  if (dtype == DType::F16) return 0x1.FFCp15;
  if (dtype == DType::BF16) return 0x1.FEp127;
  if (dtype == DType::F32) return std::numeric_limits<float>::max();
  if (dtype == DType::F64) return std::numeric_limits<double>::max();
  throw Unsupported("8-bit floats");
}

Value nan_to_num(V x, OptionalDouble nan, OptionalDouble positive, OptionalDouble negative) {
  if (is_complex(x.dtype())) {
    return complex(nan_to_num(real(x), nan, positive, negative), nan_to_num(imag(x), nan, positive, negative));
  }
  if (!is_floating(x.dtype())) return x;
  double limit = greatest_finite(x.dtype());
  Value finite = where(x == highest(x.dtype()), positive.value_or(limit), x);
  return where(is_nan(x), nan.value_or(0), where(x == lowest(x.dtype()), negative.value_or(-limit), finite));
}
LOWER("nan_to_num", nan_to_num);

LOWER_POINTWISE("floor", [](V x) { return is_floating(x.dtype()) ? floor(x) : x; });
LOWER_POINTWISE("ceil", [](V x) { return is_floating(x.dtype()) ? ceil(x) : x; });
LOWER_POINTWISE("round", [](V x) { return is_floating(x.dtype()) ? round(x) : x; });
LOWER_POINTWISE("trunc", trunc);
LOWER_POINTWISE("frac", [](V x) { return x - trunc(x); });
LOWER_POINTWISE("round.decimals", [](V x, int64_t decimals) {
  if (!is_floating(x.dtype())) throw Unsupported("integers");
  double scale = std::pow(10.0, std::abs(decimals));
  return decimals < 0 ? round(x / scale) * scale : round(x * scale) / scale;
});

// Exact at powers of the base, since programs take the floor or the ceiling of it.
Value logarithm(V x, double base) {
  if (is_complex(x.dtype())) return log(x) / std::log(base);
  Value y = log(convert(x, DType::F64)) / std::log(base);
  return x.dtype() == DType::F64 ? where(pow(base, round(y)) == x, round(y), y) : y;
}

LOWER_POINTWISE("reciprocal", [](V x) { return 1 / x; });
LOWER_POINTWISE("sqrt", sqrt);
LOWER_POINTWISE("rsqrt", rsqrt);
LOWER_POINTWISE("exp", exp);
LOWER_POINTWISE("expm1", expm1);
LOWER_POINTWISE("exp2", [](V x) { return pow(2, x); });
LOWER_POINTWISE("log", log);
LOWER_POINTWISE("log1p", log1p);
LOWER_POINTWISE("log2", [](V x) { return logarithm(x, 2); });
LOWER_POINTWISE("log10", [](V x) { return logarithm(x, 10); });

LOWER_POINTWISE("sin", sin);
LOWER_POINTWISE("cos", cos);
LOWER_POINTWISE("tan", [](V x) { return unary("stablehlo.tan", x); });
LOWER_POINTWISE("asin", [](V x) { return unary("chlo.asin", x); });
LOWER_POINTWISE("acos", [](V x) { return unary("chlo.acos", x); });
LOWER_POINTWISE("atan", [](V x) { return is_complex(x.dtype()) ? unary("chlo.atan", x) : atan2(x, 1); });
LOWER_POINTWISE("sinh", [](V x) { return (expm1(x) - expm1(-x)) / 2; });
LOWER_POINTWISE("cosh", [](V x) { return (exp(x) + exp(-x)) / 2; });
LOWER_POINTWISE("tanh", tanh);
LOWER_POINTWISE("asinh", [](V x) { return unary("chlo.asinh", x); });
LOWER_POINTWISE("acosh", [](V x) { return unary("chlo.acosh", x); });
LOWER_POINTWISE("atanh", [](V x) { return unary("chlo.atanh", x); });

LOWER("frexp.Tensor", [](V input) {
  Value x = widen(input);
  bool is_double = target().emitted(x.dtype()) == DType::F64;
  int64_t digits = is_double ? 52 : 23;
  int64_t bias = is_double ? 1022 : 126;
  Value bits = bitcast(abs(x), x.dtype() == DType::F64 ? DType::I64 : DType::I32);
  // A denormal number's bits are an integer with the same mantissa.
  Value is_denormal = (bits >> digits) == 0;
  Value normal = where(is_denormal, bitcast(convert(bits, x.dtype()), bits.dtype()), bits);
  Value exponent = (normal >> digits) - bias - convert(is_denormal, bits.dtype()) * (bias + digits);
  Value mantissa = bitcast((normal & ((int64_t{1} << digits) - 1)) | (bias << digits), x.dtype());
  Value is_regular = is_finite(x) & (bits != 0);
  return Values{where(is_regular, where(sign_bit(x), -mantissa, mantissa), x), where(is_regular, exponent, 0)};
});

LOWER("_conj_physical", conj);
LOWER("angle", [](V x) {
  if (is_complex(x.dtype())) return atan2(imag(x), real(x));
  Value y = promote(x);
  return where(is_nan(y), y, convert(y < 0, y.dtype()) * std::numbers::pi);
});

}  // namespace
}  // namespace lazuli::lowering
