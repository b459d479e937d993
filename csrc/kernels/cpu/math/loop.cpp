// Runs the interpreter's fused loops, a tile at a time.
#include "graph/interpreter/loop.h"

#include "kernels/cpu/math/blocking.h"

namespace lazuli::kernels {
namespace {

using graph::Loop;

constexpr int64_t kTileElements = 2048;
constexpr int64_t kMultiplyAddsPerElement = 12;

/// Whether the rows follow each other, or all elements are one, so that the matrix is as good as one long row.
bool is_flat(const Matrix& x) {
  return x.rows.index == nullptr &&
         (x.cols.size == 1 ? x.rows.stride <= 1 : x.rows.stride == x.cols.size * x.cols.stride);
}

void flatten(Matrix& x) {
  x.cols = {x.rows.size * x.cols.size, x.cols.size == 1 ? x.rows.stride : x.cols.stride};
  x.rows = {1, 0};
}

void run_step(Loop::Function function, std::array<Matrix, 3> operands, Matrix out) {
  using enum Loop::Function;
  const Matrix& x = operands[0];
  if (function == RowSum || function == RowMean) {
    const auto divisor = static_cast<float>(function == RowMean ? x.cols.size : 1);
    for (int64_t i = 0; i < x.rows.size; ++i) *out.row(i) = simd().sum(x.row(i), x.cols.size) / divisor;
    return;
  }
  if (x.rows.size > 1 && is_flat(out) && std::ranges::all_of(operands, is_flat)) {
    flatten(out);
    std::ranges::for_each(operands, flatten);
  }
  function == Convert ? simd().copy(x, out) : simd().elementwise(function, operands, out);
}

class Tiles {
 public:
  explicit Tiles(const Loop& loop) : loop_(loop) {
    for (const Loop::Step& step : loop.steps) {
      width_ = std::max({width_, step.operands[0].count, loop.values[step.result.value].width});
      elements_ += loop.rows * step.operands[0].count;
    }
    cols_ = width_ > Loop::kMostColumns ? kTileElements : width_;
    rows_ = std::clamp<int64_t>(kTileElements / cols_, 1, loop.rows);
  }

  int64_t count() const { return ceil_div(loop_.rows, rows_) * ceil_div(width_, cols_); }
  int64_t elements() const { return elements_; }

  void run(int64_t first, int64_t end) const {
    const int64_t room = round_up_to_odd(ceil_div(rows_ * cols_, 16)) * 16;  // For each temporary.
    const Scratch temporaries(room * std::ssize(loop_.values));
    const int64_t across = ceil_div(width_, cols_);
    for (int64_t tile = first; tile < end; ++tile) {
      const int64_t row = tile / across * rows_;
      const int64_t col = tile % across * cols_;
      const int64_t rows = std::min(rows_, loop_.rows - row);
      const auto part = [&](const Loop::Columns& columns) {
        const Loop::Value& value = loop_.values[columns.value];
        const Axis cols{std::min({columns.count, cols_, width_ - col}), columns.is_repeated ? 0 : value.column_stride};
        if (value.data == nullptr) {
          return Matrix{
              temporaries.data() + columns.value * room + columns.first, Element::kFloat, {rows, value.width}, cols};
        }
        const auto element = static_cast<Element>(value.element_size);
        return Matrix{value.data, element, {loop_.rows, value.row_stride, value.row_offsets}, cols}
            .slice_rows(row, rows)
            .shifted(columns.first + col * cols.stride);
      };
      for (const auto& [function, result, operands] : loop_.steps)
        run_step(function, {part(operands[0]), part(operands[1]), part(operands[2])}, part(result));
    }
  }

 private:
  const Loop& loop_;
  int64_t width_ = 1, elements_ = 0;
  int64_t rows_, cols_;  // Of a tile.
};

void run_loop(const Loop& loop) {
  const Tiles tiles(loop);
  const int64_t count = tiles.count();
  if (count == 1) return tiles.run(0, 1);
  const int64_t threads = threads_for(tiles.elements() * kMultiplyAddsPerElement);
  const int64_t run = ceil_div(count, threads);
  run_tasks(ceil_div(count, run), threads, [&](int64_t i) { tiles.run(i * run, std::min(count, (i + 1) * run)); });
}

[[maybe_unused]] const bool kRunsLoops = graph::register_loop_kernel(run_loop);

}  // namespace
}  // namespace lazuli::kernels
