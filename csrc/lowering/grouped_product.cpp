// The product of a mixture of experts. `ends` cuts one dimension into groups, each of which has a matrix of its own.
// The groups' sizes are data, so a loop takes a window of a fixed size at a time, and masks what is not the group's.
#include "lowering/numerics.h"

namespace lazuli::lowering {
namespace {

// The rows `start` and on, of which those in `mask` belong to `group`.
struct Rows {
  Value group, start, mask;

  Value of(V x) const { return dynamic_slice(x, {start, constant(DType::I64, 0)}, {mask.size(0), x.size(1)}); }
};

// A window has the mean size of a group, so two for each group always suffice: at most twice the necessary work.
Value for_each_window(V ends, int64_t rows, V result, const std::function<Value(const Rows&, V)>& update) {
  int64_t groups = ends.size(0);
  int64_t size = (rows + groups - 1) / groups;
  auto step = [&](V /*index*/, const Values& now) {
    Value group = min(now[0], groups - 1);
    const Value& first = now[1];
    Value end = clamp(convert(row_at(ends, group), DType::I64), first, rows);
    Value next = min(first + size, end);
    Value start = min(first, rows - size);
    Value row = iota({DType::I64, {size, 1}}, 0) + start;
    return Values{where(next == end, now[0] + 1, now[0]), next,
                  update({group, start, (row >= first) & (row < next)}, now[2])};
  };
  Value zero = constant(DType::I64, 0);
  return for_each_row(2 * groups, false, {zero, zero, result}, {}, {}, step)[2];
}

// Each group of the rows of `a` times its matrix, whose dimension `contracted` is summed over.
Value by_rows(V a, V matrices, int64_t contracted, V ends) {
  Value zeros = full({a.dtype(), {a.size(0), matrices.size(2 - contracted)}}, 0);
  return for_each_window(ends, a.size(0), zeros, [&](const Rows& rows, V result) {
    Value product = dot_general(rows.of(a), row_at(matrices, rows.group), {{1}}, {{contracted}});
    return dynamic_update_slice(result, where(rows.mask, product, rows.of(result)),
                                {rows.start, constant(DType::I64, 0)});
  });
}

LOWER("_grouped_mm", [](V a, V b, const OptionalValue& ends, const OptionalValue& bias) {
  if (bias || a.dtype() != result_type().dtype) throw Unsupported("a bias, or another dtype");
  if (a.rank() == 3 && b.rank() == 3) return dot_general(a, b, {{2}, {0}}, {{1}, {0}});
  if (a.numel() == 0 || b.numel() == 0) return full(result_type(), 0);
  check(*ends >= pad(*ends, constant(ends->dtype(), 0), {1}, {-1}),
        "expected offsets that start at 0 or more, and never fall");
  if (b.rank() == 3) return by_rows(a, b, 0, *ends);
  if (a.rank() == 3) return transpose(by_rows(transpose(b, {1, 0}), a, 1, *ends), {1, 0});
  // The groups are in the dimension that is summed over.
  Value left = transpose(a, {1, 0});
  return for_each_window(*ends, b.size(0), widen(full(result_type(), 0)), [&](const Rows& rows, V result) {
    Value product = wide_dot(where(rows.mask, rows.of(left), 0), where(rows.mask, rows.of(b), 0), {{0}}, {{0}});
    return with_row(result, rows.group, row_at(result, rows.group) + product);
  });
});

}  // namespace
}  // namespace lazuli::lowering
