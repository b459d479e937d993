// Copying, packing, the GEMM micro-kernel and GEMV. primitives.h says what each function does.
#pragma once

#include <algorithm>
#include <array>

#include "kernels/cpu/simd/primitives.h"
#include "kernels/cpu/simd/vector.h"

namespace lazuli::kernels::LAZULI_ISA {

// The micro-kernel's register tile. Its accumulators take 12 of 16 vector registers, or 24 of 32.
constexpr int kTileRows = 6;
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kTileVectors = 4;
#else
constexpr int kTileVectors = 2;
#endif
constexpr int64_t kPanelWidth = kTileVectors * kLanes;
constexpr int64_t kRowsAhead = 4;  // Hardware does not prefetch across rows that are pages apart.

inline void convert(float from, float& to) { to = from; }
inline void convert(int8_t from, float& to) { to = from; }
inline void convert(BFloat16 from, BFloat16& to) { to = from; }
inline void convert(float from, BFloat16& to) { to = round_to_bfloat16<uint32_t>(from); }
inline void convert(BFloat16 from, float& to) { to = __builtin_bit_cast(float, uint32_t{from} << 16U); }

/// Calls `function` with a null pointer to the matrix's type of element.
inline void for_type_of(const Matrix& matrix, auto function) {
  if (matrix.element == Element::kFloat) return function(static_cast<const float*>(nullptr));
  if (matrix.element == Element::kInt8) return function(static_cast<const int8_t*>(nullptr));
  function(static_cast<const BFloat16*>(nullptr));
}

// The copies have no scalar tail loop: the last vector overlaps the one before it.

template <class From, class To>
[[gnu::flatten]] void copy_rows(Matrix from, Matrix to) {
  const auto* source = static_cast<const From*>(from.data);
  for (int64_t i = 0; i < from.rows.size; ++i) {
    const From* in = source + from.rows.offset(i);
    const From* ahead = source + from.rows.offset(std::min(i + kRowsAhead, from.rows.size - 1));
    To* out = static_cast<To*>(to.data) + to.rows.offset(i);
    for (int64_t j = 0; j < from.cols.size; j += kLanes) {
      const int64_t col = std::min(j, from.cols.size - kLanes);
      __builtin_prefetch(ahead + col);
      store_loaded<From>(out + col, load(in + col));
    }
  }
}

template <class From, class To>
[[gnu::flatten]] void copy_columns_to_rows(Matrix from, Matrix to) {
  const auto* source = static_cast<const From*>(from.data);
  for (int64_t j = 0; j < from.cols.size; j += kLanes) {
    const int64_t col = std::min(j, from.cols.size - kLanes);
    const int64_t next = std::min(j + kLanes, from.cols.size - kLanes);
    const int64_t ahead = from.cols.offset(next) - from.cols.offset(col);
    const From* in[kLanes];
    unrolled<kLanes>([&](int r) { in[r] = source + from.cols.offset(col + r); });
    for (int64_t i = 0; i < from.rows.size; i += kLanes) {
      const int64_t row = std::min(i, from.rows.size - kLanes);
      Vec block[kLanes];
      unrolled<kLanes>([&](int r) {
        __builtin_prefetch(in[r] + ahead + row, 0, 2);
        block[r] = load(in[r] + row);
      });
      transpose(block);
      To* out = static_cast<To*>(to.data) + row * to.rows.stride + col;
      unrolled<kLanes>([&](int r) { store_loaded<From>(out + r * to.rows.stride, block[r]); });
    }
  }
}

template <class From, class To>
void copy_as(Matrix from, Matrix to) {
  const bool fills_vectors = to.cols.dense() && to.cols.size >= kLanes;
  if (fills_vectors && from.cols.dense()) return copy_rows<From, To>(from, to);
  if (fills_vectors && from.rows.dense() && from.rows.size >= kLanes && to.rows.index == nullptr) {
    return copy_columns_to_rows<From, To>(from, to);
  }
  for (int64_t i = 0; i < from.rows.size; ++i) {
    const From* in = static_cast<const From*>(from.data) + from.rows.offset(i);
    To* out = static_cast<To*>(to.data) + to.rows.offset(i);
    for (int64_t j = 0; j < from.cols.size; ++j) convert(in[from.cols.offset(j)], out[to.cols.offset(j)]);
  }
}

inline void copy(const Matrix& from, const Matrix& to) {
  auto* typed = from.element == Element::kFloat ? copy_as<float, BFloat16> : copy_as<BFloat16, BFloat16>;
  if (to.element == Element::kFloat) for_type_of(from, [&]<class T>(const T*) { typed = copy_as<T, float>; });
  if (to.rows.dense() && to.rows.size > 1 && (!to.cols.dense() || to.cols.size == 1)) {
    typed(from.transposed(), to.transposed());
  } else {
    typed(from, to);
  }
}

/// Packs the first `cols` columns, a whole number of panels, reading each row from end to end.
template <class From>
[[gnu::flatten]] void pack_rows(Matrix from, int64_t cols, Panels to) {
  const auto* source = static_cast<const From*>(from.data);
  for (int64_t i = 0; i < from.rows.size; ++i) {
    const From* in = source + from.rows.offset(i);
    const From* ahead = source + from.rows.offset(std::min(i + kRowsAhead, from.rows.size - 1));
    for (int64_t j = 0; j < cols; j += kPanelWidth) {
      unrolled<kTileVectors>([&](int v) {
        __builtin_prefetch(ahead + j + v * kLanes);
        store(to.data + j * to.depth + i * kPanelWidth + v * kLanes, load(in + j + v * kLanes));
      });
    }
  }
}

inline void pack(const Matrix& from, Panels to) {
  const int64_t depth = from.rows.size;
  int64_t j = 0;
  if (from.cols.dense()) {
    j = from.cols.size / kPanelWidth * kPanelWidth;
    for_type_of(from, [&]<class T>(const T*) { pack_rows<T>(from, j, to); });
  }
  for (; j < from.cols.size; j += kPanelWidth) {
    const int64_t cols = std::min(kPanelWidth, from.cols.size - j);
    float* panel = to.data + j * to.depth;
    if (cols < kPanelWidth) std::memset(panel, 0, depth * kPanelWidth * sizeof(float));
    copy(from.slice_cols(j, cols), float_matrix(panel, depth, cols, kPanelWidth));
  }
}

/// Up to kTileRows rows of a product. Past `rows`, the pointers repeat the last row.
struct Strip {
  const float* a[kTileRows];
  const float* addend[kTileRows];
  float* out[kTileRows];
  int64_t a_columns[kMaxDepth];
  int64_t rows, depth;
  float alpha, beta;
};

/// The micro-kernel: computes the columns [col, col + cols) of a strip, which lie in one panel.
template <int kRows, int kVectors>
[[gnu::always_inline]] inline void micro_kernel(const Strip& strip, const float* b, int64_t col, int64_t cols) {
  Vec sums[kRows][kVectors];
  unrolled<kRows>([&](int r) {
    __builtin_prefetch(strip.out[r] + col + cols - 1);
    unrolled<kVectors>([&](int v) { sums[r][v] = Vec{}; });
  });
  const auto accumulate = [&](int64_t k) {
    const int64_t at = strip.a_columns[k];
    Vec right[kVectors];
    unrolled<kVectors>([&](int v) { right[v] = load(b + v * kLanes); });
    unrolled<kRows>([&](int r) { unrolled<kVectors>([&](int v) { sums[r][v] += strip.a[r][at] * right[v]; }); });
    b += kPanelWidth;
  };
#pragma GCC unroll 2
  for (int64_t k = 0; k < strip.depth; ++k) accumulate(k);

  const auto finish = [&, alpha = strip.alpha, beta = strip.beta](int r, int64_t j, Vec sum, int64_t count) {
    Vec result = alpha * sum;
    if (strip.addend[0] != nullptr) result += beta * load(strip.addend[r] + col + j, count);
    store(strip.out[r] + col + j, result, count);
  };
  if (strip.rows == kRows && cols == kVectors * kLanes) {
    unrolled<kRows>([&](int r) { unrolled<kVectors>([&](int v) { finish(r, v * kLanes, sums[r][v], kLanes); }); });
    return;
  }
  Vec spilled[kRows][kVectors];
  unrolled<kRows>([&](int r) { unrolled<kVectors>([&](int v) { spilled[r][v] = sums[r][v]; }); });
  for (int r = 0; r < strip.rows; ++r) {
    for_each_vector(cols, [&](int64_t j, int64_t count) { finish(r, j, spilled[r][j / kLanes], count); });
  }
}

/// Computes the columns [col, end) of a strip. The last panel gets the narrowest tile that covers it.
template <int kRows, int kVectors = kTileVectors>
[[gnu::flatten, gnu::noinline]] void multiply_strip(const Strip& __restrict strip, Panels b, int64_t col, int64_t end) {
  for (; end - col > (kVectors - 1) * kLanes; col += kPanelWidth) {
    micro_kernel<kRows, kVectors>(strip, b.data + col * b.depth, col, std::min(kPanelWidth, end - col));
  }
  if constexpr (kVectors > 1) {
    if (col < end) multiply_strip<kRows, kVectors - 1>(strip, b, col, end);
  }
}

inline void multiply(const Matrix& a, Panels b, const Epilogue& output) {
  const int64_t rows = output.out.rows.size;
  Strip strip;
  strip.depth = a.cols.size;
  strip.alpha = output.alpha;
  strip.beta = output.beta;
  for (int64_t k = 0; k < strip.depth; ++k) strip.a_columns[k] = a.cols.offset(k);
  for (int64_t i = 0; i < rows; i += strip.rows) {
    // Two rows are too few to hide the FMA latency, so a remainder of 7 or 8 rows is split after 4, not 6.
    strip.rows = rows - i == 7 || rows - i == 8 ? 4 : std::min<int64_t>(kTileRows, rows - i);
    for (int r = 0; r < kTileRows; ++r) {
      const int64_t row = i + std::min<int64_t>(r, strip.rows - 1);
      strip.a[r] = a.row(row);
      strip.addend[r] = output.addend ? output.addend.row(row) : nullptr;
      strip.out[r] = output.out.row(row);
    }
    constexpr std::array kByPairsOfRows = {multiply_strip<2>, multiply_strip<4>, multiply_strip<6>};
    kByPairsOfRows[(strip.rows - 1) / 2](strip, b, 0, output.out.cols.size);
  }
}

// GEMV is memory-bound, and is fastest with a few long streams, so each takes a part of the rows in their order.
constexpr int kStreams = 4;
constexpr int64_t kBytesAhead = 1024;

/// Calls `body(j, count)` for each vector of the rows, and prefetches once for each cache line.
template <class T, int kRows>
[[gnu::always_inline]] inline void stream(const T* (&rows)[kRows], int64_t cols, auto body) {
  constexpr int64_t kLine = 64 / sizeof(T);
  int64_t j = 0;
  for (; j + kLine <= cols; j += kLine) {
    // GCC would drop the call of a lambda that only prefetches.
    for (const T* row : rows) __builtin_prefetch(reinterpret_cast<const char*>(row + j) + kBytesAhead);
    for (int64_t k = 0; k < kLine; k += kLanes) body(j + k, kLanes);
  }
  for_each_vector(cols - j, [&](int64_t k, int64_t count) { body(j + k, count); });
}

template <class T>
[[gnu::flatten]] void gemv_of(const Matrix& a, const float* x, float* out) {
  const int64_t part = (a.rows.size + kStreams - 1) / kStreams;
  for (int64_t i = 0; i < part; ++i) {
    const auto row = [&](int r) { return std::min(i + r * part, a.rows.size - 1); };
    const T* rows[kStreams];
    Vec sums[kStreams] = {};
    unrolled<kStreams>([&](int r) { rows[r] = static_cast<const T*>(a.data) + a.rows.offset(row(r)); });
    stream(rows, a.cols.size, [&](int64_t j, int64_t count) {
      const Vec factor = load(x + j, count);
      unrolled<kStreams>([&](int r) { sums[r] += load(rows[r] + j, count) * factor; });
    });
    unrolled<kStreams>([&](int r) { out[row(r)] = reduce_lanes(sums[r], [](Vec u, Vec v) { return u + v; }); });
  }
}

template <class T>
[[gnu::flatten]] void gemv_transposed_of(const Matrix& a, const float* x, float* out) {
  std::memset(out, 0, a.cols.size * sizeof(float));
  const int64_t part = a.rows.size / kStreams;
  const auto add_rows = [&]<int kRows>(int64_t first) {
    const T* rows[kRows];
    Vec factors[kRows];
    unrolled<kRows>([&](int r) {
      rows[r] = static_cast<const T*>(a.data) + a.rows.offset(first + r * part);
      factors[r] = splat(x[first + r * part]);
    });
    stream(rows, a.cols.size, [&](int64_t j, int64_t count) {
      Vec total = load(out + j, count);
      unrolled<kRows>([&](int r) { total += load(rows[r] + j, count) * factors[r]; });
      store(out + j, total, count);
    });
  };
  for (int64_t i = 0; i < part; ++i) add_rows.template operator()<kStreams>(i);
  for (int64_t i = part * kStreams; i < a.rows.size; ++i) add_rows.template operator()<1>(i);
}

inline void gemv(const Matrix& a, const float* x, float* out) {
  for_type_of(a, [&]<class T>(const T*) { gemv_of<T>(a, x, out); });
}

inline void gemv_transposed(const Matrix& a, const float* x, float* out) {
  for_type_of(a, [&]<class T>(const T*) { gemv_transposed_of<T>(a, x, out); });
}

[[gnu::flatten]] inline void pack_vnni(const float* even, const float* odd, void* out, int64_t n) {
  for_each_vector(n, [&](int64_t i, int64_t count) {
    const Bits low = __builtin_bit_cast(Bits, load(even + i, count));
    const Bits both = low >> 16U | __builtin_bit_cast(Bits, load(odd + i, count));
    std::memcpy(static_cast<uint32_t*>(out) + i, &both, count * sizeof(uint32_t));
  });
}

}  // namespace lazuli::kernels::LAZULI_ISA
