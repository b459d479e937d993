// Shape ops that copy (cat, stack, flip, roll, repeat, tril, constant padding), and the inverses of slice and select.
#include <algorithm>

#include "lowering/lowering.h"

namespace lazuli::lowering {
namespace {

// Empty parts may have any shape.
Values nonempty_parts(const Values& parts) {
  Values kept;
  for (V part : parts) {
    if (part.numel() != 0) kept.push_back(convert(part, result_type().dtype));
  }
  return kept;
}

LOWER("cat", [](const Values& parts, int64_t dim) {
  return concatenate(nonempty_parts(parts), wrap_dim(dim, result_type().rank()));
});
LOWER("stack", [](const Values& parts, int64_t dim) {
  return stack(nonempty_parts(parts), wrap_dim(dim, result_type().rank()));
});
LOWER("flip", [](V x, const Ints& dims) { return reverse(x, wrap_dims(dims, x.rank())); });

Value rotate(V x, int64_t shift, int64_t dim) {
  int64_t size = x.size(dim);
  int64_t cut = (size - shift % size) % size;
  return cut == 0 ? x : concatenate({slice(x, dim, cut, size), slice(x, dim, 0, cut)}, dim);
}

LOWER("roll", [](Value x, const Ints& shifts, const Ints& dims) {
  if (dims.empty() || x.rank() == 0) return reshape(rotate(flatten(x), shifts.at(0), 0), x.shape());
  for (size_t i = 0; i < dims.size(); ++i) x = rotate(x, shifts.at(i), wrap_dim(dims[i], x.rank()));
  return x;
});

LOWER("repeat", [](V x, const Ints& repeats) {
  int64_t added = std::ssize(repeats) - x.rank();
  Ints tiled = pick(repeats, range(0, added));
  Ints dims;
  for (int64_t dim = 0; dim < x.rank(); ++dim) {
    tiled = concat(tiled, {repeats[added + dim], x.size(dim)});
    dims.push_back(std::ssize(tiled) - 1);
  }
  return reshape(broadcast_in_dim(x, tiled, dims), result_type().shape);
});

// Keeps the elements whose diagonal, which is their column minus their row, is at most or at least this one.
template <bool kLower>
Value triangle(V x, int64_t diagonal) {
  // The CPU's plugin compares a lone element's diagonal with a negative one wrongly.
  if (x.size(-2) == 1 && x.size(-1) == 1) return (kLower ? diagonal >= 0 : diagonal <= 0) ? x : full(x.type(), 0);
  Type matrix{DType::I64, {x.size(-2), x.size(-1)}};
  Value diagonals = iota(matrix, 1) - iota(matrix, 0);
  return where(kLower ? diagonals <= diagonal : diagonals >= diagonal, x, 0);
}

LOWER("tril", triangle<true>);
LOWER("triu", triangle<false>);

LOWER("constant_pad_nd", [](V x, const Ints& padding, V fill) {
  Ints low(x.rank());
  Ints high(x.rank());
  for (int64_t i = 0; i < std::ssize(padding); ++i) (i % 2 == 0 ? low : high).at(x.rank() - 1 - i / 2) = padding[i];
  return pad(x, fill, low, high);
});

// The inverse of slicing: `part` at `start, start + step, ...` along `dim`, amid zeros.
Value spread(V part, int64_t dim, int64_t start, int64_t step) {
  const Ints& shape = result_type().shape;
  if (part.numel() == 0) return full({part.dtype(), shape}, 0);
  auto at_dim = [&](int64_t amount) { return replace_at(Ints(part.rank()), dim, amount); };
  int64_t high = shape[dim] - start - (part.size(dim) - 1) * step - 1;
  return pad(part, constant(part.dtype(), 0), at_dim(start), at_dim(high), at_dim(part.size(dim) == 1 ? 0 : step - 1));
}

Value overwrite(V x, V part, int64_t dim, int64_t start, int64_t step) {
  Value update = convert(part, x.dtype());
  if (step != 1) {
    return where(spread(full({DType::Bool, part.shape()}, true), dim, start, step), spread(update, dim, start, step),
                 x);
  }
  Values starts(x.rank(), constant(DType::I64, 0));
  starts[dim] = constant(DType::I64, start);
  return dynamic_update_slice(x, update, starts);
}

// Where a slice along `dim` of the result begins.
int64_t slice_start(int64_t start, int64_t dim) {
  int64_t size = result_type().shape[dim];
  return std::clamp<int64_t>(start < 0 ? start + size : start, 0, size);
}

LOWER("slice_backward", [](V grad, const Ints&, int64_t dim, int64_t start, int64_t, int64_t step) {
  dim = wrap_dim(dim, grad.rank());
  return spread(grad, dim, slice_start(start, dim), step);
});
LOWER("select_backward", [](V grad, const Ints&, int64_t dim, int64_t index) {
  dim = wrap_dim(dim, grad.rank() + 1);
  return spread(unsqueeze(grad, dim), dim, slice_start(index, dim), 1);
});
LOWER("slice_scatter",
      [](V x, V part, int64_t dim, std::optional<int64_t> start, std::optional<int64_t>, int64_t step) {
        dim = wrap_dim(dim, x.rank());
        return overwrite(x, part, dim, slice_start(start.value_or(0), dim), step);
      });
LOWER("select_scatter", [](V x, V part, int64_t dim, int64_t index) {
  dim = wrap_dim(dim, x.rank());
  return overwrite(x, unsqueeze(part, dim), dim, slice_start(index, dim), 1);
});

}  // namespace
}  // namespace lazuli::lowering
