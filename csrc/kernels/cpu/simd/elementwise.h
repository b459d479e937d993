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

/// Where the formula's exponential overflows, it is 0, as in eager.
[[gnu::always_inline]] inline Vec logistic(Vec x) {
  const Vec small = exponential(x < 0 ? x : -x);
  return (x < -88.72F ? Vec{} : x < 0 ? small : splat(1)) / (1 + small);
}

[[gnu::always_inline]] inline Vec square_root(Vec x) {
  unrolled<kLanes>([&](int i) { x[i] = __builtin_sqrtf(x[i]); });
  return x;
}

/// For any x.
[[gnu::always_inline]] inline Vec unbounded_exponential(Vec x) {
  constexpr float kExpOf32 = 7.8962960183e13F;
  const Vec reduced = exponential(x > 90 ? splat(58) : x > 64 ? x - 32 : x);
  return x > 64 ? reduced * kExpOf32 : reduced;
}

/// The rows of an operand, each of which is dense or one element repeated.
class Rows {
 public:
  /// `repeated` is room for a vector. As a member, it would keep the others out of registers.
  Rows(const Matrix& matrix, float* repeated)
      : matrix_(matrix), mask_(matrix.cols.stride == 0 ? 0 : -1), repeated_(repeated) {}

  void seek(int64_t row) {
    data_ = matrix_.row(row);
    if (mask_ != 0) return;
    store(repeated_, splat(*data_));
    data_ = repeated_;
  }
  Vec operator()(int64_t i, int64_t count) const { return load(data_ + (i & mask_), count); }

 private:
  Matrix matrix_;
  int64_t mask_;
  float* repeated_;
  const float* data_ = nullptr;
};

/// out = f(rows...). The last vector overlaps the one before it, and is computed first, since `out` may be an operand.
[[gnu::always_inline]] inline void map_rows(Matrix out, auto f, auto... rows) {
  const int64_t n = out.cols.size;
  for (int64_t row = 0; row < out.rows.size; ++row) {
    (rows.seek(row), ...);
    float* result = out.row(row);
    if (n < kLanes) {
      store(result, f(rows(0, n)...), n);
      continue;
    }
    const Vec last = f(rows(n - kLanes, kLanes)...);
#pragma GCC unroll 2
    for (int64_t i = 0; i < n - kLanes; i += kLanes) store(result + i, f(rows(i, kLanes)...));
    store(result + n - kLanes, last);
  }
}

[[gnu::flatten]] inline void elementwise(graph::Loop::Function function, const std::array<Matrix, 3>& operands,
                                         const Matrix& out) {
  const auto apply = [&]<class F>(F f) {
    float room[3][kLanes];
    const auto rows = [&](int i) { return Rows(operands[i], room[i]); };
    if constexpr (std::is_invocable_v<F, Vec>) map_rows(out, f, rows(0));
    if constexpr (std::is_invocable_v<F, Vec, Vec>) map_rows(out, f, rows(0), rows(1));
    if constexpr (std::is_invocable_v<F, Vec, Vec, Vec>) map_rows(out, f, rows(0), rows(1), rows(2));
  };
  switch (function) {
    using enum graph::Loop::Function;
    case Add:
      return apply([](Vec a, Vec b, Vec alpha) { return a + alpha * b; });
    case Subtract:
      return apply([](Vec a, Vec b, Vec alpha) { return a - alpha * b; });
    case Multiply:
      return apply([](Vec a, Vec b) { return a * b; });
    case Divide:
      return apply([](Vec a, Vec b) { return a / b; });
    case Negate:
      return apply([](Vec a) { return -a; });
    case Power:
      return apply([](Vec a, Vec b) { return b == 1 ? a : b == 2 ? a * a : a * a * a; });
    case Rsqrt:
      return apply([](Vec a) { return 1 / square_root(a); });
    case Exp:
      return apply([](Vec a) { return unbounded_exponential(a); });
    case Relu:
      return apply([](Vec a) { return a < 0 ? Vec{} : a; });
    case ThresholdBackward:
      return apply([](Vec grad, Vec a, Vec threshold) { return a <= threshold ? Vec{} : grad; });
    case Tanh:
      return apply([](Vec a) { return hyperbolic_tangent(a); });
    case TanhBackward:
      return apply([](Vec grad, Vec output) { return grad * (1 - output * output); });
    case Sigmoid:
      return apply([](Vec a) { return logistic(a); });
    case SigmoidBackward:
      return apply([](Vec grad, Vec output) { return grad * (1 - output) * output; });
    case Silu:
      return apply([](Vec a) { return a * logistic(a); });
    case SiluBackward:
      return apply([](Vec grad, Vec a) {
        const Vec gate = logistic(a);
        return grad * gate * (1 + a * (1 - gate));
      });
    case Where:
      return apply([](Vec condition, Vec a, Vec b) { return condition != 0 ? a : b; });
    case RoundToBFloat16:
      return apply([](Vec a) { return __builtin_bit_cast(Vec, round_to_bfloat16<Bits>(a) << 16U); });
    default:
      return apply([](Vec a) { return a; });
  }
}

}  // namespace lazuli::kernels::LAZULI_ISA
