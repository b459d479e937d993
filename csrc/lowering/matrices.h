// Batches of matrices, for the lowerings of linear algebra.
#pragma once

#include "lowering/indexing.h"
#include "lowering/numerics.h"

namespace lazuli::lowering {

inline int64_t row_dim(V x) { return x.rank() - 2; }
inline int64_t column_dim(V x) { return x.rank() - 1; }
inline Ints batch_of(V x) { return pick(x.shape(), range(0, x.rank() - 2)); }
inline Value swap_last(V x) { return move_dim(x, column_dim(x), row_dim(x)); }
inline Value adjoint(V x) { return conj(swap_last(x)); }
/// Each element's row, and its column, as int32.
inline Value row_numbers(V x) { return iota({DType::I32, {x.size(-2), 1}}, 0); }
inline Value column_numbers(V x) { return iota({DType::I32, {1, x.size(-1)}}, 1); }

inline Value identity(const Type& type) {
  Type numbers{DType::I32, type.shape};
  return convert(iota(numbers, type.rank() - 2) == iota(numbers, type.rank() - 1), type.dtype);
}
inline Value upper_triangle(V x) { return where(row_numbers(x) <= column_numbers(x), x, 0); }
inline Value first_rows(V x, int64_t count) { return slice(x, row_dim(x), 0, count); }
inline Value first_columns(V x, int64_t count) { return slice(x, column_dim(x), 0, count); }
/// As one row, of a matrix that has at least as many rows as columns.
inline Value diagonal(V x) { return sum(where(row_numbers(x) == column_numbers(x), x, 0), {row_dim(x)}, true); }
inline Value squared_size(V x) { return is_complex(x.dtype()) ? square(real(x)) + square(imag(x)) : square(x); }

/// The slice of size 1 at `index`, an int32 scalar.
inline Value slice_at(V x, int64_t dim, V index) {
  Values starts(x.rank(), constant(DType::I32, 0));
  starts[dim] = index;
  return dynamic_slice(x, starts, replace_at(x.shape(), dim, 1));
}

inline Value matrix_product(V a, V b) {
  Ints batch = range(0, row_dim(a));
  return dot_general(a, b, {{column_dim(a)}, batch}, {{row_dim(b)}, batch});
}

/// `a` is broadcast to the batch of `b`.
inline Value triangular_solve(V a, V b, bool upper, bool left, bool unit_diagonal) {
  auto flag = [](bool value) { return value ? "true" : "false"; };
  return emit("stablehlo.triangular_solve",
              {broadcast_to(convert(a, b.dtype()), concat(batch_of(b), {a.size(-1), a.size(-1)})), b}, b.type(),
              str("left_side = ", flag(left), ", lower = ", flag(!upper), ", unit_diagonal = ", flag(unit_diagonal),
                  ", transpose_a = #stablehlo<transpose NO_TRANSPOSE>"));
}

/// Q with this many columns, and R with all its rows. Defined in qr.cpp.
std::pair<Value, Value> qr(V a, int64_t columns);

}  // namespace lazuli::lowering
