#include "stablehlo/movement.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <optional>

#include "stablehlo/elementwise.h"
#include "stablehlo/reduce.h"

namespace lazuli::hlo {
namespace {

Ints sorted(Ints values) {
  std::ranges::sort(values);
  return values;
}

// The `start_indices` operand of a gather or scatter, and the dimension numbers that go with it.
struct StartIndices {
  StartIndices(const Value& x, const Ints& dims, const Values& indices) {
    auto is_narrow = [](const Value& index) { return !index.defined() || index.dtype() == DType::I32; };
    bool stays_narrow = target().is_accelerator && std::ranges::all_of(indices, is_narrow) &&
                        x.numel() < std::numeric_limits<int32_t>::max();
    Values coordinates;
    for (size_t i = 0; i < dims.size(); ++i) {
      (indices.at(i).defined() ? indexed : batching).push_back(dims[i]);
      if (indices[i].defined()) coordinates.push_back(stays_narrow ? indices[i] : convert(indices[i], DType::I64));
    }
    coordinates = broadcast_all(coordinates);
    rank = coordinates.at(0).rank();
    vectors = stack(coordinates, rank);
  }

  std::string batching_attributes(const char* of_operand, const char* of_indices) const {
    return batching.empty() ? ""
                            : str(", ", of_operand, " = ", list(batching), ", ", of_indices, " = ", list(batching));
  }

  Ints indexed, batching;
  int64_t rank;   // The rank of the indices.
  Value vectors;  // One coordinate for each indexed dimension, along a new last one.
};

// If all of these but the broadcasts are the same transpose, returns `op` of their sources, transposed alike. `op` also
// gets the dimension of the values that each dimension of the sources is.
std::optional<Value> before_transposing(const Values& values, const auto& op) {
  const Ints* permutation = nullptr;
  for (const Value& x : values) {
    if (x.is_broadcast) continue;
    if (!x.transposition || (permutation != nullptr && *permutation != x.transposition->permutation)) return {};
    permutation = &x.transposition->permutation;
  }
  if (permutation == nullptr) return {};
  Ints dims = inverse_permutation(*permutation);
  return transpose(op(map_vector(values, [&](const Value& x) { return transpose(x, dims); }), dims), *permutation);
}

Value as_broadcast(Value x, bool is_broadcast) {
  x.is_broadcast = is_broadcast;
  return x;
}

// XLA's CPU backend scatters an element at a time, in a loop that is slower than a few passes over short lines.
std::optional<Value> scatter_by_selects(Value x, const Ints& dims, const Values& indices, const Value& updates,
                                        const Combine& combine) {
  constexpr int64_t kMostPasses = 8;
  constexpr int64_t kLongestLine = 256;
  if (target().is_accelerator || dims != range(0, x.rank()) || std::ranges::count_if(indices, &Value::defined) != 1)
    return {};
  auto index = std::ranges::find_if(indices, &Value::defined);
  int64_t dim = index - indices.begin();
  if (index->rank() != x.rank() || index->size(dim) > kMostPasses || x.size(dim) > kLongestLine) return {};
  for (int64_t k = 0; k < index->size(dim); ++k) {
    Value update = slice(updates, dim, k, k + 1);
    Value is_here = iota({DType::I64, x.shape()}, dim) == convert(slice(*index, dim, k, k + 1), DType::I64);
    x = where(is_here, combine ? combine(x, broadcast_to(update, x.shape())) : update, x);
  }
  return x;
}

}  // namespace

Ints range(int64_t begin, int64_t end) {
  Ints values(std::max<int64_t>(end - begin, 0));
  std::iota(values.begin(), values.end(), begin);
  return values;
}

Ints other_dims(int64_t rank, const Ints& dims) {
  Ints others = range(0, rank);
  std::erase_if(others, [&](int64_t dim) { return std::ranges::count(dims, dim) != 0; });
  return others;
}

Ints pick(const Ints& values, const Ints& positions) {
  return map_vector(positions, [&](int64_t position) { return values.at(position); });
}

Ints replace_at(Ints values, int64_t position, int64_t value) {
  values.at(position) = value;
  return values;
}

Ints inverse_permutation(const Ints& permutation) {
  Ints inverse(permutation.size());
  for (int64_t i = 0; i < std::ssize(permutation); ++i) inverse.at(permutation[i]) = i;
  return inverse;
}

Ints channels_last_order(int64_t rank) { return concat(concat({0}, range(2, rank)), {1}); }

Value reshape(const Value& x, const Ints& shape) {
  if (x.shape() == shape) return x;
  if (x.numel() != product(shape)) throw TypeError(str("cannot reshape ", x.type().brief(), " to ", list(shape)));
  return emit("stablehlo.reshape", {x}, {x.dtype(), shape});
}

Value unsqueeze(const Value& x, int64_t dim) {
  return reshape(x, concat(concat(pick(x.shape(), range(0, dim)), {1}), pick(x.shape(), range(dim, x.rank()))));
}

Value transpose(const Value& x, const Ints& permutation) {
  if (std::ranges::is_sorted(permutation)) return x;
  if (x.transposition) return transpose(x.transposition->source, pick(x.transposition->permutation, permutation));
  Value result = emit("stablehlo.transpose", {x}, {x.dtype(), pick(x.shape(), permutation)},
                      "permutation = " + array(permutation));
  if (!target().is_accelerator && !target().partitioned && !x.is_broadcast)
    result.transposition = std::make_shared<Transposition>(Transposition{x, permutation});
  return as_broadcast(result, x.is_broadcast);
}

Value broadcast_in_dim(const Value& x, const Ints& shape, const Ints& dims) {
  if (x.shape() == shape && std::ranges::is_sorted(dims)) return x;
  bool fits = std::ssize(dims) == x.rank();
  for (int64_t i = 0; fits && i < x.rank(); ++i) {
    fits = dims[i] >= 0 && dims[i] < std::ssize(shape) && (x.size(i) == 1 || x.size(i) == shape[dims[i]]);
  }
  if (!fits) throw TypeError(str("cannot broadcast ", x.type().brief(), " to ", list(shape)));
  return as_broadcast(
      emit("stablehlo.broadcast_in_dim", {x}, {x.dtype(), shape}, "broadcast_dimensions = " + array(dims)),
      x.is_broadcast || product(shape) > x.numel());
}

Value broadcast_to(const Value& x, const Ints& shape) {
  return broadcast_in_dim(x, shape, range(std::ssize(shape) - x.rank(), std::ssize(shape)));
}

Values broadcast_all(Values values) {
  Ints shape;
  for (const Value& value : values) {
    if (value.rank() > std::ssize(shape)) shape = concat(Ints(value.rank() - shape.size(), 1), shape);
    for (int64_t i = 1; i <= value.rank(); ++i) {
      if (value.size(-i) != 1) shape[shape.size() - i] = value.size(-i);
    }
  }
  for (Value& value : values) value = broadcast_to(value, shape);
  return values;
}

Value emit_elementwise(std::string_view op, const Values& operands, DType dtype, std::string_view attributes) {
  auto plain = [&](const Values& given, const Ints& /*dims*/) {
    return emit(op, given, {dtype, given[0].shape()}, attributes);
  };
  if (std::optional<Value> sunk = before_transposing(operands, plain)) return *sunk;
  return as_broadcast(plain(operands, {}), std::ranges::all_of(operands, &Value::is_broadcast));
}

Value slice(const Value& x, const Ints& starts, const Ints& limits, const Ints& steps) {
  Ints shape;
  for (int64_t i = 0; i < x.rank(); ++i) {
    if (starts.at(i) < 0 || starts[i] > limits.at(i) || limits[i] > x.size(i) || steps.at(i) < 1) {
      throw TypeError(str("cannot slice ", x.type().brief(), " from ", list(starts), " to ", list(limits)));
    }
    shape.push_back((limits[i] - starts[i] + steps[i] - 1) / steps[i]);
  }
  if (shape == x.shape()) return x;
  auto of_source = [&](const Values& source, const Ints& dims) {
    return slice(source[0], pick(starts, dims), pick(limits, dims), pick(steps, dims));
  };
  if (std::optional<Value> sunk = before_transposing({x}, of_source)) return *sunk;
  return emit(
      "stablehlo.slice", {x}, {x.dtype(), shape},
      str("start_indices = ", array(starts), ", limit_indices = ", array(limits), ", strides = ", array(steps)));
}

Value slice(const Value& x, int64_t dim, int64_t start, int64_t limit, int64_t step) {
  return slice(x, replace_at(Ints(x.rank(), 0), dim, start), replace_at(x.shape(), dim, limit),
               replace_at(Ints(x.rank(), 1), dim, step));
}

Value dynamic_slice(const Value& x, const Values& starts, const Ints& sizes) {
  if (sizes == x.shape()) return x;
  return emit("stablehlo.dynamic_slice", concat({x}, starts), {x.dtype(), sizes}, "slice_sizes = " + array(sizes));
}

Value dynamic_update_slice(const Value& x, const Value& update, const Values& starts) {
  if (update.type() == x.type()) return update;
  return emit("stablehlo.dynamic_update_slice", concat({x, update}, starts), x.type());
}

Value concatenate(const Values& values, int64_t dim) {
  if (values.size() == 1) return values[0];
  auto of_sources = [&](const Values& sources, const Ints& dims) {
    return concatenate(sources, inverse_permutation(dims).at(dim));
  };
  if (std::optional<Value> sunk = before_transposing(values, of_sources)) return *sunk;
  // XLA's compile time for a concatenate is quadratic in its operands. The barriers keep it from merging the groups.
  constexpr int64_t kMaxOperands = 64;
  if (std::ssize(values) > kMaxOperands) {
    Values groups;
    for (auto first = values.begin(); first != values.end();) {
      auto last = first + std::min(kMaxOperands, values.end() - first);
      groups.push_back(unary("stablehlo.optimization_barrier", concatenate({first, last}, dim)));
      first = last;
    }
    return concatenate(groups, dim);
  }
  Type result = values.at(0).type();
  result.shape.at(dim) = 0;
  for (const Value& value : values) result.shape[dim] += value.size(dim);
  return emit("stablehlo.concatenate", values, result, str("dimension = ", dim));
}

Value stack(const Values& values, int64_t dim) {
  return concatenate(map_vector(values, [&](const Value& value) { return unsqueeze(value, dim); }), dim);
}

Value pad(Value x, const Value& fill, Ints low, Ints high, Ints interior) {
  interior.resize(x.rank());
  auto of_source = [&](const Values& source, const Ints& dims) {
    return pad(source[0], fill, pick(low, dims), pick(high, dims), pick(interior, dims));
  };
  if (std::optional<Value> sunk = before_transposing({x}, of_source)) return *sunk;
  // The partitioner confuses a cropping pad's result with its operand where their shards have one size.
  for (int64_t i = 0; target().partitioned && i < x.rank(); ++i) {
    int64_t start = std::max<int64_t>(-low.at(i), 0);
    int64_t limit = x.size(i) + std::min<int64_t>(high.at(i), 0);
    if (interior[i] != 0 || start > limit) continue;
    x = slice(x, i, start, limit);
    low[i] += start;
    high[i] = std::max<int64_t>(high[i], 0);
  }
  Ints shape;
  for (int64_t i = 0; i < x.rank(); ++i) {
    shape.push_back(low.at(i) + x.size(i) + std::max<int64_t>(x.size(i) - 1, 0) * interior[i] + high.at(i));
  }
  if (shape == x.shape() && low == Ints(x.rank(), 0) && low == high) return x;
  return emit("stablehlo.pad", {x, convert(fill, x.dtype())}, {x.dtype(), shape},
              str("edge_padding_low = ", array(low), ", edge_padding_high = ", array(high),
                  ", interior_padding = ", array(interior)));
}

Value reverse(const Value& x, const Ints& dims) {
  return dims.empty() ? x : emit("stablehlo.reverse", {x}, x.type(), "dimensions = " + array(dims));
}

Value gather(const Value& x, const Ints& dims, const Values& indices) {
  StartIndices at(x, dims, indices);
  Ints shape = concat(pick(at.vectors.shape(), range(0, at.rank)), pick(x.shape(), other_dims(x.rank(), dims)));
  Type result{x.dtype(), shape};
  if (x.numel() == 0 || result.numel() == 0) return full(result, 0);
  Ints sizes = x.shape();
  for (int64_t dim : dims) sizes.at(dim) = 1;
  return emit("stablehlo.gather", {x, at.vectors}, result,
              str("dimension_numbers = #stablehlo.gather<offset_dims = ", list(range(at.rank, result.rank())),
                  ", collapsed_slice_dims = ", list(sorted(at.indexed)),
                  at.batching_attributes("operand_batching_dims", "start_indices_batching_dims"),
                  ", start_index_map = ", list(at.indexed), ", index_vector_dim = ", at.rank,
                  ">, slice_sizes = ", array(sizes)));
}

Value scatter(const Value& x, const Ints& dims, const Values& indices, const Value& updates, const Combine& combine) {
  if (x.numel() == 0 || updates.numel() == 0) return x;
  if (std::optional<Value> selected = scatter_by_selects(x, dims, indices, updates, combine)) return *selected;
  StartIndices at(x, dims, indices);
  // The partitioner aborts where it must pad indices of any other type. XLA also adds one of this type for each
  // batching dimension, and accelerators emulate 64-bit arithmetic.
  int64_t most = std::ranges::max(x.shape());
  if ((target().partitioned || at.indexed.size() < dims.size()) && most < std::numeric_limits<int32_t>::max()) {
    at.vectors = convert(min(max(at.vectors, -1), most), DType::I32);
  }
  Type element{x.dtype(), {}};
  Region body{{element, element}, [&](const Values& v) { return Values{combine ? combine(v[0], v[1]) : v[1]}; }};
  return emit("stablehlo.scatter", {x, at.vectors, updates}, x.type(),
              str("scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = ",
                  list(range(at.rank, updates.rank())), ", inserted_window_dims = ", list(sorted(at.indexed)),
                  at.batching_attributes("input_batching_dims", "scatter_indices_batching_dims"),
                  ", scatter_dims_to_operand_dims = ", list(at.indexed), ", index_vector_dim = ", at.rank, '>'),
              {body});
}

Value gather_runs(const Value& x, const Value& starts, int64_t length) {
  return emit(
      "stablehlo.gather", {x, starts}, {x.dtype(), concat(starts.shape(), {length})},
      str("dimension_numbers = #stablehlo.gather<offset_dims = [", starts.rank(),
          "], start_index_map = [0], index_vector_dim = ", starts.rank(), ">, slice_sizes = ", array({length})));
}

Value scatter_runs(const Value& x, const Value& starts, const Value& runs) {
  Type element{x.dtype(), {}};
  return emit("stablehlo.scatter", {x, starts, runs}, x.type(),
              str("scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [", starts.rank(),
                  "], scatter_dims_to_operand_dims = [0], index_vector_dim = ", starts.rank(), '>'),
              {{{element, element}, [](const Values& v) { return Values{v[1]}; }}});
}

}  // namespace lazuli::hlo
