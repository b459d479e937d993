// Sorting, order statistics and searching. All work along the last dimension.

#include <bit>
#include <limits>

#include "lowering/indexing.h"

namespace lazuli::lowering {
namespace {

int64_t last(V x) { return x.rank() - 1; }

// Signed integers that are ordered as the elements are.
Value sort_keys(V x) {
  if (x.dtype() == DType::U32 || x.dtype() == DType::U64) return convert(x, DType::I64) ^ lowest(DType::I64);
  DType dtype = byte_size(x.dtype()) == 8 ? DType::I64 : DType::I32;
  if (!is_floating(x.dtype())) return convert(x, dtype);
  Value bits = bitcast(widen(x), dtype);
  Value magnitude = bits & highest(dtype);
  return where(is_nan(x), highest(dtype), where(bits < 0, -magnitude, magnitude));
}

}  // namespace

Value argsort(V x, bool descending) {
  auto less = [](const Values& a, const Values& b) { return a[0] < b[0]; };
  Value keys = descending ? ~sort_keys(x) : sort_keys(x);
  Value index = positions(x.shape(), last(x));
  constexpr int64_t kLowHalf = std::numeric_limits<uint32_t>::max();
  if (keys.dtype() == DType::I64 || !target().has_64_bit_types || x.size(-1) > kLowHalf)
    return sort({keys, index}, last(x), less)[1];
  // XLA sorts one array of integers several times faster than two arrays.
  return sort({(convert(keys, DType::I64) << 32) | index}, last(x), less)[0] & kLowHalf;
}

Value top_k_indices(V x, int64_t k, bool descending) {
  if (opmath_dtype(x.dtype()) != DType::F32 || x.size(-1) > std::numeric_limits<int32_t>::max()) {
    return slice(argsort(x, descending), last(x), 0, k);
  }
  // XLA has a fast top-k only for float32 matrices, and it orders NaN and zeros by their sign.
  Value rows = reshape(widen(x), {x.numel() / x.size(-1), x.size(-1)});
  rows = where(is_nan(rows) | (rows == 0), abs(rows), rows);
  Ints shape{rows.size(0), k};
  Value index = Function::current().emit("chlo.top_k", {descending ? rows : -rows},
                                         {{DType::F32, shape}, {DType::I32, shape}}, str("k = ", k))[1];
  return reshape(convert(index, DType::I64), concat(pick(x.shape(), range(0, last(x))), {k}));
}

Value searchsorted(V sorted, V values, bool right) {
  Type counts{DType::I64, values.shape()};
  int64_t rounds = std::bit_width(static_cast<uint64_t>(sorted.size(-1)));
  auto halve = [&](const Values& state) {
    V low = state[1];
    V high = state[2];
    Value middle = (low + high) >> 1;
    Value pivot = take_along(sorted, last(sorted), middle);
    Value above = (low < high) & ~(right ? pivot > values : pivot >= values);
    return Values{state[0] + 1, where(above, middle + 1, low), where(above, high, middle)};
  };
  return while_loop(
      {constant(DType::I64, 0), full(counts, 0), full(counts, sorted.size(-1))},
      [&](const Values& state) { return state[0] < rounds; }, halve)[1];
}

namespace {

// The elements that `choose` picks along `dim`, and their indices.
Values select(Value x, int64_t dim, const std::function<Value(V)>& choose) {
  x = at_least_1d(x);
  dim = wrap_dim(dim, x.rank());
  Value rows = move_dim(x, dim, last(x));
  Value index = choose(rows);
  auto restore = [&](V y) { return reshape(move_dim(y, last(x), dim), result_type().shape); };
  return {restore(take_along(rows, last(x), index)), restore(index)};
}

Values sort_along(V x, int64_t dim, bool descending) {
  return select(x, dim, [&](V rows) { return argsort(rows, descending); });
}

LOWER("sort", sort_along);
LOWER("sort.stable",
      [](V x, std::optional<bool>, int64_t dim, bool descending) { return sort_along(x, dim, descending); });
LOWER("topk", [](V x, int64_t k, int64_t dim, bool largest) {
  return select(x, dim, [&](V rows) { return top_k_indices(rows, k, largest); });
});
LOWER("kthvalue", [](V x, int64_t k, int64_t dim) {
  return select(x, dim, [&](V rows) { return slice(argsort(rows), last(rows), k - 1, k); });
});

// The lower median. Unless NaN is skipped, the first one is the median.
template <bool kSkipNan>
Values median_along(V x, int64_t dim) {
  return select(x, dim, [](V rows) {
    Value numbers = sum(convert(~is_nan(rows), DType::I64), {last(rows)}, true);
    Value middle = (numbers - 1) / 2;
    return take_along(argsort(rows), last(rows), kSkipNan ? middle : where(numbers < rows.size(-1), numbers, middle));
  });
}

template <bool kSkipNan>
Value median_of_all(V x) {
  if (x.numel() == 0) return convert(constant(DType::F32, std::numeric_limits<double>::quiet_NaN()), x.dtype());
  return median_along<kSkipNan>(flatten(x), 0)[0];
}

LOWER("median.dim", median_along<false>);
LOWER("nanmedian.dim", median_along<true>);
LOWER("median", median_of_all<false>);
LOWER("nanmedian", median_of_all<true>);

// The smallest of the most frequent values, and the index of its last occurrence.
LOWER("mode", [](V x, int64_t dim) {
  return select(x, dim, [](V rows) {
    Value order = argsort(rows);
    Value sorted = take_along(rows, last(rows), order);
    Value place = positions(rows.shape(), last(rows));
    Value run = place - searchsorted(sorted, sorted, false);
    Value first = amin(where(run == amax(run, {last(rows)}, true), place, rows.size(-1)), {last(rows)}, true);
    return take_along(order, last(rows), first);
  });
});

Value search(V sorted, V values, bool right, DType dtype) {
  Value queries = convert(sorted.rank() == 1 ? flatten(values) : values, dtype);
  return reshape(searchsorted(convert(sorted, dtype), queries, right), values.shape());
}

LOWER("searchsorted.Tensor searchsorted.Scalar",
      [](Value sorted, V values, bool, bool right, std::optional<std::string_view> side, const OptionalValue& sorter) {
        if (sorter) {
          check_range(*sorter, 0, sorted.size(-1), "sorter index", false);
          sorted = take_along(sorted, last(sorted), *sorter);
        }
        return search(sorted, values, right || side == "right", promoted_dtype());
      });
LOWER("bucketize.Tensor bucketize.Scalar",
      [](V values, V boundaries, bool, bool right) { return search(boundaries, values, right, promoted_dtype()); });

// Only with an `output_size`: otherwise the shape depends on the data.
LOWER("repeat_interleave.Tensor", [](Value repeats, int64_t size) {
  repeats = convert(repeats, DType::I64);
  check((repeats >= 0) & (sum(repeats, {0}) == size),
        "expected repeats that are not negative and add up to output_size");
  return searchsorted(cumsum(repeats, 0), positions(size), true);
});

LOWER("isin.Tensor_Tensor isin.Tensor_Scalar isin.Scalar_Tensor", [](Value x, Value set, bool, bool invert) {
  constexpr int64_t kFewEnoughToCompareAll = 128;
  x = convert(x, promoted_dtype());
  set = flatten(convert(set, promoted_dtype()));
  if (set.numel() <= kFewEnoughToCompareAll) return amax(unsqueeze(x, x.rank()) == set, {x.rank()}) ^ invert;
  Value keys = sort_keys(set);
  Value order = argsort(keys);
  Value nearest = take_slices(order, 0, search(take_slices(keys, 0, order), sort_keys(x), false, keys.dtype()));
  return (take_slices(set, 0, nearest) == x) ^ invert;
});

LOWER("histc", [](Value x, int64_t bins, Value low, Value high) {
  x = flatten(convert(x, is_floating(x.dtype()) ? opmath_dtype(x.dtype()) : DType::F64));
  low = convert(low, x.dtype());
  high = convert(high, x.dtype());
  if (x.numel() != 0) {
    Value unset = low == high;
    low = where(unset, amin(x, {0}), low);
    high = where(unset, amax(x, {0}), high);
  }
  check(is_finite(low) & is_finite(high) & (low <= high), "expected a finite range whose max is not less than its min");
  Value margin = convert(low == high, x.dtype());
  low = low - margin;
  high = high + margin;
  Value bin = min(convert((x - low) * bins / (high - low), DType::I64), bins - 1);
  Value counts = (x >= low) & (x <= high);
  constexpr int64_t kFewBins = 64;  // As in counting the tokens of experts, comparing with each beats a scatter.
  if (bins > kFewBins) return add_slices(convert(counts, DType::I64), 0, bin, bins);
  return sum(convert(counts & (bin == iota({DType::I64, {bins, x.numel()}}, 0)), DType::I64), {1});
});

}  // namespace
}  // namespace lazuli::lowering
