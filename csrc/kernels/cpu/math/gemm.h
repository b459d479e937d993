// GEMM (matrix multiplication) for float32, bfloat16 or int8 operands with any strides, accumulated in float32.
#pragma once

#include "kernels/cpu/math/blocking.h"

namespace lazuli::kernels {

/// output.out = alpha * a * b + beta * addend. No size may be zero.
struct Gemm {
  Matrix a;
  Matrix b;
  Epilogue output;
};

/// Computes the product on this thread.
void gemm(const Gemm& product);

/// Batched GEMM: `product(i)`, all of one shape, for i in [0, count). Bitwise identical for any number of threads.
void parallel_gemm(int64_t count, const std::function<Gemm(int64_t)>& product);

inline void parallel_gemm(const Gemm& product) {
  parallel_gemm(1, [&](int64_t) { return product; });
}

/// Products of different shapes, side by side. Each is cut into fewer blocks than alone, and so packs less.
void parallel_gemm(std::vector<Gemm> products);

/// A right operand packed once for many products, unless those have only a few rows in all.
class PackedMatrix {
 public:
  explicit PackedMatrix(const Matrix& b, int64_t rows_to_come = INT64_MAX);

  /// Multiplies `a`, which holds floats, by the block of this matrix that starts at (row, col).
  /// `col` is a multiple of kColumnStep, and the output has float rows.
  void multiply(const Matrix& a, int64_t row, int64_t col, const Epilogue& output) const;

  static constexpr int64_t kColumnStep = 64;  ///< A multiple of every panel width.

 private:
  Matrix unpacked_;
  int64_t depth_;
  Scratch panels_;
};

}  // namespace lazuli::kernels
