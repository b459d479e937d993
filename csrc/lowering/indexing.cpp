// Indexing, gather and scatter ops. XLA would clamp or skip an index that is out of bounds, so every op checks its own.
#include "lowering/indexing.h"

#include <algorithm>

namespace lazuli::lowering {
namespace {

// The permutation that moves the first `count` of `rank` dimensions so that they start at `to`.
Ints leading_to(int64_t rank, int64_t count, int64_t to) {
  return concat(concat(range(count, count + to), range(0, count)), range(count + to, rank));
}

Values coordinates_along(V x, int64_t dim, V index) {
  Values coordinates(index.rank());
  for (int64_t i = 0; i < index.rank(); ++i) {
    if (i == dim || index.size(i) != x.size(i)) coordinates[i] = i == dim ? index : positions(index.shape(), i);
  }
  return coordinates;
}

}  // namespace

Value move_dim(V x, int64_t from, int64_t to) {
  Ints order = other_dims(x.rank(), {from});
  order.insert(order.begin() + to, from);
  return transpose(x, order);
}

Value take_slices(V x, int64_t dim, V index) {
  Value slices = gather(x, {dim}, {index});
  return transpose(slices, leading_to(slices.rank(), index.rank(), dim));
}

Value add_slices(V slices, int64_t dim, V index, int64_t size) {
  Ints shape = concat(concat(pick(slices.shape(), range(0, dim)), {size}),
                      pick(slices.shape(), range(dim + index.rank(), slices.rank())));
  Value updates = transpose(slices, inverse_permutation(leading_to(slices.rank(), index.rank(), dim)));
  return scatter(full({slices.dtype(), shape}, 0), {dim}, {index}, updates, plus);
}

Value take_along(V x, int64_t dim, V index) { return gather(x, all_dims(x), coordinates_along(x, dim, index)); }

Value put_along(V x, int64_t dim, V index, V updates, const Combine& combine) {
  return scatter(x, all_dims(x), coordinates_along(x, dim, index), updates, combine);
}

Value checked(V index, int64_t size) {
  check_range(index, 0, size);
  return index;
}

Value wrapped(V index, int64_t size) {
  check_range(index, -size, size);
  Value wide = convert(index, DType::I64);
  return where(wide < 0, wide + size, wide);
}

namespace {

// The arguments of `scatter`, to which every indexed write is reduced.
struct Write {
  Ints dims;
  Values indices;
  Value updates;
};

Value assign(V x, const Write& write) {
  return reshape(scatter(at_least_1d(x), write.dims, write.indices, convert(write.updates, x.dtype())), x.shape());
}

// The combiner of a scatter reduction, and its identity element.
std::pair<Combine, Value> reduction(std::string_view name, DType dtype) {
  if (name == "amax" || name == "max") return {maximum, lowest(dtype)};
  if (name == "amin" || name == "min") return {minimum, highest(dtype)};
  if (name == "prod" || name == "multiply") return {std::multiplies(), constant(dtype, 1)};
  return {plus, constant(dtype, 0)};
}

Value accumulate(V x, const Write& write, std::string_view name = "sum", bool include_self = true) {
  auto fold = [&](Value start, V updates) {
    auto [combine, identity] = reduction(name, start.dtype());
    if (!include_self) start = assign(start, {write.dims, write.indices, broadcast_to(identity, updates.shape())});
    return scatter(start, write.dims, write.indices, convert(updates, start.dtype()), combine);
  };
  // A few updates of a large tensor are each rounded, as in eager, to spare the rest of it two conversions.
  Value total = fold(is_small_part(write.updates.numel(), x.numel()) ? x : widen(at_least_1d(x)), write.updates);
  if (name != "mean") return reshape(total, x.shape());
  Value count = fold(full({DType::I64, total.shape()}, 1), full({DType::I64, write.updates.shape()}, 1));
  if (is_floating(x.dtype()) || is_complex(x.dtype())) return reshape(total / convert(count, total.dtype()), x.shape());
  total = convert(total, DType::I64);
  return reshape(where(total < 0, total - count + 1, total) / count, x.shape());  // Rounds down.
}

// NumPy's advanced indexing.
struct Subscript {
  Subscript(V x, const Values& subscripts) {
    for (int64_t dim = 0; dim < std::ssize(subscripts); ++dim) {
      V index = subscripts[dim];
      if (!index.defined()) continue;
      if (index.dtype() == DType::Bool || index.dtype() == DType::U8) throw Unsupported("an index is a mask");
      dims.push_back(dim);
      indices.push_back(index);
    }
    if (dims.empty()) throw Unsupported("there is no index");
    indices = broadcast_all(indices);
    shape = concat(indices[0].shape(), pick(x.shape(), other_dims(x.rank(), dims)));
    bool adjacent = dims.back() - dims.front() + 1 == std::ssize(dims);
    order = leading_to(std::ssize(shape), indices[0].rank(), adjacent ? dims.front() : 0);
    for (size_t i = 0; i < dims.size(); ++i) indices[i] = wrapped(indices[i], x.size(dims[i]));
  }

  Ints dims;
  Values indices;
  Ints shape;  // The shape of the gather's result.
  Ints order;  // The permutation from that shape to PyTorch's order of dimensions.
};

LOWER("index.Tensor _unsafe_index.Tensor", [](V x, const Values& subscripts) {
  Subscript at(x, subscripts);
  return transpose(gather(x, at.dims, at.indices), at.order);
});

LOWER("index_put _unsafe_index_put _index_put_impl", [](V x, const Values& subscripts, Value values, bool add) {
  Subscript at(x, subscripts);
  int64_t surplus = std::max<int64_t>(values.rank() - std::ssize(at.shape), 0);
  values = reshape(values, pick(values.shape(), range(surplus, values.rank())));
  values = transpose(broadcast_to(values, pick(at.shape, at.order)), inverse_permutation(at.order));
  Write write{at.dims, at.indices, values};
  return add ? accumulate(x, write) : assign(x, write);
});

// Whole slices along one dimension.

LOWER("index_select", [](Value x, int64_t dim, V index) {
  x = at_least_1d(x);
  dim = wrap_dim(dim, x.rank());
  return reshape(take_slices(x, dim, checked(flatten(index), x.size(dim))), result_type().shape);
});

Write to_slices(Value x, int64_t dim, V index, V source, decltype(checked) validate = checked) {
  x = at_least_1d(x);
  dim = wrap_dim(dim, x.rank());
  Ints shape = replace_at(x.shape(), dim, index.numel());
  return {{dim}, {validate(flatten(index), x.size(dim))}, move_dim(broadcast_to(source, shape), dim, 0)};
}

LOWER("index_copy", [](V x, int64_t dim, V index, V source) { return assign(x, to_slices(x, dim, index, source)); });
LOWER("index_fill.int_Scalar index_fill.int_Tensor",
      [](V x, int64_t dim, V index, V fill) { return assign(x, to_slices(x, dim, index, fill, wrapped)); });
LOWER("index_add", [](V x, int64_t dim, V index, V source, V alpha) {
  return accumulate(x, to_slices(x, dim, index, widen(source) * convert(alpha, opmath_dtype(source.dtype()))));
});
LOWER("index_reduce", [](V x, int64_t dim, V index, V source, std::string_view name, bool include_self) {
  return accumulate(x, to_slices(x, dim, index, source), name, include_self);
});

// Single elements along one dimension.

LOWER("gather", [](Value x, int64_t dim, V index) {
  x = at_least_1d(x);
  dim = wrap_dim(dim, x.rank());
  check_range(index, 0, x.size(dim), "index", false);
  return reshape(take_along(x, dim, at_least_1d(index)), index.shape());
});

Write to_elements(Value x, int64_t dim, Value index, V source) {
  x = at_least_1d(x);
  dim = wrap_dim(dim, x.rank());
  // An empty index may have any rank.
  index = index.numel() == 0 ? reshape(index, Ints(x.rank(), 0)) : at_least_1d(index);
  check_range(index, 0, x.size(dim), "index", false);
  Value updates = source.rank() == 0 || index.numel() == 0
                      ? broadcast_to(source.rank() == 0 ? source : constant(x.dtype(), 0), index.shape())
                      : slice(source, Ints(x.rank(), 0), index.shape(), Ints(x.rank(), 1));
  return {all_dims(x), coordinates_along(x, dim, index), updates};
}

LOWER("scatter.src scatter.value",
      [](V x, int64_t dim, V index, V source) { return assign(x, to_elements(x, dim, index, source)); });
LOWER("scatter_add",
      [](V x, int64_t dim, V index, V source) { return accumulate(x, to_elements(x, dim, index, source)); });
LOWER("scatter.reduce scatter.value_reduce", [](V x, int64_t dim, V index, V source, std::string_view name) {
  return accumulate(x, to_elements(x, dim, index, convert(source, x.dtype())), name);
});
LOWER("scatter_reduce.two", [](V x, int64_t dim, V index, V source, std::string_view name, bool include_self) {
  return accumulate(x, to_elements(x, dim, index, source), name, include_self);
});

// Elements in row-major order.

LOWER("take", [](V x, V index) { return gather(flatten(x), {0}, {wrapped(index, x.numel())}); });
LOWER("put", [](V x, V index, V source, bool add) {
  Write write{{0}, {wrapped(flatten(index), x.numel())}, flatten(source)};
  return reshape(add ? accumulate(flatten(x), write) : assign(flatten(x), write), x.shape());
});

// For each true element of a mask, the number of true ones before it; -1 for the others.
Value ranks_in(V mask, const Ints& shape) {
  Value flags = flatten(broadcast_to(convert(mask, DType::Bool), shape));
  return reshape(where(flags, cumsum(convert(flags, DType::I64), 0) - 1, -1), shape);
}

LOWER("masked_scatter", [](V x, V mask, V source) {
  Value ranks = ranks_in(mask, result_type().shape);
  check(ranks < source.numel(), "expected the source to have at least as many elements as the mask has ones");
  return where(ranks >= 0, gather(flatten(source), {0}, {ranks}), x);
});
LOWER("masked_scatter_backward", [](V grad, V mask, const Ints& shape) {
  Values both = broadcast_all({grad, mask});
  return reshape(add_slices(both[0], 0, ranks_in(mask, both[0].shape()), product(shape)), shape);
});

}  // namespace
}  // namespace lazuli::lowering
