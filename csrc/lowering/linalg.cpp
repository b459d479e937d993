// Grouped matmul, pairwise distances, triangular solve, Cholesky, and the matrix exponential.
#include <algorithm>
#include <cmath>

#include "lowering/matrices.h"

namespace lazuli::lowering {
namespace {

// Ragged groups of rows, with run-time sizes, padded into blocks of one size for a batched matmul. That at most doubles
// the rows, whereas masking whole matrices would multiply the work by the number of groups.
struct Blocks {
  Blocks(V offsets, int64_t length) {
    int64_t groups = offsets.numel();
    int64_t size = std::max<int64_t>((length + groups - 1) / groups, 1);
    Value ends = convert(offsets, DType::I64);
    Value starts = pad(ends, constant(DType::I64, 0), {1}, {-1});
    check((starts <= ends) & (ends <= length), "expected offsets that do not decrease and are within the matrix");
    Value counts = (ends - starts + (size - 1)) / size;
    Value block_ends = cumsum(counts, 0);
    Value block = positions(std::min(length, length / size + groups));
    group = searchsorted(block_ends, block, true);
    auto of_group = [&](V x) { return unsqueeze(take_slices(x, 0, group), 1); };
    rows = of_group(starts - (block_ends - counts) * size) + unsqueeze(block, 1) * size + positions(size);
    rows = where(rows < of_group(ends), rows, length);
  }

  Value cut(V matrix) const { return where(unsqueeze(rows < matrix.size(0), 2), take_slices(matrix, 0, rows), 0); }

  Value group;  // The group of each block.
  Value rows;   // The source row of each slot in each block; out of range for padding.
};

Value by_row_groups(V rows, V matrices, V offsets) {
  Blocks blocks(offsets, rows.size(0));
  Value products = dot_general(blocks.cut(rows), take_slices(matrices, 0, blocks.group), {{2}, {0}}, {{1}, {0}});
  return add_slices(products, 0, blocks.rows, rows.size(0));
}

LOWER("_grouped_mm", [](V a, V b, const OptionalValue& offsets, const OptionalValue& bias) {
  if (bias) throw Unsupported("there is a bias");
  if (!offsets) return dot_general(a, b, {{2}, {0}}, {{1}, {0}});
  if (offsets->numel() == 0) return full(result_type(), 0);
  if (b.rank() == 3) return by_row_groups(a, b, *offsets);
  if (a.rank() == 3) return swap_last(by_row_groups(swap_last(b), swap_last(a), *offsets));
  Blocks blocks(*offsets, b.size(0));
  Value products = dot_general(blocks.cut(swap_last(a)), blocks.cut(b), {{1}, {0}}, {{1}, {0}});
  return add_slices(widen(products), 0, blocks.group, offsets->numel());
});

// Distances.

Value distance(V difference, double p) {
  Value size = abs(difference);
  Ints last{size.rank() - 1};
  if (p == 0) return sum(convert(size != 0, size.dtype()), last);
  if (std::isinf(p)) return max(amax(size, last), 0);
  return p == 2 ? sqrt(sum(size * size, last)) : pow(sum(pow(size, p), last), 1 / p);
}

// The gradient of `distance` with respect to `difference`.
Value distance_gradient(V grad, V difference, double p, V distances) {
  Value size = abs(difference);
  Value whole = unsqueeze(widen(distances), distances.rank());
  // XLA multiplies by the reciprocal of a broadcast divisor, so the largest element's ratio need not be exactly 1.
  Value slope = std::isinf(p) ? convert(size == whole, size.dtype()) : pow(size / whole, p - 1);
  slope = where(difference == 0, 0, where(difference < 0, -slope, slope));
  return p == 0 ? full(slope.type(), 0) : slope * unsqueeze(widen(grad), grad.rank());
}

Value all_differences(V a, V b) { return unsqueeze(widen(a), a.rank() - 1) - unsqueeze(widen(b), b.rank() - 2); }

LOWER("_cdist_forward", [](V a, V b, double p) { return distance(all_differences(a, b), p); });
LOWER("_cdist_backward", [](V grad, V a, V b, double p, V distances) {
  if (grad.numel() == 0) return full(result_type(), 0);
  return sum(distance_gradient(grad, all_differences(a, b), p, distances), {grad.rank() - 1});
});

// The pairs i < j below `n`, in row-major order.
Values pairs(int64_t n) {
  Value i = positions(n);
  Value starts = i * (2 * n - 1 - i) / 2;
  Value pair = positions(n * (n - 1) / 2);
  Value first = searchsorted(starts, pair, true) - 1;
  return {first, pair - take_slices(starts, 0, first) + first + 1};
}

Value pair_differences(V x, const Values& pair) {
  return widen(take_slices(x, 0, pair[0])) - widen(take_slices(x, 0, pair[1]));
}

LOWER("_pdist_forward", [](V x, double p) { return distance(pair_differences(x, pairs(x.size(0))), p); });
LOWER("_pdist_backward", [](V grad, V x, double p, V distances) {
  Values pair = pairs(x.size(0));
  Value grad_difference = distance_gradient(grad, pair_differences(x, pair), p, distances);
  return add_slices(grad_difference, 0, pair[0], x.size(0)) - add_slices(grad_difference, 0, pair[1], x.size(0));
});

// Triangular matrices.

Value solve_triangular(V a, V b, bool upper, bool left, bool unit_diagonal) {
  const Type& result = result_type();
  return triangular_solve(a, broadcast_to(convert(b, result.dtype), result.shape), upper, left, unit_diagonal);
}

LOWER("linalg_solve_triangular", solve_triangular);
LOWER("triangular_solve", [](V b, V a, bool upper, bool transposed, bool unit_diagonal) {
  return Values{solve_triangular(transposed ? swap_last(a) : a, b, upper != transposed, true, unit_diagonal),
                broadcast_to(a, result_type(1).shape)};
});

Value cholesky_solve(V b, V factor, bool upper) {
  Value adjoint = conj(swap_last(factor));
  Value halfway = solve_triangular(upper ? adjoint : factor, b, false, true, false);
  return solve_triangular(upper ? factor : adjoint, halfway, true, true, false);
}

LOWER("cholesky_solve", cholesky_solve);
LOWER("cholesky_inverse", [](V factor, bool upper) {
  Ints square{factor.size(-1), factor.size(-1)};
  Value identity = positions(square, 0) == positions(square, 1);
  check(~identity | (factor != 0), "a diagonal element is zero, so the input is singular");
  return cholesky_solve(identity, factor, upper);
});

// The factor, and the order of the first leading minor that is not positive-definite, or zero.
Values cholesky(Value a, bool upper, bool check_errors) {
  int64_t rank = a.rank();
  int64_t n = a.size(-1);
  Ints batch = pick(a.shape(), range(0, rank - 2));
  if (n == 0) return {a, full({DType::I32, batch}, 0)};
  if (upper) a = swap_last(a);
  Value row = positions({n, n}, 0);
  Value column = positions({n, n}, 1);
  auto factor = [&](V x) { return where(row >= column, emit("stablehlo.cholesky", {x}, x.type(), "lower = true"), 0); };
  auto fails = [&](V l) { return amax((row == column) & ~(real(l) > 0), {rank - 2, rank - 1}, true); };
  Value lower = factor(a);
  // XLA does not say where a factorization fails. Bisection finds the first leading minor that does.
  Value bad = where(fails(lower), constant(DType::I64, n), 0);
  auto is_open = [&](const Values& bounds) { return amax(bounds[1] - bounds[0] > 1, range(0, rank)); };
  bad = while_loop({full(bad.type(), 0), bad}, is_open, [&](const Values& bounds) {
    Value middle = (bounds[0] + bounds[1]) / 2;
    Value failed = fails(factor(where(max(row, column) < middle, a, convert(row == column, a.dtype()))));
    return Values{where(failed, bounds[0], middle), where(failed, middle, bounds[1])};
  })[1];
  if (check_errors) check(bad == 0, "the input is not positive-definite", Check::Kind::LinAlg);
  return Values{upper ? swap_last(lower) : lower, reshape(bad, batch)};
}

LOWER("linalg_cholesky_ex", cholesky);
LOWER("cholesky", [](V a, bool upper) { return cholesky(a, upper, true)[0]; });

// Scaling and squaring. Each matrix is halved until its norm is at most 1, where the Taylor series is short.
LOWER("linalg_matrix_exp", [](V input) {
  Value a = widen(input);
  if (a.size(-1) == 1) return exp(a);
  Value norm = amax(sum(abs(a), {row_dim(a)}, true), {column_dim(a)}, true);
  Value halvings = where(is_finite(norm), max(ceil(log(norm) / std::numbers::ln2), 0), 0);
  a = a * convert(pow(0.5, halvings), a.dtype());
  Value one = identity(a.type());
  Value power = one;
  for (int k = norm.dtype() == DType::F64 ? 18 : 11; k > 0; --k) power = one + matrix_product(a, power) / k;
  auto square_once = [](const Values& now) {
    return Values{where(now[1] > 0, matrix_product(now[0], now[0]), now[0]), now[1] - 1};
  };
  power = while_loop(
      {power, halvings}, [](const Values& now) { return amax(now[1] > 0, all_dims(now[1])); }, square_once)[0];
  return where(is_finite(norm), power, std::numeric_limits<double>::quiet_NaN());
});

}  // namespace
}  // namespace lazuli::lowering
