// Pooling over the last `N` dimensions. An index counts the elements of those dimensions in row-major order.
#include <algorithm>

#include "lowering/indexing.h"
#include "lowering/numerics.h"
#include "lowering/stencil.h"

namespace lazuli::lowering {
namespace {

// Average pooling.

Stencils averages(const Ints& inputs, const Ints& outputs, const Ints& kernel, const Ints& stride, const Ints& padding,
                  bool count_padding, std::optional<int64_t> divisor) {
  int64_t rank = std::ssize(inputs);
  Stencils stencils;
  for (int64_t dim = 0; dim < rank; ++dim) {
    int64_t size = per_dim(kernel, rank)[dim];
    int64_t step = per_dim(stride.empty() ? kernel : stride, rank)[dim];
    int64_t low = per_dim(padding, rank)[dim];
    int64_t counted = count_padding ? low : 0;
    Stencil& stencil = stencils.emplace_back(inputs[dim], outputs[dim]);
    for (int64_t i = 0; i < outputs[dim]; ++i) {
      int64_t begin = i * step - low;
      int64_t count = std::min(begin + size, inputs[dim] + counted) - std::max(begin, -counted);
      if (divisor) count = dim == 0 ? *divisor : 1;
      for (int64_t source : range(begin, begin + size)) stencil.add(i, source, 1.0 / count);
    }
  }
  return stencils;
}

Stencils adaptive_averages(const Ints& inputs, const Ints& outputs) {
  Stencils stencils;
  for (size_t dim = 0; dim < inputs.size(); ++dim) {
    int64_t size = outputs[dim];
    Stencil& stencil = stencils.emplace_back(inputs[dim], size);
    for (int64_t i = 0; i < size; ++i) {
      Ints sources = range(i * inputs[dim] / size, ((i + 1) * inputs[dim] + size - 1) / size);
      for (int64_t source : sources) stencil.add(i, source, 1.0 / sources.size());
    }
  }
  return stencils;
}

template <int N>
Value avg_pool(V x, const Ints& kernel, const Ints& stride, const Ints& padding, bool, bool count_padding,
               std::optional<int64_t> divisor) {
  if (is_integer(x.dtype())) throw Unsupported("the input is of integers");
  Ints outputs = trailing(result_type().shape, N);
  return filter(averages(trailing(x.shape(), N), outputs, kernel, stride, padding, count_padding, divisor), x);
}

template <int N>
Value avg_pool_backward(V grad, V x, const Ints& kernel, const Ints& stride, const Ints& padding, bool,
                        bool count_padding, std::optional<int64_t> divisor) {
  Ints outputs = trailing(grad.shape(), N);
  return filter(transposed(averages(trailing(x.shape(), N), outputs, kernel, stride, padding, count_padding, divisor)),
                grad);
}

template <int N>
Value adaptive_avg_pool(V x) {
  return filter(adaptive_averages(trailing(x.shape(), N), trailing(result_type().shape, N)), x);
}

template <int N>
Value adaptive_avg_pool_backward(V grad, V x) {
  return filter(transposed(adaptive_averages(trailing(x.shape(), N), trailing(grad.shape(), N))), grad);
}

LOWER("avg_pool2d", avg_pool<2>);
LOWER("avg_pool3d", avg_pool<3>);
LOWER("avg_pool2d_backward", avg_pool_backward<2>);
LOWER("avg_pool3d_backward", avg_pool_backward<3>);
LOWER("_adaptive_avg_pool2d", adaptive_avg_pool<2>);
LOWER("_adaptive_avg_pool3d", adaptive_avg_pool<3>);
LOWER("_adaptive_avg_pool2d_backward", adaptive_avg_pool_backward<2>);
LOWER("_adaptive_avg_pool3d_backward", adaptive_avg_pool_backward<3>);

// Max pooling.

// The shape [planes, pixels], which flattens the leading dimensions and the `spatial` ones.
Ints as_rows(const Ints& shape, int64_t spatial) {
  return {product(pick(shape, range(0, std::ssize(shape) - spatial))), product(trailing(shape, spatial))};
}

// The operands of an argmax reduction: the elements and their indices.
Values argmax_operands(V x, int64_t spatial) {
  Ints rows = as_rows(x.shape(), spatial);
  return {widen(x), reshape(iota({index_dtype(rows[1]), rows}, 1), x.shape())};
}

Values argmax_identity(const Values& operands) { return {lowest(operands[0].dtype()), highest(operands[1].dtype())}; }

// The argmax reducer. As in eager, it picks the last NaN, or else the first maximum.
Values argmax_reducer(const Values& a, const Values& b) {
  Value wins = where(is_nan(a[0]), ~is_nan(b[0]) | (a[1] > b[1]), (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1])));
  return {where(wins, a[0], b[0]), where(wins, a[1], b[1])};
}

template <int N>
Values max_pool(V x, const Ints& kernel, const Ints& stride, const Ints& padding, const Ints& dilation) {
  auto expand = [&](const Ints& values, int64_t rest) { return concat(Ints(x.rank() - N, rest), per_dim(values, N)); };
  Window window{
      expand(kernel, 1), expand(stride.empty() ? kernel : stride, 1), expand(padding, 0), {}, expand(dilation, 1)};
  for (int64_t dim = 0; dim < x.rank(); ++dim) {
    int64_t reach =
        (result_type().shape[dim] - 1) * window.strides[dim] + (window.sizes[dim] - 1) * window.dilations[dim];
    window.high.push_back(std::max<int64_t>(reach + 1 - window.low[dim] - x.size(dim), 0));
  }
  // The maxima are found on their own, so that inference does not pay for the indices.
  Values all = argmax_operands(x, N);
  auto greater = [](const Values& a, const Values& b) { return Values{max(a[0], b[0])}; };
  return {reduce_window({all[0]}, {argmax_identity(all)[0]}, window, greater)[0],
          reduce_window(all, argmax_identity(all), window, argmax_reducer)[1]};
}

template <int N>
Values adaptive_max_pool(V x) {
  Values best = argmax_operands(x, N);
  Values fills = argmax_identity(best);
  int64_t dim = x.rank() - N;
  for (const Stencil& stencil : adaptive_averages(trailing(x.shape(), N), trailing(result_type().shape, N))) {
    best = reduce({windows(stencil, best[0], dim, fills[0]), windows(stencil, best[1], dim, fills[1])}, fills,
                  {dim + 1}, argmax_reducer);
    ++dim;
  }
  return best;
}

// Each image's windows start at multiples of a fractional stride, shifted by its own random samples.
template <int N>
Values fractional_max_pool(V x, const Ints& kernel, const Ints& outputs, V samples) {
  Ints rows = as_rows(x.shape(), N);
  Ints shape = concat(concat({rows[0]}, outputs), kernel);
  DType dtype = index_dtype(x.numel());
  auto along_dim = [&](int64_t dim) { return iota({dtype, shape}, dim); };
  Value index = constant(dtype, 0);
  for (int64_t i = 0; i < N; ++i) {
    int64_t size = x.size(i - N);
    int64_t column = N == 2 ? 1 - i : i;
    Value shift = reshape(slice(flatten(widen(samples)), 0, column, rows[0] * N, N), concat({rows[0]}, Ints(2 * N, 1)));
    Value step = constant(shift.dtype(), (size - kernel[i]) / std::max(outputs[i] - 1.0, 1.0));
    Value window = along_dim(1 + i);
    Value start = convert((convert(window, shift.dtype()) + shift) * step, dtype) - convert(shift * step, dtype);
    index = index * size + where(window == outputs[i] - 1, size - kernel[i], start) + along_dim(1 + N + i);
  }
  check_range(index, 0, rows[1]);
  Values all{gather(reshape(widen(x), rows), {0, 1}, {along_dim(0), index}), index};
  Values best = reduce(all, argmax_identity(all), range(1 + N, 1 + 2 * N), argmax_reducer);
  return {reshape(best[0], result_type().shape), reshape(best[1], result_type().shape)};
}

// Zeros, with `values` at `indices`.
template <int N>
Value unpool(V values, V indices, const Combine& combine) {
  int64_t dim = values.rank() - N;
  auto flat = [&](V x) {
    return reshape(x, concat(pick(x.shape(), range(0, dim)), {product(trailing(x.shape(), N))}));
  };
  Value updates = flat(widen(values));
  Value zeros = flat(full({updates.dtype(), result_type().shape}, 0));
  Value index = flat(convert(indices, index_dtype(zeros.size(dim))));
  return reshape(put_along(zeros, dim, index, updates, combine), result_type().shape);
}

template <int N>
Value max_unpool(V x, V indices) {
  check_range(indices, 0, product(trailing(result_type().shape, N)), "index", false);
  return unpool<N>(x, indices, {});
}

// The backward ops differ only in the `Unused` arguments that their schemas have before the indices.
template <int N, typename... Unused>
Value max_pool_backward(V grad, V /*x*/, const Unused&... /*unused*/, V indices) {
  return unpool<N>(grad, indices, plus);
}

LOWER("max_pool2d_with_indices", max_pool<2>);
LOWER("max_pool3d_with_indices", max_pool<3>);
LOWER("adaptive_max_pool2d", adaptive_max_pool<2>);
LOWER("adaptive_max_pool3d", adaptive_max_pool<3>);
LOWER("fractional_max_pool2d", fractional_max_pool<2>);
LOWER("fractional_max_pool3d", fractional_max_pool<3>);
LOWER("max_unpool2d", max_unpool<2>);
LOWER("max_unpool3d", max_unpool<3>);
LOWER("max_pool2d_with_indices_backward", max_pool_backward<2, Ints, Ints, Ints, Ints, bool>);
LOWER("max_pool3d_with_indices_backward", max_pool_backward<3, Ints, Ints, Ints, Ints, bool>);
LOWER("adaptive_max_pool2d_backward", max_pool_backward<2>);
LOWER("adaptive_max_pool3d_backward", max_pool_backward<3>);
LOWER("fractional_max_pool2d_backward", max_pool_backward<2, Ints, Ints>);
LOWER("fractional_max_pool3d_backward", max_pool_backward<3, Ints, Ints>);

}  // namespace
}  // namespace lazuli::lowering
