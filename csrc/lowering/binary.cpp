// Elementwise functions of several tensors: arithmetic, bits, comparisons and selection.
#include "lowering/numerics.h"

namespace lazuli::lowering {
namespace {

// Multiplying by the default `alpha` would clutter the program, and turn a complex infinity into NaN.
Value scaled(V x, V alpha) { return is_constant(2) ? x : alpha * x; }

LOWER_POINTWISE("add.Tensor add.Scalar", [](V a, V b, V alpha) { return a + scaled(b, alpha); });
LOWER_POINTWISE("sub.Tensor sub.Scalar", [](V a, V b, V alpha) { return a - scaled(b, alpha); });
LOWER_POINTWISE("rsub.Tensor rsub.Scalar", [](V a, V b, V alpha) { return b - scaled(a, alpha); });
LOWER_POINTWISE("mul.Tensor mul.Scalar", [](V a, V b) { return a * b; });
LOWER_POINTWISE("div.Tensor div.Scalar", [](V a, V b) { return divide(a, b); });
LOWER_POINTWISE("addcmul", [](V x, V a, V b, V value) { return x + value * a * b; });
LOWER_POINTWISE("addcdiv", [](V x, V a, V b, V value) { return x + value * a / b; });
LOWER_POINTWISE("lerp.Scalar lerp.Tensor", lerp);

Value copysign(V magnitude, V sign) { return where(sign_bit(sign), -abs(magnitude), abs(magnitude)); }

Value divisor(V b) {
  if (is_integer(b.dtype())) check(b != 0, "ZeroDivisionError: integer division or modulo by zero");
  return b;
}

// Whether a truncating division, which left `rest`, rounded up.
Value rounded_up(V rest, V b) { return (rest != 0) & ((rest < 0) != (b < 0)); }

Value floor_divide(V a, V b) {
  Value rest = a % divisor(b);
  Value excess = convert(rounded_up(rest, b), a.dtype());
  if (is_integer(a.dtype())) return a / b - excess;
  // As in Python. The floor of `a / b` would be off by one where that quotient rounds up to an integer.
  Value quotient = divide(a - rest, b) - excess;
  Value nearest = where(quotient - floor(quotient) > 0.5, floor(quotient) + 1, floor(quotient));
  return where(b == 0, a / b, where(quotient == 0, copysign(quotient, a / b), nearest));
}

LOWER_POINTWISE("floor_divide floor_divide.Scalar", floor_divide);
LOWER_POINTWISE("div.Tensor_mode div.Scalar_mode", [](V a, V b, std::optional<std::string_view> mode) {
  if (!mode) return divide(a, b);
  if (mode == "floor") return floor_divide(a, b);
  Value quotient = divide(a, divisor(b));
  // Eager rounds a low-precision quotient before it truncates, unless the divisor is a single number.
  return trunc(b.numel() == 1 ? quotient : promote(quotient));
});
LOWER_POINTWISE("fmod.Tensor fmod.Scalar", [](V a, V b) { return promote(a) % divisor(promote(b)); });
LOWER_POINTWISE("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", [](V a, V b) {
  Value modulus = promote(b);
  Value rest = promote(a) % divisor(modulus);
  return where(rounded_up(rest, modulus), rest + modulus, rest);
});

// By repeated squaring, so that it wraps around as eager's does.
Value integer_power(Value base, V exponent) {
  Value power = constant(base.dtype(), 1);
  Value vanishes = (exponent < 0) & (abs(base) != 1);
  for (int64_t bit = 0; bit < 8 * byte_size(base.dtype()); ++bit) {
    power = where((exponent >> bit) & 1, power * base, power);
    base = square(base);
  }
  return where(vanishes, 0, power);
}

Value natural_power(V x, uint64_t exponent) {
  if (exponent <= 1) return exponent == 0 ? constant(x.dtype(), 1) : x;
  Value even = square(natural_power(x, exponent / 2));
  return exponent % 2 == 0 ? even : even * x;
}

LOWER_POINTWISE("pow.Tensor_Tensor pow.Scalar",
                [](V a, V b) { return is_integer(a.dtype()) ? integer_power(a, b) : pow(promote(a), promote(b)); });
LOWER_POINTWISE("pow.Tensor_Scalar", [](V x, double exponent) {
  bool is_exact = is_integer(x.dtype()) || x.dtype() == DType::Bool;
  if (is_exact && (exponent < 0 || exponent > 0x1p53)) throw Unsupported("an integer power out of range");
  if (is_exact || exponent == 0 || exponent == 1 || exponent == 2 || exponent == 3) {
    return natural_power(x, static_cast<uint64_t>(exponent));
  }
  if (exponent == -1 || exponent == -2) return 1 / natural_power(x, static_cast<uint64_t>(-exponent));
  if (exponent == 0.5) return sqrt(x);
  return exponent == -0.5 ? rsqrt(x) : pow(x, promote(constant(x.dtype(), exponent)));
});

Value times_logarithm(V x, V y, V logarithm) { return where((x == 0) & ~is_nan(y), 0, x * logarithm); }

LOWER_POINTWISE("atan2", [](V a, V b) { return atan2(a, b); });
LOWER_POINTWISE("copysign.Tensor copysign.Scalar", copysign);
LOWER_POINTWISE("hypot", [](V a, V b) { return where(is_inf(a) | is_inf(b), highest(a.dtype()), abs(complex(a, b))); });
LOWER_POINTWISE("xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other",
                [](V x, V y) { return times_logarithm(x, y, log(y)); });
LOWER_POINTWISE("special_xlog1py special_xlog1py.self_scalar special_xlog1py.other_scalar",
                [](V x, V y) { return times_logarithm(x, y, log1p(y)); });
LOWER_COMPARISON("nextafter", [](V a, V b) { return binary("chlo.next_after", a, b); });
LOWER("complex", [](V a, V b) { return complex(a, b); });
LOWER("polar", [](V radius, V angle) { return complex(radius * cos(angle), radius * sin(angle)); });

LOWER_POINTWISE("bitwise_and.Tensor bitwise_and.Scalar bitwise_and.Scalar_Tensor", [](V a, V b) { return a & b; });
LOWER_POINTWISE("bitwise_or.Tensor bitwise_or.Scalar bitwise_or.Scalar_Tensor", [](V a, V b) { return a | b; });
LOWER_POINTWISE("bitwise_xor.Tensor bitwise_xor.Scalar bitwise_xor.Scalar_Tensor", [](V a, V b) { return a ^ b; });
LOWER_POINTWISE(
    "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar bitwise_left_shift.Scalar_Tensor "
    "__lshift__.Tensor __lshift__.Scalar",
    [](V a, V b) { return a << b; });
LOWER_POINTWISE(
    "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar bitwise_right_shift.Scalar_Tensor "
    "__rshift__.Tensor __rshift__.Scalar",
    [](V a, V b) { return a >> b; });

LOWER("logical_and", [](V a, V b) { return convert(a, DType::Bool) & convert(b, DType::Bool); });
LOWER("logical_or", [](V a, V b) { return convert(a, DType::Bool) | convert(b, DType::Bool); });
LOWER("logical_xor", [](V a, V b) { return convert(a, DType::Bool) ^ convert(b, DType::Bool); });

LOWER_COMPARISON("eq.Tensor eq.Scalar", [](V a, V b) { return a == b; });
LOWER_COMPARISON("ne.Tensor ne.Scalar", [](V a, V b) { return a != b; });
LOWER_COMPARISON("lt.Tensor lt.Scalar", [](V a, V b) { return a < b; });
LOWER_COMPARISON("le.Tensor le.Scalar", [](V a, V b) { return a <= b; });
LOWER_COMPARISON("gt.Tensor gt.Scalar", [](V a, V b) { return a > b; });
LOWER_COMPARISON("ge.Tensor ge.Scalar", [](V a, V b) { return a >= b; });

LOWER_POINTWISE("maximum clamp_min clamp_min.Tensor", [](V a, V b) { return max(a, b); });
LOWER_POINTWISE("minimum clamp_max clamp_max.Tensor", [](V a, V b) { return min(a, b); });
LOWER_POINTWISE("fmax", [](V a, V b) { return where(is_nan(b) | (a > b), a, b); });
LOWER_POINTWISE("fmin", [](V a, V b) { return where(is_nan(b) | (a < b), a, b); });
LOWER_POINTWISE("clamp clamp.Tensor", [](V x, const OptionalValue& low, const OptionalValue& high) {
  Value raised = low ? max(x, *low) : x;
  return high ? min(raised, *high) : raised;
});

// Euclid's algorithm.
Value gcd(V a, V b) {
  auto step = [](const Values& now) {
    Value is_open = now[0] != 0;
    return Values{where(is_open, now[1] % now[0], 0), where(is_open, now[0], now[1])};
  };
  auto goes_on = [](const Values& now) { return amax(now[0] != 0, all_dims(now[0])); };
  return while_loop(broadcast_all({abs(a), abs(b)}), goes_on, step)[1];
}

LOWER_POINTWISE("gcd", gcd);
LOWER_POINTWISE("lcm", [](V a, V b) {
  Value common = gcd(a, b);
  return where(common == 0, 0, abs(a / common * b));
});

LOWER("where.self", [](V condition, V a, V b) {
  return where(condition, convert(a, result_type().dtype), convert(b, result_type().dtype));
});
LOWER("masked_fill.Scalar masked_fill.Tensor", [](V x, V mask, V value) {
  if (is_complex(value.dtype()) && !is_complex(x.dtype())) {
    check(imag(value) == 0, "a complex value cannot be converted to a real type without overflow");
  }
  return where(mask, convert(value, x.dtype()), x);
});

}  // namespace
}  // namespace lazuli::lowering
