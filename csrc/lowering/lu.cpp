// The LU factorization with partial pivoting, in LAPACK's form, and what is solved with it.
#include "lowering/matrices.h"

namespace lazuli::lowering {
namespace {

// `other` is a row's number for each matrix.
Value exchange_rows(V x, V k, V other) {
  Value row = row_numbers(x);
  return where(row == k, sum(where(row == other, x, 0), {row_dim(x)}, true),
               where(row == other, slice_at(x, row_dim(x), k), x));
}

Value largest_from(V k, V column) {
  Value row = row_numbers(column);
  Value size = where(row >= k, is_complex(column.dtype()) ? abs(real(column)) + abs(imag(column)) : abs(column), -1);
  Value first = amin(where(size == amax(size, {row_dim(size)}, true), row, column.size(-2)), {row_dim(size)}, true);
  return where(first < column.size(-2), first, k);  // NaN equals nothing.
}

struct Factors {
  Factors(V input, bool exchanges, bool check_errors) {
    int64_t steps = std::min(input.size(-2), input.size(-1));
    auto eliminate = [&](V k, const Values& state) {
      Value a = state[0];
      Value chosen = exchanges ? largest_from(k, slice_at(a, column_dim(a), k)) : k;
      a = exchange_rows(a, k, chosen);
      Value top = slice_at(a, row_dim(a), k);
      Value pivot = slice_at(top, column_dim(a), k);
      Value multipliers = divide(slice_at(a, column_dim(a), k), where(pivot == 0, 1, pivot));
      Value column = column_numbers(a);
      a = where((row_numbers(a) > k) & (column >= k), where(column == k, multipliers, a - multipliers * top), a);
      return Values{a, where(column_numbers(state[1]) == k, chosen + 1, state[1]),
                    where((state[2] == 0) & (pivot == 0), k + 1, state[2])};
    };
    auto zeros = [&](int64_t count) { return full({DType::I32, concat(batch_of(input), {1, count})}, 0); };
    Values end = repeat(steps, {widen(input), zeros(steps), zeros(1)}, eliminate);
    lu = end[0];
    pivots = reshape(end[1], concat(batch_of(input), {steps}));
    info = reshape(end[2], batch_of(input));
    if (check_errors) check(info == 0, "the input matrix is singular", Check::Kind::LinAlg);
  }

  /// `info` is the position of the first zero on the diagonal, from 1.
  Value lu, pivots, info;
};

// For each row of L U, the row of the input that it is. It is a column.
Value row_order(V pivots, int64_t rows) {
  Value each = unsqueeze(pivots, pivots.rank() - 1);
  Value order = iota({DType::I32, concat(batch_of(each), {rows, 1})}, row_dim(each));
  return repeat(each.size(-1), {order}, [&](V k, const Values& state) {
    return Values{exchange_rows(state[0], k, slice_at(each, column_dim(each), k) - 1)};
  })[0];
}

Values unpack(V lu, V pivots) {
  int64_t rows = lu.size(-2);
  int64_t steps = std::min(rows, lu.size(-1));
  Value lower = first_columns(lu, steps);
  lower = where(row_numbers(lower) > column_numbers(lower), lower, identity(lower.type()));
  Value permutation;
  if (result_type().numel() > 0) permutation = swap_last(row_order(pivots, rows)) == row_numbers(lu);
  return {permutation, lower, upper_triangle(first_rows(lu, steps))};
}

// Solves `A X = B`, or with `is_adjoint`, `A^H X = B`.
Value solve_from_left(V lu, V pivots, V b, bool is_adjoint) {
  Value order = broadcast_to(row_order(pivots, b.size(-2)), replace_at(b.shape(), column_dim(b), 1));
  if (is_adjoint) order = swap_last(argsort(swap_last(order)));
  auto reordered = [&](V x) { return take_along(x, row_dim(x), broadcast_to(order, x.shape())); };
  if (!is_adjoint)
    return triangular_solve(lu, triangular_solve(lu, reordered(b), false, true, true), true, true, false);
  Value factors = adjoint(lu);
  return reordered(triangular_solve(factors, triangular_solve(factors, b, false, true, false), true, true, true));
}

Value solve(V lu, V pivots, V b, bool left, bool is_adjoint) {
  if (left) return solve_from_left(lu, pivots, b, is_adjoint);
  return adjoint(solve_from_left(lu, pivots, adjoint(b), !is_adjoint));
}

LOWER("linalg_lu_factor_ex", [](V a, bool pivot, bool check_errors) {
  Factors factors(a, pivot, check_errors);
  return Values{factors.lu, factors.pivots, factors.info};
});
LOWER("linalg_lu", [](V a, bool pivot) {
  Factors factors(a, pivot, false);
  return unpack(factors.lu, factors.pivots);
});
LOWER("lu_unpack", [](V lu, V pivots, bool /*unpack_data*/, bool unpack_pivots) {
  if (unpack_pivots) check_range(pivots, 1, lu.size(-2) + 1, "pivot", false);
  return unpack(lu, pivots);
});
LOWER("linalg_lu_solve", [](V lu, V pivots, V b, bool left, bool is_adjoint) {
  check_range(pivots, 1, lu.size(-2) + 1, "pivot", false);
  return solve(lu, pivots, broadcast_to(b, result_type().shape), left, is_adjoint);
});
LOWER("_linalg_solve_ex", [](V a, V b, bool left, bool check_errors) {
  Factors factors(a, true, check_errors);
  const Ints& shape = result_type().shape;
  bool is_vector = b.rank() == 1 || b.shape() == pick(a.shape(), range(0, a.rank() - 1));
  Value columns = reshape(broadcast_to(b, shape), is_vector ? concat(shape, {1}) : shape);
  Value x = columns.numel() == 0 ? columns : solve(factors.lu, factors.pivots, columns, left, false);
  return Values{reshape(x, shape), factors.lu, factors.pivots, factors.info};
});
LOWER("linalg_inv_ex", [](V a, bool check_errors) {
  Factors factors(a, true, check_errors);
  if (a.numel() == 0) return Values{a, factors.info};
  return Values{solve(factors.lu, factors.pivots, identity(factors.lu.type()), true, false), factors.info};
});

}  // namespace
}  // namespace lazuli::lowering
