// Each row is read from memory once; further passes over it find it in the cache.
#include "kernels/cpu/math/rowwise.h"

#include <cmath>
#include <numeric>

namespace lazuli::kernels {
namespace {

/// Calls `visit(i, out_row, x_row, y_row)` for each row i, in parallel. `y` may be absent.
void map_rows(const Matrix& out, const Matrix& x, const Matrix& y, const auto& visit) {
  const RowBlocks blocks(x);
  blocks.for_each([&](int64_t block) {
    const InputRows xs(blocks.of(x, block));
    const InputRows ys(blocks.of(y, block));
    const OutputRows outs(blocks.of(out, block));
    for (int64_t i = 0; i < xs.matrix().rows.size; ++i)
      visit(blocks.first(block) + i, outs[i], xs[i], y ? ys[i] : nullptr);
  });
}

/// The weights of a loss's classes and rows.
class Weights {
 public:
  explicit Weights(const CrossEntropy& loss) : loss_(loss), classes_(loss.weight, loss.logits.cols.size, 1) {}

  const float* of_classes() const { return classes_.data(); }
  float sum_of_classes() const { return simd().sum(of_classes(), loss_.logits.cols.size); }

  bool ignores(int64_t row) const {
    const int64_t target = loss_.targets[row];
    return target == loss_.ignore_index || target < 0 || target >= loss_.logits.cols.size;
  }
  float of_row(int64_t row) const { return ignores(row) ? 0 : of_classes()[loss_.targets[row]]; }

  double divisor() const {
    if (!loss_.mean) return 1;
    double total = 0;
    for (int64_t row = 0; row < loss_.logits.rows.size; ++row) total += of_row(row);
    return total;
  }

 private:
  const CrossEntropy& loss_;
  RowOrConstant classes_;
};

}  // namespace

void softmax(const Matrix& x, bool logarithmic, const Matrix& out) {
  const int64_t n = x.cols.size;
  map_rows(out, x, {}, [&](int64_t, float* result, const float* row, const float*) {
    const float largest = simd().max(row, n);
    const float total = simd().exp(row, largest, logarithmic ? nullptr : result, n);
    if (logarithmic) {
      // Added together first, a large maximum would absorb the logarithm.
      simd().rescale(row, largest, 1, result, n);
      simd().rescale(result, std::log(total), 1, result, n);
    } else {
      simd().rescale(result, 0, 1 / total, result, n);
    }
  });
}

void softmax_backward(const Matrix& grad, const Matrix& output, bool logarithmic, const Matrix& out) {
  const int64_t n = grad.cols.size;
  map_rows(out, grad, output, [&](int64_t, float* result, const float* g, const float* y) {
    if (logarithmic) {
      simd().exp(y, 0, result, n);
      simd().add(g, -simd().sum(g, n), result, result, n);
    } else {
      simd().mul(g, simd().dot(g, y, n), y, result, n);
    }
  });
}

void gelu(const Matrix& x, const Matrix& out) {
  map_rows(out, x, {},
           [&](int64_t, float* result, const float* row, const float*) { simd().gelu(row, result, x.cols.size); });
}

void gelu_backward(const Matrix& grad, const Matrix& x, const Matrix& out) {
  map_rows(out, grad, x, [n = x.cols.size](int64_t /*i*/, float* result, const float* grad_row, const float* x_row) {
    simd().gelu_backward(grad_row, x_row, result, n);
  });
}

void scatter_rows(const Matrix& rows, const int64_t* index, int64_t skipped, std::optional<float> alpha,
                  const Matrix& start, const Matrix& table) {
  const RowBlocks blocks(table);
  std::vector<std::vector<int64_t>> arrivals(blocks.count());  // The rows of `rows` that go to each block.
  for (int64_t i = 0; i < rows.rows.size; ++i) {
    if (index[i] != skipped && index[i] >= 0 && index[i] < table.rows.size)
      arrivals[blocks.holding(index[i])].push_back(i);
  }
  blocks.for_each([&](int64_t block) {
    const OutputRows sums(blocks.of(table, block));
    start ? simd().copy(blocks.of(start, block), sums.matrix()) : fill(sums.matrix(), 0);
    for (const int64_t i : arrivals[block]) {
      const Matrix row = rows.slice_rows(i, 1);
      const Matrix to = sums.matrix().slice_rows(index[i] - blocks.first(block), 1);
      alpha ? simd().add(to.row(0), *alpha, InputRows(row)[0], to.row(0), to.cols.size) : simd().copy(row, to);
    }
  });
}

double divisor_of(const CrossEntropy& loss) { return Weights(loss).divisor(); }

void cross_entropy(const CrossEntropy& loss, const Matrix& out) {
  const int64_t rows = loss.logits.rows.size;
  const int64_t n = loss.logits.cols.size;
  const Weights weights(loss);
  const float all_classes = weights.sum_of_classes();
  const Scratch memory(rows);
  const Matrix losses = memory.matrix().transposed();
  map_rows(losses, loss.logits, {}, [&](int64_t i, float* result, const float* row, const float*) {
    *result = 0;
    if (weights.ignores(i)) return;
    const float largest = simd().max(row, n);
    const float log_total = std::log(simd().exp(row, largest, nullptr, n));
    *result = (1 - loss.smoothing) * weights.of_row(i) * (log_total - (row[loss.targets[i]] - largest));
    if (loss.smoothing == 0) return;
    const Scratch shifted(n);
    simd().rescale(row, largest, 1, shifted.data(), n);
    const float all_losses = log_total * all_classes - simd().dot(shifted.data(), weights.of_classes(), n);
    *result += loss.smoothing / static_cast<float>(n) * all_losses;
  });
  if (out.rows.size > 1) return simd().copy(losses, out);
  fill(out, static_cast<float>(std::accumulate(memory.data(), memory.data() + rows, 0.0) / weights.divisor()));
}

void cross_entropy_backward(const CrossEntropy& loss, const Matrix& grad, const Matrix& out) {
  const int64_t n = loss.logits.cols.size;
  const Weights weights(loss);
  const float all_classes = weights.sum_of_classes();
  const auto divisor = static_cast<float>(weights.divisor());
  const InputRows grads(grad.transposed());
  map_rows(out, loss.logits, {}, [&](int64_t i, float* result, const float* row, const float*) {
    if (weights.ignores(i)) {
      // As in eager, this is zero times the softmax. Squares sum to NaN only if one of them is NaN.
      const bool has_softmax = std::isfinite(simd().max(row, n)) && !std::isnan(simd().dot(row, row, n));
      std::fill_n(result, n, has_softmax ? 0 : NAN);
      return;
    }
    const float on_target = grads[0][i] / divisor * (1 - loss.smoothing) * weights.of_row(i);
    const float on_each = grads[0][i] / divisor * loss.smoothing / static_cast<float>(n);
    const float total = simd().exp(row, simd().max(row, n), result, n);
    simd().rescale(result, 0, (on_target + on_each * all_classes) / total, result, n);
    if (loss.smoothing != 0) simd().add(result, -on_each, weights.of_classes(), result, n);
    result[loss.targets[i]] -= on_target;
  });
}

}  // namespace lazuli::kernels
