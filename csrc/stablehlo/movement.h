// Data movement ops (reshape, transpose, broadcast, slice, pad, gather, scatter), and helpers for lists of dimensions.
// Dimensions are never negative here. An op that would be a no-op returns its operand.
//
// On the CPU, transposes sink past elementwise ops, slices, pads and concatenations. Those then work in the memory
// order of the kernels around them, whose transposes cancel. XLA would fuse them into a loop that it cannot vectorize.
#pragma once

#include "stablehlo/builder.h"

namespace lazuli::hlo {

/// `begin, ..., end - 1`
Ints range(int64_t begin, int64_t end);
/// The dimensions below `rank` that are not in `dims`, ascending.
Ints other_dims(int64_t rank, const Ints& dims);
/// `values[i]` for each i in `positions`.
Ints pick(const Ints& values, const Ints& positions);
/// A copy of `values` with `value` at `position`.
Ints replace_at(Ints values, int64_t position, int64_t value);
Ints inverse_permutation(const Ints& permutation);
/// `0, 2, ..., rank - 1, 1`
Ints channels_last_order(int64_t rank);

template <typename T = int64_t>
std::vector<T> concat(std::vector<T> front, const std::vector<T>& back) {
  for (const T& item : back) front.push_back(item);
  return front;
}

Value reshape(const Value& x, const Ints& shape);
Value unsqueeze(const Value& x, int64_t dim);
/// Result dimension i is dimension `permutation[i]` of `x`.
Value transpose(const Value& x, const Ints& permutation);
/// Dimension i of `x` becomes dimension `dims[i]` of the result; dimensions of size 1 are expanded.
Value broadcast_in_dim(const Value& x, const Ints& shape, const Ints& dims);
/// Broadcasts as NumPy does, aligning the trailing dimensions.
Value broadcast_to(const Value& x, const Ints& shape);
Values broadcast_all(Values values);
/// Appends an elementwise op on operands of one shape.
Value emit_elementwise(std::string_view op, const Values& operands, DType dtype, std::string_view attributes = {});

Value slice(const Value& x, const Ints& starts, const Ints& limits, const Ints& steps);
Value slice(const Value& x, int64_t dim, int64_t start, int64_t limit, int64_t step = 1);
/// Starts are scalars of one integer dtype, clamped so that the slice fits.
Value dynamic_slice(const Value& x, const Values& starts, const Ints& sizes);
Value dynamic_update_slice(const Value& x, const Value& update, const Values& starts);
Value concatenate(const Values& values, int64_t dim);
Value stack(const Values& values, int64_t dim);
/// Negative padding crops. `interior` goes between neighbours, and defaults to none.
Value pad(Value x, const Value& fill, Ints low, Ints high, Ints interior = {});
Value reverse(const Value& x, const Ints& dims);

/// Reads `x` at `indices[k]` along `dims[k]`. The indices broadcast together, and are clamped into range. The result
/// has their shape, followed by the other dimensions of `x`. An undefined index makes its dimension a batching
/// dimension, which the indices have at the same position and size; such dimensions shard without communication.
Value gather(const Value& x, const Ints& dims, const Values& indices);

using Combine = std::function<Value(const Value&, const Value&)>;

/// The inverse of `gather`, whose result's shape `updates` has: each addressed element becomes
/// `combine(element, update)`, by default the update. Indices out of range are skipped.
Value scatter(const Value& x, const Ints& dims, const Values& indices, const Value& updates,
              const Combine& combine = {});

/// The runs of `length` elements of the vector `x` that start at `starts`, along a new last dimension; and `x` with
/// other such runs.
Value gather_runs(const Value& x, const Value& starts, int64_t length);
Value scatter_runs(const Value& x, const Value& starts, const Value& runs);

}  // namespace lazuli::hlo
