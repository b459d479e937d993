// The SIMD loops of `Primitives::elementwise`.
#pragma once

#include "kernels/cpu/simd/primitives.h"
#include "kernels/cpu/simd/vector.h"

namespace lazuli::kernels::LAZULI_ISA {

/// Near zero, where the formula would cancel, it is an odd minimax polynomial (Cephes).
[[gnu::always_inline]] inline Vec hyperbolic_tangent(Vec x) {
  const Bits sign = __builtin_bit_cast(Bits, x) & 0x80000000U;
  const Vec size = __builtin_bit_cast(Vec, __builtin_bit_cast(Bits, x) ^ sign);
  const Vec s = x * x;
  const Vec series =
      -0.333332819F + s * (0.133314422F + s * (-0.0537397156F + s * (0.0206390888F + s * -0.00570498873F)));
  const Vec far = 1 - 2 / (exponential(size > 10 ? splat(20) : 2 * size) + 1);
  return __builtin_bit_cast(Vec, __builtin_bit_cast(Bits, size >= 0.625F ? far : size + size * s * series) | sign);
}

[[gnu::flatten]] inline void elementwise(Elementwise function, Elements first, Elements second, float parameter,
                                         float* out, int64_t n) {
  const Vec first_element = splat(*first.data);
  const Vec second_element = splat(*second.data);
  const auto apply = [&](auto f) {
    for_each_vector(n, [&](int64_t i, int64_t count) {
      const Vec a = first.repeated ? first_element : load(first.data + i, count);
      store(out + i, f(a, second.repeated ? second_element : load(second.data + i, count)), count);
    });
  };
  switch (function) {
    case Elementwise::kAdd:
      return apply([=](Vec a, Vec b) { return a + parameter * b; });
    case Elementwise::kSubtract:
      return apply([=](Vec a, Vec b) { return a - parameter * b; });
    case Elementwise::kMultiply:
      return apply([](Vec a, Vec b) { return a * b; });
    case Elementwise::kDivide:
      return apply([](Vec a, Vec b) { return a / b; });
    case Elementwise::kNegate:
      return apply([](Vec a, Vec) { return -a; });
    case Elementwise::kPower:
      return apply([](Vec a, Vec b) { return b == 1 ? a : b == 2 ? a * a : a * a * a; });
    case Elementwise::kRelu:
      return apply([](Vec a, Vec) { return a < 0 ? Vec{} : a; });
    case Elementwise::kThresholdBackward:
      return apply([=](Vec grad, Vec x) { return x <= parameter ? Vec{} : grad; });
    case Elementwise::kTanh:
      return apply([](Vec a, Vec) { return hyperbolic_tangent(a); });
    case Elementwise::kTanhBackward:
      return apply([](Vec grad, Vec y) { return grad * (1 - y * y); });
  }
}

}  // namespace lazuli::kernels::LAZULI_ISA
