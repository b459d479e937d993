// FFTs, one dimension at a time. For a real signal, the last dimension listed is the one-sided one.
#include <cmath>

#include "lowering/indexing.h"

namespace lazuli::lowering {
namespace {

// The SPMD partitioner all-gathers an FFT's operand, and may leave it in a layout that the FFT rejects.
Value row_major(V x) {
  return target().partitioned
             ? reshape(unary("stablehlo.optimization_barrier", replicate_dims(flatten(x), {0})), x.shape())
             : x;
}

// `kind` is StableHLO's `fft_type`. The inverse transforms divide by `length`, the signal's length.
Value transform(std::string_view kind, V x, int64_t dim, int64_t length) {
  Value rows = move_dim(x, dim, x.rank() - 1);
  Type result{result_type().dtype, rows.shape()};
  if (kind != "RFFT" && kind != "IRFFT") result.dtype = x.dtype();
  result.shape.back() = kind == "RFFT" ? length / 2 + 1 : length;
  rows = emit("stablehlo.fft", {row_major(rows)}, result,
              str("fft_type = #stablehlo<fft_type ", kind, ">, fft_length = ", array({length})));
  return move_dim(rows, x.rank() - 1, dim);
}

Value transform_all(std::string_view kind, Value x, const Ints& dims) {
  for (int64_t dim : dims) x = transform(kind, x, dim, x.size(dim));
  return x;
}

// ATen's `normalization` of 0, 1 or 2 means dividing by 1, sqrt(n) or n, for a signal of n elements.
Value normalized(V x, const Ints& lengths, int64_t normalization, bool inverse) {
  double scale = std::pow(product(lengths), (inverse ? 1 : 0) - normalization / 2.0);
  if (scale == 1) return x;
  return is_complex(x.dtype()) ? complex(real(x) * scale, imag(x) * scale) : x * scale;
}

Ints all_but_last(const Ints& dims) { return {dims.begin(), dims.end() - 1}; }

LOWER("_fft_c2c", [](V x, const Ints& dims, int64_t normalization, bool forward) {
  return normalized(transform_all(forward ? "FFT" : "IFFT", x, dims), pick(x.shape(), dims), normalization, !forward);
});

LOWER("_fft_r2c", [](V x, const Ints& dims, int64_t normalization, bool onesided) {
  Value y = onesided ? transform_all("FFT", transform("RFFT", x, dims.back(), x.size(dims.back())), all_but_last(dims))
                     : transform_all("FFT", convert(x, result_type().dtype), dims);
  return normalized(y, pick(x.shape(), dims), normalization, false);
});

LOWER("_fft_c2r", [](V x, const Ints& dims, int64_t normalization, int64_t length) {
  Value half = transform_all("IFFT", slice(x, dims.back(), 0, length / 2 + 1), all_but_last(dims));
  return normalized(transform("IRFFT", half, dims.back(), length), pick(result_type().shape, dims), normalization,
                    true);
});

}  // namespace
}  // namespace lazuli::lowering
