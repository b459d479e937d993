// Cumulative ops. Each is a window that reaches back to the start, which XLA rewrites into a tree of short scans.
#include "lowering/scanning.h"

#include "lowering/indexing.h"

namespace lazuli::lowering {
namespace {

// `reducer` must be associative and commutative.
Values scan(const Values& operands, const Values& neutral, int64_t dim, const Reducer& reducer) {
  const Value& x = operands.at(0);
  if (x.rank() == 0 || x.numel() == 0) return operands;
  dim = wrap_dim(dim, x.rank());
  Window window{.sizes = Ints(x.rank(), 1), .low = Ints(x.rank(), 0)};
  window.sizes[dim] = x.size(dim);
  window.low[dim] = x.size(dim) - 1;
  return reduce_window(operands, neutral, window, reducer);
}

Value scan(const Value& x, const Value& neutral, int64_t dim, const Combine& combine) {
  return scan({x}, {neutral}, dim, [&](const Values& a, const Values& b) { return Values{combine(a[0], b[0])}; })[0];
}

Value accumulator(const Value& x) { return widen(convert(x, result_type().dtype)); }

LOWER("cumsum", [](const Value& x, int64_t dim) { return running_sum(accumulator(x), dim); });
LOWER("cumprod", [](Value x, int64_t dim) {
  x = accumulator(x);
  return scan(x, constant(x.dtype(), 1), dim, std::multiplies());
});
LOWER("logcumsumexp _logcumsumexp", [](Value x, int64_t dim) {
  if (is_complex(x.dtype())) throw Unsupported("the input is complex");
  x = accumulator(x);
  return scan(x, lowest(x.dtype()), dim, [](const Value& a, const Value& b) {
    return max(a, b) + log1p(exp(where(a == b, 0, -abs(a - b))));  // Equal infinities have no difference.
  });
});

// NaN beats any number, and the later of two equals wins.
template <bool kGreatest>
Values running_extreme(const Value& x, int64_t dim) {
  if (x.rank() == 0) return {x, constant(DType::I64, 0)};
  Values neutral{kGreatest ? lowest(x.dtype()) : highest(x.dtype()), constant(DType::I64, -1)};
  return scan({x, positions(x.shape(), wrap_dim(dim, x.rank()))}, neutral, dim, [](const Values& a, const Values& b) {
    Value tie = (a[0] == b[0]) | (is_nan(a[0]) & is_nan(b[0]));
    Value wins = where(tie, a[1] > b[1], (kGreatest ? a[0] > b[0] : a[0] < b[0]) | is_nan(a[0]));
    return Values{where(wins, a[0], b[0]), where(wins, a[1], b[1])};
  });
}

LOWER("cummax", running_extreme<true>);
LOWER("cummin", running_extreme<false>);

}  // namespace

Value running_sum(const Value& x, int64_t dim) { return scan(x, constant(x.dtype(), 0), dim, plus); }

}  // namespace lazuli::lowering
