// SIMD loops over rows of floats: elementwise maps and reductions. primitives.h says what each function does.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels/cpu/simd/primitives.h"
#include "kernels/cpu/simd/vector.h"

namespace lazuli::kernels::LAZULI_ISA {

/// out[i] = f(inputs[i]...)
[[gnu::always_inline]] inline void map(float* out, int64_t n, auto f, const auto*... inputs) {
  for_each_vector(n, [&](int64_t i, int64_t count) { store(out + i, f(load(inputs + i, count)...), count); });
}

[[gnu::flatten]] inline float max(const float* x, int64_t n) {
  const auto larger = [](Vec a, Vec b) { return (b > a || b != b) ? b : a; };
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

[[gnu::flatten]] inline void mul(const float* x, float shift, const float* y, float* out, int64_t n) {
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
    uint64_t z = (state ^ (state >> 30U)) * 0xBF58476D1CE4E5B9;
    z = (z ^ (z >> 27U)) * 0x94D049BB133111EB;
    out[i] = static_cast<uint32_t>(z >> 40U) >= threshold ? scale : 0;
  }
}

inline void additive_mask(const uint8_t* allowed, int64_t stride, float* out, int64_t n) {
  for (int64_t i = 0; i < n; ++i) out[i] = allowed[i * stride] != 0 ? 0 : -kInfinity;
}

/// The standard normal distribution. Its tail is its density times a polynomial in t, to within 7.5e-8 (Abramowitz and
/// Stegun, 26.2.17), so one exponential serves both.
struct Normal {
  explicit Normal(Vec x) : density(0.398942280F * exponential(-0.5F * x * x)) {
    const Vec t = 1 / (1 + 0.2316419F * (x < 0 ? -x : x));
    const Vec series = 0.319381530F + t * (-0.356563782F + t * (1.781477937F + t * (-1.821255978F + t * 1.330274429F)));
    const Vec tail = density * t * series;
    below = x < 0 ? tail : 1 - tail;
  }

  Vec density, below;
};

[[gnu::flatten]] inline void gelu(const float* x, float* out, int64_t n) {
  map(out, n, [](Vec a) { return a * Normal(a).below; }, x);
}

[[gnu::flatten]] inline void gelu_backward(const float* grad, const float* x, float* out, int64_t n) {
  const auto gradient = [](Vec g, Vec a) {
    const Normal normal(a);
    return g * (normal.below + a * normal.density);
  };
  map(out, n, gradient, grad, x);
}

[[gnu::flatten]] inline float squared_deviations(const float* x, float mean, int64_t n) {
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

[[gnu::flatten]] inline void adam(AdamStep step, const float* grad, float* __restrict x, float* __restrict average,
                                  float* __restrict square, int64_t n) {
  const bool from_end = step.average_weight >= 0.5F;  // As `lerp` does, to be exact at both ends.
  for (int64_t i = 0; i < n; ++i) {
    const float g = step.sign * grad[i] + (step.penalty != 0 ? step.penalty * x[i] : 0);
    const float gap = g - average[i];
    average[i] = from_end ? g - gap * (1 - step.average_weight) : average[i] + step.average_weight * gap;
    square[i] = step.square_decay * square[i] + step.square_weight * g * g;
    x[i] = step.shrink * x[i] - step.step_size * average[i] / (std::sqrt(square[i]) * step.correction + step.eps);
  }
}

/// Takes as many vectors at once as hide the latency of the additions, and then ever fewer.
template <int kVectors = 8>
[[gnu::flatten]] void sum_products(const float* x, const float* y, std::span<const Term> outer,
                                   std::span<const Term> inner, const float* start, float* out, int64_t n) {
  const auto block = [&](int64_t i, int64_t count) {
    Vec sums[kVectors];
    unrolled<kVectors>([&](int v) { sums[v] = start != nullptr ? load(start + i + v * kLanes, count) : Vec{}; });
    for (const Term far : outer) {
      for (const Term near : inner) {
        const float* a = x + far.x + near.x + i;
        const float* b = y + far.y + near.y + i;
        unrolled<kVectors>([&](int v) { sums[v] += load(a + v * kLanes, count) * load(b + v * kLanes, count); });
      }
    }
    unrolled<kVectors>([&](int v) { store(out + i + v * kLanes, sums[v], count); });
  };
  if constexpr (kVectors == 1) {
    for_each_vector(n, block);
  } else {
    int64_t i = 0;
    for (; i + kVectors * kLanes <= n; i += kVectors * kLanes) block(i, kLanes);
    if (i < n)
      sum_products<kVectors / 2>(x + i, y + i, outer, inner, start != nullptr ? start + i : nullptr, out + i, n - i);
  }
}

/// Takes eight rows at a time, so that memory is read nearly in order.
[[gnu::flatten]] inline void column_sums(const Matrix& x, float* out) {
  constexpr int kRows = 8;
  std::memset(out, 0, x.cols.size * sizeof(float));
  for (int64_t i = 0; i < x.rows.size; i += kRows) {
    for_each_vector(x.cols.size, [&, x](int64_t j, int64_t count) {
      Vec total = {};
      unrolled<kRows>([&](int r) { total += i + r < x.rows.size ? load(x.row(i + r) + j, count) : Vec{}; });
      store(out + j, load(out + j, count) + total, count);
    });
  }
}

[[gnu::flatten]] inline void column_products(const Matrix& x, const float* x_shift, const Matrix& y,
                                             const float* y_shift, float* sums, float* products) {
  constexpr int64_t kRows = 8;
  for (float* out : {sums, products}) std::memset(out, 0, x.cols.size * sizeof(float));
  for (int64_t i = 0; i < x.rows.size; i += kRows) {
    for_each_vector(x.cols.size, [&, x, y](int64_t j, int64_t count) {
      Vec sum = {};
      Vec product = {};
      for (int64_t r = i; r < std::min(i + kRows, x.rows.size); ++r) {
        const Vec a = load(x.row(r) + j, count) - load(x_shift + j, count);
        sum += a;
        product += a * (load(y.row(r) + j, count) - load(y_shift + j, count));
      }
      store(sums + j, load(sums + j, count) + sum, count);
      store(products + j, load(products + j, count) + product, count);
    });
  }
}

[[gnu::flatten]] inline void column_affine(const Matrix& x, const float* shift, const float* scale, const float* offset,
                                           const Matrix& y, const float* y_scale, const Matrix& out) {
  const auto alone = [](Vec a, Vec m, Vec s, Vec o) { return (a - m) * s + o; };
  const auto with_y = [=](Vec a, Vec m, Vec s, Vec o, Vec b, Vec t) { return alone(a, m, s, o) + b * t; };
  for (int64_t i = 0; i < x.rows.size; ++i) {
    if (y) {
      map(out.row(i), x.cols.size, with_y, x.row(i), shift, scale, offset, y.row(i), y_scale);
    } else {
      map(out.row(i), x.cols.size, alone, x.row(i), shift, scale, offset);
    }
  }
}

}  // namespace lazuli::kernels::LAZULI_ISA
