// The QR factorization by Householder reflections, in LAPACK's form: reflection k is `I - tau[k] v v^H`, where `v` is 1
// in row k, and below that is stored in column k.
#include "lowering/matrices.h"

namespace lazuli::lowering {
namespace {

Value reflect(V x, V column, V k, V tau) {
  Value row = row_numbers(x);
  Value v = where(row > k, column, convert(row == k, x.dtype()));
  return x - tau * v * sum(conj(v) * x, {row_dim(x)}, true);
}

// R and the reflections in one matrix, and `tau` as a row.
Values householder(V input) {
  int64_t steps = std::min(input.size(-2), input.size(-1));
  auto step = [](V k, const Values& state) {
    V a = state[0];
    Ints rows{row_dim(a)};
    Value row = row_numbers(a);
    Value x = slice_at(a, column_dim(a), k);
    Value alpha = slice_at(x, row_dim(a), k);
    Value size = where(row >= k, abs(x), 0);
    Value largest = amax(size, rows, true);  // Squares could overflow.
    Value norm = largest * sqrt(sum(square(divide(size, largest)), rows, true));
    Value is_done = (amax(where(row > k, size, 0), rows, true) == 0) & (imag(alpha) == 0);
    Value beta = where(is_done, alpha, convert(where(sign_bit(real(alpha)), norm, -norm), a.dtype()));
    Value tau = where(is_done, 0, (beta - alpha) / beta);
    Value stored = where((row > k) & ~is_done, x / (alpha - beta), where(row == k, beta, x));
    Value column = column_numbers(a);
    return Values{where(column > k, reflect(a, stored, k, conj(tau)), where(column == k, stored, a)),
                  where(column_numbers(state[1]) == k, tau, state[1])};
  };
  return repeat(steps, {input, full({input.dtype(), concat(batch_of(input), {1, steps})}, 0)}, step);
}

// `Q x`, or with `is_adjoint`, `Q^H x`.
Value apply_reflections(V stored, V taus, V x, bool is_adjoint) {
  int64_t count = taus.size(-1);
  return repeat(count, {x}, [&](V i, const Values& state) {
    Value k = is_adjoint ? i : count - 1 - i;
    Value tau = slice_at(taus, column_dim(taus), k);
    return Values{reflect(state[0], slice_at(stored, column_dim(stored), k), k, is_adjoint ? conj(tau) : tau)};
  })[0];
}

Value as_row(V vector) { return unsqueeze(vector, vector.rank() - 1); }

LOWER("geqrf", [](V a) {
  Values factors = householder(a);
  return Values{factors[0], reshape(factors[1], result_type(1).shape)};
});
LOWER("linalg_householder_product",
      [](V stored, V tau) { return apply_reflections(stored, as_row(tau), identity(stored.type()), false); });
LOWER("ormqr", [](V stored, V tau, V x, bool left, bool is_adjoint) {
  if (left) return apply_reflections(stored, as_row(tau), x, is_adjoint);
  return adjoint(apply_reflections(stored, as_row(tau), adjoint(x), !is_adjoint));
});
LOWER("linalg_qr", [](V a, std::string_view mode) {
  int64_t inner = mode == "complete" ? a.size(-2) : std::min(a.size(-2), a.size(-1));
  auto [q, r] = qr(a, inner);
  return Values{q, first_rows(r, inner)};
});

}  // namespace

std::pair<Value, Value> qr(V a, int64_t columns) {
  Values factors = householder(a);
  Value start = identity({a.dtype(), replace_at(a.shape(), column_dim(a), columns)});
  return {apply_reflections(factors[0], factors[1], start, false), upper_triangle(factors[0])};
}

}  // namespace lazuli::lowering
