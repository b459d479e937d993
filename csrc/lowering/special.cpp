// Special functions: error, gamma, zeta and the Bessel functions I, and orthogonal polynomials.
#include "lowering/numerics.h"

namespace lazuli::lowering {
namespace {

using std::numbers::pi;

// Beyond this, the asymptotic series below are accurate in float64.
constexpr double kAsymptotic = 25;

// The series that starts at 1, and whose kth term is the one before times `z * ratio(k)`.
Value series(V z, int terms, double (*ratio)(double)) {
  Value total = constant(z.dtype(), 1);
  for (int k = terms; k > 0; --k) total = 1 + total * (z * ratio(k));
  return total;
}

Value far_erfcx(V x) {
  return series(1 / square(x), 8, [](double k) { return 0.5 - k; }) / std::sqrt(pi) / x;
}

// exp(x ** 2) * erfc(x)
Value erfcx(V argument) {
  Value x = convert(argument, DType::F64);
  return where(x > kAsymptotic, far_erfcx(x), exp(square(x)) * unary("chlo.erfc", x));
}

LOWER_POINTWISE("erf", erf);
LOWER_POINTWISE("erfc", [](V x) {
  if (!target().has_xla_cpu_compiler) return unary("chlo.erfc", x);
  // XLA's gives zero where the result is denormal.
  return where(x > (x.dtype() == DType::F64 ? kAsymptotic : 9), exp(-square(x)) * far_erfcx(x), unary("chlo.erfc", x));
});
LOWER_POINTWISE("erfinv", [](V x) { return unary("chlo.erf_inv", x); });
LOWER_POINTWISE("special_erfcx", erfcx);
LOWER_POINTWISE("special_log_ndtr", [](V x) {
  Value t = convert(x, DType::F64) / std::numbers::sqrt2;
  Value scaled_tail = erfcx(abs(t)) / 2;
  return where(t < 0, log(scaled_tail) - square(t), log1p(-scaled_tail * exp(-square(t))));
});

// In the tails `2 p - 1` has lost the digits of `p`, so there Newton's method solves `log_ndtr(x) = log(p)`.
LOWER_POINTWISE("special_ndtri", [](V argument) {
  using std::numbers::sqrt2;
  Value p = convert(argument, DType::F64);
  Value tail = min(p, 1 - p);
  Value t = -2 * log(tail);
  Value x = sqrt(t - log(2 * pi * t));
  for (int i = 0; i < 4; ++i) {
    Value scaled = erfcx(x / sqrt2);
    x = x + (log(scaled / 2) + (t - square(x)) / 2) * scaled * std::sqrt(pi / 2);
  }
  x = where(tail == 0, highest(DType::F64), x);
  return where(tail < 0.01, where(p < 0.5, -x, x), sqrt2 * unary("chlo.erf_inv", 2 * p - 1));
});

// `Q(a, x)` by the first term of Temme's expansion, and `P(a, x)` if `side` is -1.
Value incomplete_gamma_for_large(V a, V x, double side) {
  Value excess = x / a - 1;
  Value eta = sign(excess) * sqrt(2 * max(excess - log1p(excess), 0));
  Value correction = where(abs(eta) < 1e-3, eta / 12 - 1.0 / 3, 1 / excess - 1 / eta);
  return unary("chlo.erfc", side * eta * sqrt(a / 2)) / 2 +
         side * correction * exp(-a * square(eta) / 2) * rsqrt(2 * pi * a);
}

// A series gives P below `a + 1`, and Lentz's method a continued fraction for Q above. Both take some `sqrt(a)` steps.
template <bool kUpper>
Value incomplete_gamma(V shape, V limit) {
  constexpr double kLarge = 1e5;
  Values operands = broadcast_all({convert(shape, DType::F64), convert(limit, DType::F64)});
  V a = operands[0];
  V x = operands[1];
  Value is_series = x < a + 1;
  double epsilon = target().has_64_bit_types ? 1e-15 : 2e-7;
  enum : uint8_t { kStep, kOpen, kTotal, kTerm, kRatio };
  auto advance = [&](const Values& now) {
    Value k = now[kStep] + 1;
    Value numerator = k * (a - k);
    Value denominator = x + 1 - a + 2 * k;
    Value term = where(is_series, now[kTerm] * x / (a + k), 1 / (denominator + numerator * now[kTerm]));
    Value ratio = denominator + numerator / now[kRatio];
    Value total = where(is_series, now[kTotal] + term, now[kTotal] * term * ratio);
    Value is_open = now[kOpen] & (abs(total - now[kTotal]) > epsilon * total);
    return Values{k, is_open, where(now[kOpen], total, now[kTotal]), term, ratio};
  };
  Value first = 1 / where(is_series, a, x + 1 - a);
  Values start{constant(DType::F64, 0), (a > 0) & (a < kLarge) & (x > 0), first, first,
               broadcast_to(highest(DType::F64), a.shape())};
  auto goes_on = [](const Values& now) { return amax(now[kOpen], all_dims(now[kOpen])) & (now[kStep] < 10000); };
  Value part = while_loop(start, goes_on, advance)[kTotal] * exp(a * log(x) - x - unary("chlo.lgamma", a));
  Value value = where(a < kLarge, where(kUpper ? ~is_series : is_series, part, 1 - part),
                      incomplete_gamma_for_large(a, x, kUpper ? 1 : -1));
  Value is_nothing = (x == 0) | is_inf(a);
  Value is_all = (a == 0) | is_inf(x);
  value = where(is_nothing, kUpper ? 1 : 0, where(is_all, kUpper ? 0 : 1, value));
  return where((a >= 0) & (x >= 0) & ~(is_nothing & is_all), value, std::numeric_limits<double>::quiet_NaN());
}

LOWER_POINTWISE("igamma", incomplete_gamma<false>);
LOWER_POINTWISE("igammac", incomplete_gamma<true>);

// The Hurwitz zeta function, the sum of `(q + k) ** -s` over k >= 0. XLA's series is accurate only for a positive `q`,
// so the terms that have a negative base are summed separately, as the difference of two series.
Value zeta(V exponent, V offset) {
  Values operands = broadcast_all({convert(exponent, DType::F64), convert(offset, DType::F64)});
  V s = operands[0];
  V q = operands[1];
  Value is_split = (q < 0) & (q != floor(q)) & (s == floor(s)) & (s > 1);
  Value fraction = q - floor(q);
  Value sums = binary("chlo.zeta", s, stack({where(is_split, fraction, q), 1 - fraction, 1 - q}, 0));
  auto part = [&](int64_t i) { return reshape(slice(sums, 0, i, i + 1), q.shape()); };
  return where(is_split, part(0) + pow(-1, s) * (part(1) - part(2)), part(0));
}

LOWER_POINTWISE("special_zeta special_zeta.self_scalar special_zeta.other_scalar", [](V s, V q) {
  Value is_pole = (s == 1) | ((q <= 0) & (q == floor(q)));
  return where(s < 1, std::numeric_limits<double>::quiet_NaN(), where(is_pole, highest(DType::F64), zeta(s, q)));
});

Value digamma(V x) { return where(x == 0, -1 / x, unary("chlo.digamma", x)); }

// Uses the reflection formula, as eager does, and so is huge but finite at the negative integers.
Value trigamma(V x) {
  Value right = binary("chlo.zeta", 2, where(x < 0.5, 1 - x, x));
  return where(x < 0.5, square(pi / sin(pi * x)) - right, right);
}

LOWER_POINTWISE("lgamma", [](V x) {
  return where(abs(x) < 0x1p-100, -log(abs(x)), unary("chlo.lgamma", x));  // XLA's takes no denormal number.
});
LOWER_POINTWISE("digamma", digamma);
LOWER_POINTWISE("polygamma", [](int64_t n, V x) {
  if (n <= 1) return n == 0 ? digamma(x) : trigamma(x);
  Value total = where((x <= 0) & (x == floor(x)), highest(DType::F64), zeta(constant(DType::F64, n + 1), x));
  return (n % 2 == 0 ? -1 : 1) * std::tgamma(static_cast<double>(n + 1)) * total;
});

// exp(-|x|) * I0(x)
Value bessel_i0e(V argument) {
  Value x = abs(convert(argument, DType::F64));
  Value near = series(square(x), 45, [](double k) { return 0.25 / (k * k); }) * exp(-x);
  Value far = series(1 / x, 18, [](double k) { return (2 * k - 1) * (2 * k - 1) / (8 * k); }) * rsqrt(2 * pi * x);
  return where(x > kAsymptotic, far, near);
}
Value bessel_i1e(V x) { return unary("chlo.bessel_i1e", x); }

LOWER_POINTWISE("special_i0e", bessel_i0e);
LOWER_POINTWISE("i0 special_modified_bessel_i0", [](V x) { return bessel_i0e(x) * exp(abs(convert(x, DType::F64))); });
LOWER_POINTWISE("special_i1e", bessel_i1e);
LOWER_POINTWISE("special_i1 special_modified_bessel_i1", [](V x) { return bessel_i1e(x) * exp(abs(x)); });
LOWER_POINTWISE("special_spherical_bessel_j0", [](V x) { return where(x == 0, 1, where(is_inf(x), 0, sin(x) / x)); });

// The polynomial of degree `n` by a three-term recurrence: p[0] = 1, p[1] = `first`, and p[k + 1] =
// `next(k, p[k], p[k - 1])`. It is 0 for a negative degree.
Value polynomial(V n, V first, const std::function<Value(V, V, V)>& next) {
  Value degree = convert(where(abs(n) < 0x1p63, n, -1), DType::I64);
  Value last = amax(degree, all_dims(degree));
  Type type{first.dtype(), result_type().shape};
  auto advance = [&](const Values& state) {
    V k = state[0];
    return Values{k + 1, where(k < degree, next(convert(k, type.dtype), state[1], state[2]), state[1]), state[1]};
  };
  Values end = while_loop(
      {constant(DType::I64, 1), broadcast_to(first, type.shape), full(type, 1)},
      [&](const Values& state) { return state[0] < last; }, advance);
  return where(degree > 0, end[1], convert(degree == 0, type.dtype));
}

// The four kinds differ in their polynomial of degree one, `Slope * x + Offset`. A shifted one lives on [0, 1].
template <int Slope, int Offset, bool Shifted = false>
Value chebyshev(V argument, V n) {
  Value x = Shifted ? 2 * argument - 1 : argument;
  return polynomial(n, Slope * x + Offset, [&](V /*k*/, V p, V before) { return 2 * x * p - before; });
}

LOWER_POINTWISE("special_chebyshev_polynomial_t", chebyshev<1, 0>);
LOWER_POINTWISE("special_chebyshev_polynomial_u", chebyshev<2, 0>);
LOWER_POINTWISE("special_chebyshev_polynomial_v", chebyshev<2, -1>);
LOWER_POINTWISE("special_chebyshev_polynomial_w", chebyshev<2, 1>);
LOWER_POINTWISE("special_shifted_chebyshev_polynomial_t", chebyshev<1, 0, true>);
LOWER_POINTWISE("special_shifted_chebyshev_polynomial_u", chebyshev<2, 0, true>);
LOWER_POINTWISE("special_shifted_chebyshev_polynomial_v", chebyshev<2, -1, true>);
LOWER_POINTWISE("special_shifted_chebyshev_polynomial_w", chebyshev<2, 1, true>);
LOWER_POINTWISE("special_hermite_polynomial_h", [](V x, V n) {
  return polynomial(n, 2 * x, [&](V k, V p, V before) { return 2 * (x * p - k * before); });
});
LOWER_POINTWISE("special_hermite_polynomial_he",
                [](V x, V n) { return polynomial(n, x, [&](V k, V p, V before) { return x * p - k * before; }); });
LOWER_POINTWISE("special_laguerre_polynomial_l", [](V x, V n) {
  return polynomial(n, 1 - x, [&](V k, V p, V before) { return ((2 * k + 1 - x) * p - k * before) / (k + 1); });
});
LOWER_POINTWISE("special_legendre_polynomial_p", [](V x, V n) {
  return polynomial(n, x, [&](V k, V p, V before) { return ((2 * k + 1) * x * p - k * before) / (k + 1); });
});

}  // namespace
}  // namespace lazuli::lowering
