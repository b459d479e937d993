// What the numeric routines share to work block by block: block sizes, scratch buffers, and parallel tasks.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <vector>

#include "kernels/cpu/math/isa.h"

namespace lazuli::kernels {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }
constexpr int64_t round_up_to_odd(int64_t a) { return a / 2 * 2 + 1; }

/// The size that cuts `total` into the fewest, and most equal, blocks of at most about `limit`.
constexpr int64_t block_size(int64_t total, int64_t limit, int64_t multiple = 1) {
  return round_up(ceil_div(total, ceil_div(total, limit)), multiple);
}

/// Uninitialised floats from a thread-local stack of reused buffers, so that a step causes no page faults.
class Scratch {
 public:
  explicit Scratch(int64_t floats);
  /// Rows are an odd number of cache lines apart, to avoid cache set conflicts down a column.
  Scratch(int64_t rows, int64_t cols) : Scratch(rows * row_stride(cols)) {
    matrix_ = float_matrix(data(), rows, cols, row_stride(cols));
  }
  Scratch(Scratch&&) = delete;
  ~Scratch();

  float* data() const { return matrix_.row(0); }
  const Matrix& matrix() const { return matrix_; }
  Matrix matrix(int64_t rows, int64_t cols) const { return matrix_.slice_rows(0, rows).slice_cols(0, cols); }

 private:
  static int64_t row_stride(int64_t cols) { return round_up_to_odd(ceil_div(cols, 16)) * 16; }

  Matrix matrix_;
};

/// A matrix with dense float32 rows: the original if it has them, and otherwise a staging copy in scratch memory.
class FloatRows {
 public:
  const Matrix& matrix() const { return rows_; }
  float* operator[](int64_t i) const { return rows_.row(i); }

 protected:
  explicit FloatRows(const Matrix& original)
      : original_(original),
        staged_(original && !original.has_float_rows()),
        scratch_(staged_ ? original.rows.size : 0, original.cols.size),
        rows_(staged_ ? scratch_.matrix() : original) {}

  Matrix original_;
  bool staged_;
  Scratch scratch_;
  Matrix rows_;
};

struct InputRows : FloatRows {
  explicit InputRows(const Matrix& original) : FloatRows(original) {
    if (staged_) simd().copy(original_, rows_);
  }
};

/// Writes a staging copy back to the original when it is destroyed.
struct OutputRows : FloatRows {
  explicit OutputRows(const Matrix& original) : FloatRows(original) {}
  OutputRows(OutputRows&&) = delete;
  ~OutputRows() {
    if (staged_) simd().copy(rows_, original_);
  }
};

void fill(const Matrix& matrix, float value);

/// sums += x, where both have float rows.
void add_to(const Matrix& sums, const Matrix& x);

/// A copy of an optional row as floats: n times `constant` if it is absent.
struct RowOrConstant : Scratch {
  RowOrConstant(const Matrix& row, int64_t n, float constant) : Scratch(n) {
    row ? simd().copy(row, matrix()) : fill(matrix(), constant);
  }
};

/// The offset of each element of an array with these axes, in row-major order.
std::vector<int64_t> offsets(const std::vector<Axis>& axes);

/// How many threads can be kept busy by this many multiply-adds, or work that takes as long.
int64_t threads_for(int64_t multiply_adds);

/// Calls `task(i)` for each i in [0, count), on this thread alone if `threads` is 1.
void run_tasks(int64_t count, int64_t threads, const std::function<void(int64_t)>& task);

/// Cuts rows into blocks that fit the cache. They depend on the shape alone, so blockwise sums are deterministic.
class RowBlocks {
 public:
  explicit RowBlocks(const Matrix& shape, int64_t min_rows = 1);

  int64_t count() const { return ceil_div(rows_, size_); }
  int64_t first(int64_t block) const { return block * size_; }
  int64_t holding(int64_t row) const { return row / size_; }
  Matrix of(const Matrix& matrix, int64_t block) const {
    return matrix.slice_rows(first(block), std::min(size_, rows_ - first(block)));
  }
  void for_each(const std::function<void(int64_t block)>& task) const;

 private:
  int64_t rows_, cols_, size_;
};

/// Sums the columns of `x` into `out`, a single row.
void sum_columns(const Matrix& x, const Matrix& out);

}  // namespace lazuli::kernels
