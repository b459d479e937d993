// Cache blocking for GEMM, in the style of GotoBLAS. A block of B is packed into panels that stay in the L2 cache while
// strips of A, read in place if they are rows of floats, pass over it. "Depth" is the contracted dimension, K.
#include "kernels/cpu/math/gemm.h"

namespace lazuli::kernels {
namespace {

constexpr int64_t kColumnBlock = 256;
constexpr int64_t kRowBlock = 96;  // Rows of A that are copied at a time.
constexpr int64_t kTaskRows = 1056;
constexpr int64_t kFewRows = 32;
constexpr int64_t kRowsNotWorthPacking = 8;

Epilogue block_of(Epilogue output, int64_t row, int64_t rows, int64_t col, int64_t cols) {
  output.out = output.out.slice_rows(row, rows).slice_cols(col, cols);
  output.addend = output.addend.slice_rows(row, rows).slice_cols(col, cols);
  return output;
}

Gemm block_of(const Gemm& product, int64_t row, int64_t rows, int64_t col, int64_t cols) {
  return {product.a.slice_rows(row, rows), product.b.slice_cols(col, cols),
          block_of(product.output, row, rows, col, cols)};
}

/// The output for the depth block at `k`: later blocks add to what the first wrote.
Epilogue at_depth(const Epilogue& output, int64_t k) {
  return k == 0 ? output : Epilogue{output.out, output.out, output.alpha};
}

/// Such a matrix is copied an element at a time, which is no faster than letting the micro-kernel read it in place.
bool is_gathered(const Matrix& matrix) { return matrix.rows.index != nullptr && matrix.cols.index != nullptr; }

bool is_read_in_place(const Matrix& a) { return a.element == Element::kFloat && (a.cols.dense() || is_gathered(a)); }

Gemm transposed(const Gemm& product) {
  const auto& [a, b, output] = product;
  return {
      b.transposed(), a.transposed(), {output.out.transposed(), output.addend.transposed(), output.alpha, output.beta}};
}

/// The same product, transposed if that is faster.
Gemm oriented(const Gemm& product) {
  const auto& [a, b, output] = product;
  const int64_t rows = a.rows.size;
  const int64_t cols = b.cols.size;
  // With few rows, packing B would take longer than using it; as the left operand it is read along its rows.
  const bool reads_b_in_place = rows < kFewRows && cols > 4 * rows && b.rows.dense();
  const bool writes_in_place = !output.out.cols.dense() && output.out.rows.dense();
  return is_gathered(a) || !(reads_b_in_place || writes_in_place) ? product : transposed(product);
}

void multiply_as_floats(const Gemm& product) {
  const auto& [a, b, output] = product;
  const int64_t rows = a.rows.size;
  const int64_t cols = b.cols.size;
  const int64_t depth_step = block_size(a.cols.size, kMaxDepth);
  const bool in_place = is_read_in_place(a);
  const int64_t row_step = in_place ? rows : std::min(rows, kRowBlock);
  const Scratch panels((depth_step + 1) * round_up(cols, simd().panel_width));
  const Scratch strips(in_place ? 0 : row_step, depth_step);
  for (int64_t k = 0; k < a.cols.size; k += depth_step) {
    const int64_t depth = std::min(depth_step, a.cols.size - k);
    const Panels packed{panels.data(), round_up_to_odd(depth)};  // An odd depth avoids cache set conflicts.
    simd().pack(b.slice_rows(k, depth), packed);
    for (int64_t i = 0; i < rows; i += row_step) {
      const int64_t count = std::min(row_step, rows - i);
      Matrix left = a.slice_rows(i, count).slice_cols(k, depth);
      if (!in_place) {
        simd().copy(left, strips.matrix(count, depth));
        left = strips.matrix(count, depth);
      }
      simd().multiply(left, packed, block_of(at_depth(output, k), i, count, 0, cols));
    }
  }
}

/// out = a * b with the CPU's bfloat16 instructions. The depth is padded with zeros to whole AMX tiles.
void multiply_as_bfloat16(const Matrix& a, const Matrix& b, const Matrix& out) {
  constexpr int64_t kWidth = 64;
  const int64_t step = block_size(a.cols.size, 2 * kMaxDepth, 32);
  const Scratch floats(step, kWidth);
  const Scratch pairs(step / 2 * round_up(b.cols.size, kWidth));
  const Scratch strips(kRowBlock, step / 2);
  const auto panel = [&](int64_t j) {
    return Matrix{pairs.data() + j * step / 2, Element::kBFloat16, {step / 2, 2 * kWidth}, {2 * kWidth, 1}};
  };
  for (int64_t k = 0; k < a.cols.size; k += step) {
    const int64_t depth = std::min(step, a.cols.size - k);
    fill(floats.matrix().slice_rows(depth, step - depth), 0);
    if (depth < step) fill(strips.matrix(), 0);
    for (int64_t j = 0; j < b.cols.size; j += kWidth) {
      const int64_t cols = std::min(kWidth, b.cols.size - j);
      simd().copy(b.slice_rows(k, depth).slice_cols(j, cols), floats.matrix(depth, cols));
      for (int64_t r = 0; r < step; r += 2) {
        simd().pack_vnni(floats.matrix().row(r), floats.matrix().row(r + 1), panel(j).shifted(r * kWidth).data, cols);
      }
    }
    for (int64_t i = 0; i < a.rows.size; i += kRowBlock) {
      const int64_t rows = std::min(kRowBlock, a.rows.size - i);
      const Matrix left{strips.data(), Element::kBFloat16, {rows, 2 * strips.matrix().rows.stride}, {step, 1}};
      simd().copy(a.slice_rows(i, rows).slice_cols(k, depth), left.slice_cols(0, depth));
      for (int64_t j = 0; j < b.cols.size; j += kWidth) {
        const int64_t cols = std::min(kWidth, b.cols.size - j);
        multiply_bfloat16(left, panel(j), out.slice_rows(i, rows).slice_cols(j, cols), k > 0);
      }
    }
  }
}

/// Computes one block of a Grid.
void multiply_block(Gemm product) {
  auto& [a, b, output] = product;
  const OutputRows sums(output.out);
  output.out = sums.matrix();
  if (output.beta == 0) output.addend = {};  // Even its NaNs are ignored.
  const bool one_row = output.addend.rows.stride == 0;
  const InputRows addend(one_row ? output.addend.slice_rows(0, 1) : output.addend);
  output.addend = addend.matrix();
  if (one_row) output.addend.rows = {a.rows.size, 0};

  const bool low_precision = a.element == Element::kBFloat16 && b.element == Element::kBFloat16;
  if (!low_precision || output.addend.data == output.out.data || !has_bfloat16_gemm())
    return multiply_as_floats(product);
  multiply_as_bfloat16(a, b, output.out);
  release_bfloat16();
  for (int64_t i = 0; i < a.rows.size; ++i) {
    if (output.alpha != 1) simd().rescale(sums[i], 0, output.alpha, sums[i], b.cols.size);
    if (output.addend) simd().add(sums[i], output.beta, output.addend.row(i), sums[i], b.cols.size);
  }
}

/// A division of a product's output into blocks.
class Grid {
 public:
  Grid(const Gemm& product, int64_t min_blocks) : rows_(product.a.rows.size), cols_(product.b.cols.size) {
    int64_t down = ceil_div(rows_, kTaskRows);
    // A copy of A, as a weight's gradient needs, is shared by twice the columns.
    int64_t across = ceil_div(cols_, is_read_in_place(product.a) ? kColumnBlock : 2 * kColumnBlock);
    // Each block packs its own B, and copies its own A if that is needed, so square blocks waste least.
    while (down * across < 4 * min_blocks && down * across % min_blocks != 0) {
      ++(rows_ / down >= cols_ / across ? down : across);
    }
    row_step_ = round_up(ceil_div(rows_, down), 2);
    col_step_ = round_up(ceil_div(cols_, across), simd().panel_width);
  }

  int64_t size() const { return ceil_div(rows_, row_step_) * ceil_div(cols_, col_step_); }

  void compute(const Gemm& product, int64_t block) const {
    const int64_t row = block / ceil_div(cols_, col_step_) * row_step_;
    const int64_t col = block % ceil_div(cols_, col_step_) * col_step_;
    multiply_block(block_of(product, row, std::min(row_step_, rows_ - row), col, std::min(col_step_, cols_ - col)));
  }

 private:
  int64_t rows_, cols_, row_step_, col_step_;
};

bool is_streamable(const Matrix& b) {
  return b.rows.index == nullptr && b.cols.index == nullptr && (b.rows.dense() || b.cols.dense());
}

bool is_row_times_matrix(const Gemm& product) { return product.a.rows.size == 1 && is_streamable(product.b); }

/// GEMV: reads B once, without packing. Threads split its rows in memory; for sums of rows, by the shape alone.
void gemv(const Gemm& product, int64_t threads) {
  constexpr int64_t kBlockElements = 1 << 17;
  const Epilogue& output = product.output;
  const InputRows x(product.a);
  const bool dots = product.b.rows.dense();
  const Matrix stored = dots ? product.b.transposed() : product.b;
  const int64_t most = std::max<int64_t>(64, kBlockElements / stored.cols.size);
  const int64_t step = block_size(stored.rows.size, dots ? ceil_div(stored.rows.size, threads) : most, 8);
  const int64_t blocks = ceil_div(stored.rows.size, step);
  const int64_t cols = product.b.cols.size;
  const Scratch partial(dots ? 1 : blocks, cols);
  run_tasks(blocks, threads, [&](int64_t block) {
    const Matrix rows = stored.slice_rows(block * step, std::min(step, stored.rows.size - block * step));
    if (dots) {
      simd().gemv(rows, x[0], partial.data() + block * step);
    } else {
      simd().gemv_transposed(rows, x[0] + block * step, partial.matrix().row(block));
    }
  });
  for (int64_t i = 1; !dots && i < blocks; ++i) add_to(partial.matrix(1, cols), partial.matrix().slice_rows(i, 1));
  if (output.alpha != 1) simd().rescale(partial.data(), 0, output.alpha, partial.data(), cols);
  if (output.addend && output.beta != 0)
    simd().add(partial.data(), output.beta, InputRows(output.addend)[0], partial.data(), cols);
  simd().copy(partial.matrix(1, cols), output.out);
}

bool try_gemv(const Gemm& product) {
  const Gemm turned = is_row_times_matrix(product) ? product : transposed(product);
  if (!is_row_times_matrix(turned)) return false;
  gemv(turned, threads_for(16 * turned.b.rows.size * turned.b.cols.size));
  return true;
}

/// In multiply-adds. A product with few rows or columns is memory-bound, and takes as long as one with more.
int64_t work_of(const Gemm& product) {
  return std::max<int64_t>(product.a.rows.size, 8) * std::max<int64_t>(product.b.cols.size, 8) * product.a.cols.size;
}

}  // namespace

void gemm(const Gemm& product) {
  const Grid grid(product, 1);
  for (int64_t block = 0; block < grid.size(); ++block) grid.compute(product, block);
}

void parallel_gemm(int64_t count, const std::function<Gemm(int64_t)>& product) {
  if (count == 1 && try_gemv(product(0))) return;
  const Gemm first = oriented(product(0));
  const int64_t threads = threads_for(count * work_of(first));
  const Grid grid(first, count >= 4 * threads ? 1 : threads);
  const int64_t blocks = count * grid.size();
  const int64_t run = ceil_div(blocks, 32 * threads);
  run_tasks(ceil_div(blocks, run), threads, [&](int64_t task) {
    for (int64_t i = task * run; i < std::min(blocks, (task + 1) * run); ++i) {
      grid.compute(oriented(product(i / grid.size())), i % grid.size());
    }
  });
}

void parallel_gemm(std::vector<Gemm> products) {
  std::erase_if(products, try_gemv);
  int64_t total = 0;
  for (const Gemm& product : products) total += work_of(product);
  const int64_t threads = threads_for(total);
  std::vector<std::tuple<Gemm, Grid, int64_t>> blocks;
  for (const Gemm& product : products) {
    const Gemm turned = oriented(product);
    const Grid grid(turned, ceil_div(threads * work_of(product), total));
    for (int64_t block = 0; block < grid.size(); ++block) blocks.emplace_back(turned, grid, block);
  }
  run_tasks(std::ssize(blocks), threads, [&](int64_t task) {
    const auto& [product, grid, block] = blocks[task];
    grid.compute(product, block);
  });
}

PackedMatrix::PackedMatrix(const Matrix& b, int64_t rows_to_come)
    : unpacked_(rows_to_come <= kRowsNotWorthPacking && is_streamable(b) ? b : Matrix{}),
      depth_(round_up_to_odd(b.rows.size)),
      panels_(unpacked_ ? 0 : depth_ * round_up(b.cols.size, simd().panel_width)) {
  if (!unpacked_) simd().pack(b, {panels_.data(), depth_});
}

void PackedMatrix::multiply(const Matrix& a, int64_t row, int64_t col, const Epilogue& output) const {
  if (unpacked_) {
    const Gemm product{a, unpacked_.slice_rows(row, a.cols.size).slice_cols(col, output.out.cols.size), output};
    for (int64_t i = 0; i < a.rows.size; ++i) gemv(block_of(product, i, 1, 0, output.out.cols.size), 1);
    return;
  }
  const int64_t depth_step = block_size(a.cols.size, kMaxDepth);
  for (int64_t j = 0; j < output.out.cols.size; j += kColumnBlock) {
    const int64_t cols = std::min(kColumnBlock, output.out.cols.size - j);
    for (int64_t k = 0; k < a.cols.size; k += depth_step) {
      const Panels block{panels_.data() + (col + j) * depth_ + (row + k) * simd().panel_width, depth_};
      simd().multiply(a.slice_cols(k, std::min(depth_step, a.cols.size - k)), block,
                      block_of(at_depth(output, k), 0, a.rows.size, j, cols));
    }
  }
}

}  // namespace lazuli::kernels
