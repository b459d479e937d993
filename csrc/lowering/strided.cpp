#include "lowering/strided.h"

#include <algorithm>

#include "lowering/lowering.h"

namespace lazuli::lowering {
namespace {

// The dimensions of size above 1 that are not broadcast, by decreasing stride.
Ints strided_dims(const Geometry& view) {
  Ints dims = range(0, view.type.rank());
  std::erase_if(dims, [&](int64_t d) { return view.type.shape[d] <= 1 || view.strides[d] == 0; });
  std::ranges::stable_sort(dims, std::greater(), [&](int64_t d) { return view.strides[d]; });
  return dims;
}

// A view as a strided slice of memory that is reshaped to `shape`.
struct Box {
  Ints shape, starts, sizes, steps;

  Ints limits() const {
    return map_vector(range(0, std::ssize(shape)),
                      [&](int64_t i) { return starts[i] + (sizes[i] - 1) * steps[i] + 1; });
  }
};

// Fits each dimension of the view onto its own dimension of `shape`.
std::optional<Box> fit(const Ints& shape, const Ints& sizes, const Ints& strides, int64_t offset) {
  Ints units = Geometry::contiguous({DType::F32, shape}).strides;
  Box box{shape, {}, Ints(shape.size(), 1), Ints(shape.size(), 1)};
  size_t next = 0;
  for (size_t i = 0; i < shape.size(); ++i) {
    box.starts.push_back(offset / units[i] % shape[i]);
    if (next == sizes.size() || shape[i] == 1 || strides[next] < units[i]) continue;
    if (strides[next] % units[i] != 0) return std::nullopt;
    box.sizes[i] = sizes[next];
    box.steps[i] = strides[next++] / units[i];
    if (box.starts[i] + (box.sizes[i] - 1) * box.steps[i] >= shape[i]) return std::nullopt;
  }
  return next == sizes.size() ? std::optional(box) : std::nullopt;
}

// Tries the memory's own shape, which preserves shardings, then the shape that the view's strides imply.
std::optional<Box> find_box(const Ints& memory, const Ints& sizes, const Ints& strides, int64_t offset) {
  if (auto box = fit(memory, sizes, strides, offset)) return box;
  Ints shape;
  int64_t outer = product(memory);
  // A contiguous view is one slice of flat memory. XLA updates that in place, but would copy it after each reshape.
  if (strides == Geometry::contiguous({DType::F32, sizes}).strides) return fit({outer}, {product(sizes)}, {1}, offset);
  for (int64_t stride : strides) {
    if (outer % stride != 0) return std::nullopt;
    shape.push_back(outer / stride);
    outer = stride;
  }
  if (outer != 1) shape.push_back(outer);
  return fit(shape, sizes, strides, offset);
}

Value element_indices(const Ints& sizes, const Ints& strides, int64_t offset) {
  Value indices = full({DType::I64, sizes}, offset);
  for (int64_t i = 0; i < std::ssize(sizes); ++i) indices = indices + iota(indices.type(), i) * strides[i];
  return indices;
}

// The same bytes as `count` elements of another dtype, cropped or padded with zeros.
Value reinterpret(V memory, DType dtype, int64_t count) {
  int64_t from = byte_size(memory.dtype());
  int64_t to = byte_size(dtype);
  if (from == to) return bitcast(memory, dtype);
  int64_t needed = (count * to + from - 1) / from;
  Value flat = pad(flatten(memory), constant(memory.dtype(), 0), {0}, {needed - memory.numel()});
  return slice(flatten(bitcast(to > from ? reshape(flat, {count, to / from}) : flat, dtype)), 0, 0, count);
}

// The storage in memory order, as elements of `dtype`.
Value as_memory(V storage, const Geometry& layout, DType dtype) {
  int64_t count = (layout.type.bytes() + byte_size(dtype) - 1) / byte_size(dtype);
  return reinterpret(transpose(storage, layout.order()), dtype, count);
}

Value apply_conj_and_neg(V x, const Geometry& view) {
  Value conjugated = view.conjugated ? conj(x) : x;
  return view.negated ? -conjugated : conjugated;
}

Value read_memory(V memory, const Ints& sizes, const Ints& strides, int64_t offset) {
  std::optional<Box> box = find_box(memory.shape(), sizes, strides, offset);
  if (!box) return gather(flatten(memory), {0}, {element_indices(sizes, strides, offset)});
  return slice(reshape(memory, box->shape), box->starts, box->limits(), box->steps);
}

// A view that is a small part of its span, as a column is, in runs of consecutive elements.
struct Runs {
  static bool suit(const Geometry& view) {
    return is_small_part(view.type.numel(), view.span()) && !target().partitioned;
  }

  Runs(Ints sizes, Ints strides, V offset) {
    for (; !sizes.empty() && strides.back() == length; sizes.pop_back(), strides.pop_back()) length *= sizes.back();
    starts = element_indices(sizes, strides, 0) + offset;
  }

  Value starts;
  int64_t length = 1;
};

Value as_value(const Offset& offset) {
  const auto* fixed = std::get_if<int64_t>(&offset);
  return fixed != nullptr ? constant(DType::I64, *fixed) : std::get<Value>(offset);
}

Value write_memory(V memory, const Ints& sizes, const Ints& strides, int64_t offset, V update) {
  std::optional<Box> box = find_box(memory.shape(), sizes, strides, offset);
  if (!box) return scatter(flatten(memory), {0}, {element_indices(sizes, strides, offset)}, reshape(update, sizes));
  Value whole = reshape(memory, box->shape);
  Value part = reshape(update, box->sizes);
  Values starts;
  Ints gaps;
  Ints after = box->limits();
  for (size_t i = 0; i < box->shape.size(); ++i) {
    starts.push_back(constant(DType::I64, box->starts[i]));
    gaps.push_back(box->steps[i] - 1);
    after[i] = box->shape[i] - after[i];
  }
  if (product(box->steps) == 1) return dynamic_update_slice(whole, part, starts);
  auto spread = [&](V x) { return pad(x, constant(x.dtype(), 0), box->starts, after, gaps); };
  return where(spread(full({DType::Bool, box->sizes}, true)), spread(part), whole);
}

}  // namespace

Geometry Geometry::contiguous(Type type) {
  Ints order = range(0, type.rank());
  return ordered(std::move(type), order);
}

Geometry Geometry::ordered(Type type, const Ints& order) {
  Ints strides(order.size());
  int64_t stride = 1;
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    strides.at(*dim) = stride;
    stride *= std::max<int64_t>(type.shape.at(*dim), 1);
  }
  return {std::move(type), std::move(strides)};
}

Ints Geometry::order() const {
  Ints strided = strided_dims(*this);
  Ints places = strided;
  std::ranges::sort(places);
  Ints dims = range(0, type.rank());
  for (size_t i = 0; i < strided.size(); ++i) dims[places[i]] = strided[i];
  return dims;
}

int64_t Geometry::span() const {
  if (type.numel() == 0) return 0;
  int64_t last = 0;
  for (int64_t i = 0; i < type.rank(); ++i) last += (type.shape[i] - 1) * strides[i];
  return last + 1;
}

Value read_strided(V storage, const Geometry& layout, const Geometry& view, const Offset& offset) {
  Value memory = as_memory(storage, layout, view.type.dtype);
  const auto* fixed = std::get_if<int64_t>(&offset);
  Ints dims = strided_dims(view);
  Ints sizes = pick(view.type.shape, dims);
  Ints strides = pick(view.strides, dims);
  Value elements;
  if (fixed != nullptr) {
    elements = read_memory(memory, sizes, strides, *fixed);
  } else if (Runs::suit(view)) {
    Runs runs(sizes, strides, as_value(offset));
    elements = gather_runs(flatten(memory), runs.starts, runs.length);
  } else {
    elements = read_memory(dynamic_slice(flatten(memory), {as_value(offset)}, {view.span()}), sizes, strides, 0);
  }
  Ints compact(view.type.rank(), 1);
  for (int64_t dim : dims) compact[dim] = view.type.shape[dim];
  Ints order = view.order();
  elements = transpose(reshape(elements, pick(compact, order)), inverse_permutation(order));
  return broadcast_to(apply_conj_and_neg(elements, view), view.type.shape);
}

Value write_strided(V storage, const Geometry& layout, const Geometry& view, const Offset& offset, V update) {
  Ints dims = strided_dims(view);
  Ints compact(view.type.rank(), 1);
  for (int64_t dim : dims) compact[dim] = view.type.shape[dim];
  Value elements = slice(apply_conj_and_neg(update, view), Ints(compact.size(), 0), compact, Ints(compact.size(), 1));
  elements = transpose(elements, view.order());

  Value memory = as_memory(storage, layout, view.type.dtype);
  Ints sizes = pick(view.type.shape, dims);
  Ints strides = pick(view.strides, dims);
  const auto* fixed = std::get_if<int64_t>(&offset);
  // With gaps between its elements, a box is written by a pass over all of the memory.
  std::optional<Box> box = fixed != nullptr ? find_box(memory.shape(), sizes, strides, *fixed) : std::nullopt;
  bool is_costly = box && product(box->steps) != 1 && is_small_part(view.type.numel(), memory.numel());
  if (fixed != nullptr && !is_costly) {
    memory = write_memory(memory, sizes, strides, *fixed, elements);
  } else if (Runs::suit(view)) {
    Runs runs(sizes, strides, as_value(offset));
    memory = scatter_runs(flatten(memory), runs.starts, reshape(elements, concat(runs.starts.shape(), {runs.length})));
  } else {
    Values start{as_value(offset)};
    Value window = write_memory(dynamic_slice(flatten(memory), start, {view.span()}), sizes, strides, 0, elements);
    memory = dynamic_update_slice(flatten(memory), flatten(window), start);
  }
  Ints order = layout.order();
  memory = reshape(reinterpret(memory, layout.type.dtype, layout.type.numel()), pick(layout.type.shape, order));
  return transpose(memory, inverse_permutation(order));
}

}  // namespace lazuli::lowering
