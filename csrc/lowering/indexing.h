// Addressing by tensors of indices, for the families that build on it.
#pragma once

#include "lowering/lowering.h"

namespace lazuli::lowering {

inline Value flatten(const Value& x) { return reshape(x, {x.numel()}); }
inline Value at_least_1d(const Value& x) { return x.rank() == 0 ? flatten(x) : x; }
/// Each element's int64 index along `dim`.
inline Value positions(const Ints& shape, int64_t dim) { return iota({DType::I64, shape}, dim); }
/// `0, ..., count - 1`
inline Value positions(int64_t count) { return positions({count}, 0); }

/// `index`, which raises unless it is in `[0, size)`. The functions further down check nothing.
Value checked(const Value& index, int64_t size);
/// The same for the ops whose negative indices count from the end.
Value wrapped(const Value& index, int64_t size);

/// Moves one dimension, and keeps the others in order.
Value move_dim(const Value& x, int64_t from, int64_t to);
/// The slices of `x` at `index` along `dim`, whose place the dimensions of `index` take.
Value take_slices(const Value& x, int64_t dim, const Value& index);
/// The transpose of `take_slices`: sums the slices into zeros that are `size` long in `dim`.
Value add_slices(const Value& slices, int64_t dim, const Value& index, int64_t size);
/// For `dim` 1, `x[i][index[i][j]]`.
Value take_along(const Value& x, int64_t dim, const Value& index);
/// The inverse of `take_along`.
Value put_along(const Value& x, int64_t dim, const Value& index, const Value& updates, const Combine& combine = {});
/// A Combine that adds; for bool, "or".
Value plus(const Value& a, const Value& b);

}  // namespace lazuli::lowering
