// Loops over rows of floats. primitives.h says what each function does.
#pragma once

#include <cmath>

#include "kernels/simd/primitives.h"
#include "kernels/simd/vector.h"

namespace lazuli::kernels::LAZULI_ISA {

/// out[i] = f(inputs[i]...)
[[gnu::always_inline]] inline void map(float* out, int64_t n, auto f, const auto*... inputs) {
  for_each_vector(n, [&](int64_t i, int64_t count) { store(out + i, f(load(inputs + i, count)...), count); });
}

[[gnu::flatten]] inline float max(const float* x, int64_t n) {
  const auto larger = [](Vec a, Vec b) { return (b > a) | (b != b) ? b : a; };  // NOLINT(misc-redundant-expression)
  return reduce(n, -kInfinity, larger, [&](int64_t i, int64_t count) { return load(x + i, count); });
}

[[gnu::flatten]] inline float sum(const float* x, int64_t n) {
  return sum_of(n, [&](int64_t i, int64_t count) { return load(x + i, count); });
}

[[gnu::flatten]] inline float dot(const float* x, const float* y, int64_t n) {
  return sum_of(n, [&](int64_t i, int64_t count) { return load(x + i, count) * load(y + i, count); });
}

[[gnu::flatten]] inline float exp(const float* x, float shift, float* out, int64_t n) {
  return sum_of(n, [&](int64_t i, int64_t count) {
    __builtin_prefetch(x + n + i, 0, 2);  // Usually the next row, whose first pass would wait for memory.
    const Vec y = exponential(load(x + i, count) - shift);
    if (out != nullptr) store(out + i, y, count);
    return y;
  });
}

[[gnu::flatten]] inline void rescale(const float* x, float shift, float scale, float* out, int64_t n) {
  map(out, n, [=](Vec a) { return (a - shift) * scale; }, x);
}

[[gnu::flatten]] inline void product(const float* x, float shift, const float* y, float* out, int64_t n) {
  map(out, n, [=](Vec a, Vec b) { return (a - shift) * b; }, x, y);
}

[[gnu::flatten]] inline void add(const float* x, float scale, const float* y, float* out, int64_t n) {
  map(out, n, [=](Vec a, Vec b) { return a + scale * b; }, x, y);
}

/// The top 24 bits of SplitMix64, which its last step leaves alone, are the element's uniform number.
[[gnu::flatten]] inline void dropout(uint64_t seed, int64_t first, float p, float* out, int64_t n) {
  constexpr uint64_t kIncrement = 0x9E3779B97F4A7C15;
  const auto threshold = static_cast<uint32_t>(std::ceil(p * 0x1p24F));
  const float scale = 1 / (1 - p);
  uint64_t state = seed + first * kIncrement;
  for (int64_t i = 0; i < n; ++i) {
    state += kIncrement;
    uint64_t z = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB;
    out[i] = static_cast<uint32_t>(z >> 40) >= threshold ? scale : 0;
  }
}

inline void forbid(const uint8_t* allowed, int64_t stride, float* out, int64_t n) {
  for (int64_t i = 0; i < n; ++i) out[i] = allowed[i * stride] != 0 ? 0 : -kInfinity;
}

/// GELU is x times a distribution function. This is that function and its derivative.
struct Gate {
  Vec value, slope;
};

[[gnu::always_inline]] inline Gate normal_gate(Vec x) {
  // The tail beyond |x|, over exp(-x^2 / 2), is within 1e-7 of this minimax polynomial in t.
  const Vec t = 1 / (1 + 0.3125F * (x < 0 ? -x : x));
  const Vec bell = exponential(-0.5F * x * x);
  const Vec tail = bell * t *
                   polynomial(t, 0.0297753342F, -0.111168935F, 0.0949433266F, 0.0404025551F, 0.0797652023F,
                              0.118066725F, 0.123451933F, 0.124763893F);
  return {x < 0 ? tail : 1 - tail, 0.39894228F * bell};
}

[[gnu::always_inline]] inline Gate tanh_gate(Vec x) {
  constexpr float kLinear = 1.59576912F;  // 2 sqrt(2 / pi), as (1 + tanh(u)) / 2 is the sigmoid of 2u.
  constexpr float kCubic = 0.044715F * kLinear;
  const Vec sigmoid = 1 / (1 + exponential(x * (-kLinear - kCubic * x * x)));
  return {sigmoid, sigmoid * (1 - sigmoid) * (kLinear + 3 * kCubic * x * x)};
}

[[gnu::flatten]] inline void gelu(const float* x, bool use_tanh, float* out, int64_t n) {
  map(out, n, [=](Vec a) { return a * (use_tanh ? tanh_gate(a) : normal_gate(a)).value; }, x);
}

[[gnu::flatten]] inline void gelu_backward(const float* grad, const float* x, bool use_tanh, float* out, int64_t n) {
  const auto gradient = [=](Vec g, Vec a) {
    const Gate gate = use_tanh ? tanh_gate(a) : normal_gate(a);
    return g * (gate.value + a * gate.slope);
  };
  map(out, n, gradient, grad, x);
}

[[gnu::flatten]] inline float squares(const float* x, float mean, int64_t n) {
  return sum_of(n, [&](int64_t i, int64_t count) {
    const Vec deviation = load(x + i, count) - mean;
    return deviation * deviation;
  });
}

[[gnu::flatten]] inline void normalize(const float* x, float mean, float scale, const float* weight, const float* bias,
                                       float* out, int64_t n) {
  map(out, n, [=](Vec a, Vec w, Vec b) { return (a - mean) * scale * w + b; }, x, weight, bias);
}

[[gnu::flatten]] inline void normalize_backward(const float* grad, const float* x, float mean, float scale,
                                                bool centered, const float* weight, float* out, float* grad_weight,
                                                float* grad_bias, int64_t n) {
  const float along_x = sum_of(n, [&](int64_t i, int64_t count) {
    const Vec g = load(grad + i, count);
    const Vec projected = g * ((load(x + i, count) - mean) * scale);
    store(grad_weight + i, load(grad_weight + i, count) + projected, count);
    store(grad_bias + i, load(grad_bias + i, count) + g, count);
    return projected * load(weight + i, count);
  });
  const float slope = along_x * scale / static_cast<float>(n);
  const float offset = centered ? dot(grad, weight, n) / static_cast<float>(n) : 0;
  map(out, n, [=](Vec g, Vec a, Vec w) { return (g * w - offset - (a - mean) * slope) * scale; }, grad, x, weight);
}

/// out[j] = the sum over i of term(i, j). Eight rows at a time, so that memory is read nearly in order.
[[gnu::always_inline]] inline void sum_down_columns(const Matrix& shape, float* out, auto term) {
  constexpr int kRows = 8;
  const int64_t rows = shape.rows.size;
  const int64_t cols = shape.cols.size;
  std::memset(out, 0, cols * sizeof(float));
  for (int64_t i = 0; i < rows; i += kRows) {
    for_each_vector(cols, [&](int64_t j, int64_t count) {
      Vec total = {};
      unrolled<kRows>([&](int r) { total += i + r < rows ? term(i + r, j, count) : Vec{}; });
      store(out + j, load(out + j, count) + total, count);
    });
  }
}

[[gnu::flatten]] inline void column_sums(const Matrix& x, float* out) {
  sum_down_columns(x, out, [x](int64_t i, int64_t j, int64_t count) { return load(x.row(i) + j, count); });
}

[[gnu::flatten]] inline void column_dots(const Matrix& x, const float* x_mean, const Matrix& y, const float* y_mean,
                                         float* out) {
  sum_down_columns(x, out, [=](int64_t i, int64_t j, int64_t count) {
    return (load(x.row(i) + j, count) - load(x_mean + j, count)) *
           (load(y.row(i) + j, count) - load(y_mean + j, count));
  });
}

[[gnu::flatten]] inline void column_affine(const Matrix& x, const float* mean, const float* x_scale, const Matrix& y,
                                           const float* y_scale, const float* bias, const Matrix& out) {
  const auto of_x = [](Vec a, Vec m, Vec s, Vec b) { return (a - m) * s + b; };
  const auto of_both = [&](Vec a, Vec m, Vec s, Vec b, Vec c, Vec t) { return of_x(a, m, s, b) + c * t; };
  for (int64_t i = 0; i < x.rows.size; ++i) {
    if (y) {
      map(out.row(i), x.cols.size, of_both, x.row(i), mean, x_scale, bias, y.row(i), y_scale);
    } else {
      map(out.row(i), x.cols.size, of_x, x.row(i), mean, x_scale, bias);
    }
  }
}

}  // namespace lazuli::kernels::LAZULI_ISA
