// Variances are sums of squared deviations, never differences of large sums.
#include "kernels/math/normalization.h"

#include <cmath>

namespace lazuli::kernels {
namespace {

constexpr int64_t kRowsPerSum = 32;  // Keeps the partial sums of the blocks small beside the blocks.

float inverse_deviation(const float* row, float mean, int64_t n, float eps) {
  return 1 / std::sqrt(simd().squares(row, mean, n) / static_cast<float>(n) + eps);
}

}  // namespace

void normalize_rows(const Normalization& norm, const Matrix& out, const Statistics& saved) {
  const int64_t n = norm.x.cols.size;
  const RowOrConstant weight(norm.weight, n, 1);
  const RowOrConstant bias(norm.bias, n, 0);
  const OutputRows means(saved.mean);
  const OutputRows scales(saved.inverse_deviation);
  const RowBlocks blocks(norm.x);
  blocks.for_each([&](int64_t block) {
    const InputRows x(blocks.of(norm.x, block));
    const OutputRows y(blocks.of(out, block));
    for (int64_t i = 0; i < x.matrix().rows.size; ++i) {
      const float mean = saved.mean ? simd().sum(x[i], n) / static_cast<float>(n) : 0;
      const float scale = inverse_deviation(x[i], mean, n, norm.eps);
      simd().normalize(x[i], mean, scale, weight.data(), bias.data(), y[i], n);
      if (!saved.mean) continue;
      means[0][blocks.first(block) + i] = mean;
      scales[0][blocks.first(block) + i] = scale;
    }
  });
}

void normalize_rows_backward(const Normalization& norm, const Statistics& saved, const NormalizationGradients& grads) {
  const int64_t n = norm.x.cols.size;
  const bool centered = static_cast<bool>(saved.mean);
  const RowOrConstant weight(norm.weight, n, 1);
  const InputRows means(saved.mean);
  const InputRows scales(saved.inverse_deviation);
  const RowBlocks blocks(norm.x, kRowsPerSum);
  const Scratch partial(blocks.count(), 2 * n);  // For the weight, then for the bias.
  blocks.for_each([&](int64_t block) {
    const InputRows x(blocks.of(norm.x, block));
    const InputRows grad(blocks.of(grads.output, block));
    const OutputRows grad_x(blocks.of(grads.x, block));
    const Scratch unwanted(n);
    float* sums = partial.matrix().row(block);
    std::fill_n(sums, 2 * n, 0.0F);
    for (int64_t i = 0; i < x.matrix().rows.size; ++i) {
      const int64_t row = blocks.first(block) + i;
      const float scale = centered ? scales[0][row] : inverse_deviation(x[i], 0, n, norm.eps);
      simd().normalize_backward(grad[i], x[i], centered ? means[0][row] : 0, scale, centered, weight.data(),
                                grads.x ? grad_x[i] : unwanted.data(), sums, sums + n, n);
    }
  });
  if (grads.weight) sum_columns(partial.matrix().slice_cols(0, n), grads.weight);
  if (grads.bias) sum_columns(partial.matrix().slice_cols(n, n), grads.bias);
}

}  // namespace lazuli::kernels
