// A view of memory as a matrix. Transposed, sliced, broadcast and gathered operands are all such views.
#pragma once

#include <cstddef>
#include <cstdint>

namespace lazuli::kernels {

/// Each has its size in bytes as its value. Int8 is only read.
enum class Element : uint8_t { kFloat = 4, kBFloat16 = 2, kInt8 = 1 };

constexpr int64_t size_of(Element element) { return static_cast<int64_t>(element); }

/// Position i lies `stride * i` elements from the origin, or `stride * index[i]` if there is an index.
struct Axis {
  int64_t size = 0;
  int64_t stride = 0;
  const int64_t* index = nullptr;

  int64_t offset(int64_t i) const { return stride * (index != nullptr ? index[i] : i); }
  bool dense() const { return index == nullptr && (stride == 1 || size == 1); }
};

struct Matrix {
  void* data = nullptr;  ///< Null for an operand that is absent.
  Element element = Element::kFloat;
  Axis rows;
  Axis cols;

  explicit operator bool() const { return data != nullptr; }
  /// Whether `row` may be used.
  bool has_float_rows() const { return element == Element::kFloat && cols.dense(); }
  float* row(int64_t i) const { return static_cast<float*>(data) + rows.offset(i); }

  Matrix transposed() const { return {data, element, cols, rows}; }
  Matrix shifted(int64_t elements) const {
    if (data == nullptr) return *this;
    return {static_cast<std::byte*>(data) + elements * size_of(element), element, rows, cols};
  }
  Matrix slice_rows(int64_t first, int64_t count) const {
    Matrix slice = rows.index != nullptr ? *this : shifted(first * rows.stride);
    if (rows.index != nullptr) slice.rows.index += first;
    slice.rows.size = count;
    return slice;
  }
  Matrix slice_cols(int64_t first, int64_t count) const { return transposed().slice_rows(first, count).transposed(); }
  /// The rows that `index` names. This matrix must have no row index of its own.
  Matrix gather_rows(const int64_t* index, int64_t count) const {
    return {data, element, {count, rows.stride, index}, cols};
  }
};

inline Matrix repeat_row(Matrix row, int64_t rows) {
  row.rows = {rows, 0};
  return row;
}

inline Matrix float_matrix(float* data, int64_t rows, int64_t cols, int64_t row_stride) {
  return {data, Element::kFloat, {rows, row_stride}, {cols, 1}};
}

}  // namespace lazuli::kernels
