// The Bessel functions J, Y and K, and Airy's. Each is a power series near zero, and Hankel's expansion or an integral
// further out. They are computed in float64, since the series cancel.
#include "lowering/numerics.h"

namespace lazuli::lowering {
namespace {

using std::numbers::pi;

// The sum of `coefficient(k) * z ** k`.
Value power_series(V z, int terms, const std::function<double(int)>& coefficient) {
  Value total = constant(z.dtype(), coefficient(terms - 1));
  for (int k = terms - 2; k >= 0; --k) total = total * z + coefficient(k);
  return total;
}

// Where a series has lost as many digits as the expansion lacks. That has twice as many terms.
int expansion_start() { return target().has_64_bit_types ? 13 : 6; }
int series_terms() { return target().has_64_bit_types ? 32 : 16; }

double hankel_coefficient(double order, int k) {
  return k == 0 ? 1 : hankel_coefficient(order, k - 1) * (4 * order * order - (2 * k - 1) * (2 * k - 1)) / (8 * k);
}

// `P cos(x - phase) - Q sin(x - phase)`. Subtracting the phase from a large `x` would round it away.
Value hankel_wave(V x, double order, double phase) {
  auto part = [&](int odd) {
    return power_series(-1 / square(x), expansion_start(),
                        [&](int k) { return hankel_coefficient(order, 2 * k + odd); });
  };
  Value p = part(0);
  Value q = part(1) / x;
  return cos(x) * (p * std::cos(phase) + q * std::sin(phase)) + sin(x) * (p * std::sin(phase) - q * std::cos(phase));
}

double digamma_of(int n) { return n == 1 ? -std::numbers::egamma : digamma_of(n - 1) + 1.0 / (n - 1); }

// With `direction` -1 the series of J, and with 1 that of I. `weighted` gives the one that Y and K add to it.
Value ascending(V x, int order, int direction, bool weighted) {
  Value total = power_series(direction * square(x) / 4, series_terms(), [&](int k) {
    double weight = weighted ? (digamma_of(k + 1) + digamma_of(k + 1 + order)) / 2 : 1;
    return weight / (std::tgamma(k + 1) * std::tgamma(k + 1 + order));
  });
  return order == 0 ? total : total * x / 2;
}

Value logarithmic(V x, int order, int direction) {
  return log(x / 2) * ascending(x, order, direction, false) - ascending(x, order, direction, true);
}

template <int kOrder>
Value bessel_j(V argument) {
  Value x = abs(convert(argument, DType::F64));
  Value far = hankel_wave(x, kOrder, (2 * kOrder + 1) * pi / 4) * rsqrt(pi / 2 * x);
  Value j = where(x < expansion_start(), ascending(x, kOrder, -1, false), far);
  return kOrder == 0 ? j : where(argument < 0, -j, j);
}

template <int kOrder>
Value bessel_y(V argument) {
  Value x = convert(argument, DType::F64);
  Value far = hankel_wave(x, kOrder, (2 * kOrder + 3) * pi / 4) * rsqrt(pi / 2 * x);
  Value near = 2 / pi * (logarithmic(x, kOrder, -1) - kOrder / x);
  return where(x == 0, lowest(DType::F64), where(x < expansion_start(), near, far));
}

// From 2 on, `exp(x) K(x)` is the integral over all u of `exp(-u ** 2) (1 + u ** 2 / x) ** order / sqrt(2 x + u ** 2)`,
// for which the trapezoid rule is exact to rounding.
template <int kOrder, bool kScaled>
Value bessel_k(V argument) {
  constexpr double kStep = 0.3;
  Value x = convert(argument, DType::F64);
  Value far = kStep * rsqrt(2 * x);
  for (int i = 1; i <= 20; ++i) {
    double squared = i * kStep * i * kStep;
    Value term = 2 * kStep * std::exp(-squared) * rsqrt(2 * x + squared);
    far = far + (kOrder == 0 ? term : term * (1 + squared / x));
  }
  Value near = kOrder == 0 ? -logarithmic(x, 0, 1) : logarithmic(x, 1, 1) + 1 / x;
  return where(x == 0, highest(DType::F64),
               kScaled ? where(x <= 2, near * exp(x), far) : where(x <= 2, near, far * exp(-x)));
}

LOWER_POINTWISE("special_bessel_j0", bessel_j<0>);
LOWER_POINTWISE("special_bessel_j1", bessel_j<1>);
LOWER_POINTWISE("special_bessel_y0", bessel_y<0>);
LOWER_POINTWISE("special_bessel_y1", bessel_y<1>);
LOWER_POINTWISE("special_modified_bessel_k0", bessel_k<0, false>);
LOWER_POINTWISE("special_modified_bessel_k1", bessel_k<1, false>);
LOWER_POINTWISE("special_scaled_modified_bessel_k0", bessel_k<0, true>);
LOWER_POINTWISE("special_scaled_modified_bessel_k1", bessel_k<1, true>);

// Ai decays for a positive `x`, so there its series cancels twice as many digits.
LOWER_POINTWISE("special_airy_ai", [](V argument) {
  constexpr double kThird = 1.0 / 3;
  Value x = convert(argument, DType::F64);
  auto solution = [&](double order) {
    auto coefficient = [&](int k) {
      return std::pow(3, -1 - order) / (std::tgamma(k + 1) * std::tgamma(k + 1 + order));
    };
    return power_series(x * x * x / 9, series_terms(), coefficient);
  };
  Value zeta = 2 * kThird * abs(x) * sqrt(abs(x));
  Value amplitude = rsqrt(pi * sqrt(abs(x)));
  int start = expansion_start() * 7 / 10;
  Value decay = power_series(1 / zeta, 2 * start, [](int k) { return hankel_coefficient(kThird, k); }) * exp(-zeta) / 2;
  Value far = amplitude * where(x > 0, decay, hankel_wave(zeta, kThird, pi / 4));
  Value is_near = where(x > 0, zeta < start, zeta < expansion_start());
  return where(is_inf(x), std::numeric_limits<double>::quiet_NaN(),
               where(is_near, solution(-kThird) - x * solution(kThird), far));
});

}  // namespace
}  // namespace lazuli::lowering
