#include "graph/interpreter/loop_builder.h"

#include <algorithm>

namespace lazuli::graph {
namespace {

using Columns = Loop::Columns;
using Function = Loop::Function;

// More streams defeat the hardware's prefetcher, and a loop frees none of them before its end.
constexpr int64_t kMostArraysRead = 16;
// A step calls its function for each row unless all its operands are dense. ATen is faster on many short rows.
constexpr int64_t kShortRow = 32;
constexpr int64_t kManyRows = 64;
constexpr int64_t kFewElements = 16384;  // On these, a call of ATen is mostly overhead.

void (*loop_kernel)(const Loop&) = nullptr;

Loop::Step unary(Function function, const Columns& result, const Columns& x) { return {function, result, {x, x, x}}; }

}  // namespace

bool register_loop_kernel(void (*kernel)(const Loop& loop)) {
  loop_kernel = kernel;
  return true;
}

LoopBuilder::LoopBuilder(const Type& first, Dims order) : first_(first), order_(std::move(order)) {
  for (int64_t dim : row_dims()) rows_ *= first_.shape[dim];
}

bool LoopBuilder::has_the_rows(const Type& type) const {
  return type.rank() == first_.rank() &&
         std::ranges::all_of(row_dims(), [&](int64_t dim) { return type.shape[dim] == first_.shape[dim]; });
}

bool LoopBuilder::is_dense(const Columns& columns) const {
  const Loop::Value& value = values_[columns.value];
  if (value.data == nullptr) return columns.count == value.width && (!columns.is_repeated || columns.count == 1);
  if (columns.count > 1 && value.column_stride == 0) return value.row_stride == 0;
  return value.row_stride == columns.count || (columns.count == 1 && value.row_stride == 0);
}

Columns LoopBuilder::new_value(const Loop::Value& value) {
  values_.push_back(value);
  return {static_cast<int>(values_.size()) - 1, 0, value.width};
}

Columns LoopBuilder::constant(float number, int64_t width) {
  return new_value({.width = width, .data = &constants_.emplace_front(number), .column_stride = 0});
}

// Broadcast to the loop's rows, and to so many columns.
std::optional<Columns> LoopBuilder::in_memory(const Memory& memory, const Type& type, int64_t width) {
  auto stride = [&](int64_t dim) {
    dim -= first_.rank() - type.rank();
    return dim < 0 || type.shape[dim] == 1 ? 0 : memory.strides[dim];
  };
  Loop::Value value{width, memory.data, byte_size(memory.dtype), 0, order_.empty() ? 0 : stride(order_.back())};
  bool has_one_stride = true;
  Dims strides;
  for (int64_t outer_rows = 1; int64_t dim : row_dims()) {
    strides.push_back(stride(dim));
    if (first_.shape[dim] == 1) continue;
    has_one_stride = has_one_stride && (outer_rows == 1 || value.row_stride == first_.shape[dim] * stride(dim));
    value.row_stride = stride(dim);
    outer_rows *= first_.shape[dim];
  }
  if (value.column_stride > 1 || (!has_one_stride && width < kShortRow && rows_ > kManyRows)) return std::nullopt;
  if (!has_one_stride) {
    value.row_stride = 1;
    scattered_.emplace_back(values_.size(), std::move(strides));
  }
  arrays_read_ += value.row_stride != 0 && value.column_stride != 0 ? 1 : 0;
  return new_value(value);
}

std::optional<Columns> LoopBuilder::as_floats(const Operand& operand, const Type& type, int64_t width) {
  if (const auto* own = std::get_if<Columns>(&operand))
    return Columns{own->value, own->first, width, own->is_repeated || own->count < width};
  const auto* memory = std::get_if<Memory>(&operand);
  if (memory == nullptr) return std::nullopt;
  if (memory->dtype == DType::F64) return constant(static_cast<float>(*static_cast<double*>(memory->data)), width);
  if (memory->dtype == DType::I64) return constant(static_cast<float>(*static_cast<int64_t*>(memory->data)), width);
  std::optional<Columns> stored = in_memory(*memory, type, width);
  if (!stored || memory->dtype == DType::F32) return stored;
  bool repeats = values_[stored->value].column_stride == 0;
  if (repeats && is_wide()) return std::nullopt;
  if (repeats) stored->count = 1;
  Columns floats = new_value({.width = stored->count});
  if (!add_step(unary(Function::Convert, floats, *stored)) && !repeats) return std::nullopt;
  return Columns{floats.value, 0, width, repeats};
}

// Returns whether the step is fast.
bool LoopBuilder::add_step(const Loop::Step& step) {
  steps_.push_back(step);
  auto is_dense = [&](const Columns& columns) { return this->is_dense(columns); };
  return step.operands[0].count >= kShortRow || rows_ <= kManyRows ||
         (step.function < Function::RowSum && is_dense(step.result) && std::ranges::all_of(step.operands, is_dense));
}

bool LoopBuilder::add_steps(const LoopOp& op, const Signature& signature, c10::function_ref<Operand(int)> operand,
                            const Columns& result) {
  using enum LoopOp::Kind;
  const int64_t width = op.kind == Elementwise ? result.count : width_of(signature.operands[0].type);
  auto read = [&](int position) { return as_floats(operand(position), signature.operands[position].type, width); };
  auto copy = [&](int64_t first, const std::optional<Columns>& from) {
    return from && (from->count == 0 || add_step(unary(Function::Identity, {result.value, first, from->count}, *from)));
  };
  if (op.kind == Elementwise) {
    Loop::Step step{op.function, result, {}};
    for (auto* next = step.operands.begin(); const auto& [position, number] : op.arguments) {
      std::optional<Columns> columns = position >= 0 ? read(position) : constant(number, width);
      if (!columns) return false;
      std::fill(next++, step.operands.end(), *columns);
    }
    return add_step(step);
  }
  if (is_wide() || op.dim != order_.back() || width > Loop::kMostColumns) return false;
  if (op.kind == Padding) {
    int64_t end = op.start + width;
    return copy(op.start, read(0)) && copy(0, constant(0, op.start)) && copy(end, constant(0, result.count - end));
  }
  if (op.kind == Concatenation) {
    for (int i = 0; i < std::ssize(signature.operands); ++i) {
      if (ops_ == 0 || !copy(i * width, read(i))) return false;  // By itself, it may append in place.
    }
    return true;
  }
  std::optional<Columns> row = read(0);
  return row && (width == 1 || (!row->is_repeated && values_[row->value].column_stride == 1)) &&
         add_step(unary(op.function, result, *row));
}

std::optional<Columns> LoopBuilder::add(const LoopOp& op, const Signature& signature,
                                        c10::function_ref<Operand(int)> operand) {
  const Type& type = signature.results[0]->type;
  if (!has_the_rows(type) || (is_wide() ? width_of(type) != width_of(first_) : width_of(type) > Loop::kMostColumns))
    return std::nullopt;
  size_t steps = steps_.size();
  Columns result = new_value({.width = width_of(type)});
  if (!add_steps(op, signature, operand, result) || arrays_read_ > kMostArraysRead) {
    steps_.resize(steps);
    return std::nullopt;
  }
  if (type.dtype == DType::BF16) steps_.push_back(unary(Function::RoundToBFloat16, result, result));
  ++ops_;
  return result;
}

std::optional<Columns> LoopBuilder::view_of(const Columns& result, const Geometry& layout, const View& view,
                                            int64_t offset) const {
  auto keeps_row = [&](int64_t dim) { return view.type.shape[dim] == 1 || view.strides[dim] == layout.strides[dim]; };
  if (is_wide() || order_.empty() || !has_the_rows(view.type) || !has_the_rows(layout.type) ||
      !std::ranges::all_of(row_dims(), keeps_row))
    return std::nullopt;
  int64_t width = width_of(view.type);
  int64_t step = width == 1 ? 0 : view.strides[order_.back()];
  bool has_dense_rows = result.count == 1 || layout.strides[order_.back()] == 1;
  if (!has_dense_rows || step > 1 || width == 0 || offset + (width - 1) * step >= result.count) return std::nullopt;
  return Columns{result.value, offset, width, step == 0};
}

// On large arrays, one pass of ATen's through memory takes as long as two steps in the cache.
bool LoopBuilder::is_faster_than_aten() const {
  using enum Function;
  constexpr std::array kSlowInAten{Exp, Tanh, Sigmoid, Silu, Where};
  auto is_small = [&](const Loop::Step& step) { return rows_ * step.operands[0].count <= kFewElements; };
  return std::ranges::all_of(steps_, is_small) || std::ssize(steps_) <= 2 * (ops_ - 1) ||
         std::ranges::find_first_of(steps_, kSlowInAten, {}, &Loop::Step::function) != steps_.end();
}

std::optional<Geometry> LoopBuilder::other_geometry(const Geometry& eager) const {
  if (std::ranges::is_sorted(order_) && eager.is_row_major()) return std::nullopt;
  Geometry ordered = Geometry::ordered(eager.type, {order_.begin(), order_.end()});
  return ordered == eager ? std::nullopt : std::optional(std::move(ordered));
}

void LoopBuilder::store(const Columns& result, DType dtype, void* data) {
  Loop::Value stored{result.count, data, byte_size(dtype), result.count};
  if (dtype == DType::F32) {
    values_[result.value] = stored;
    return;
  }
  if (steps_.back().function == Function::RoundToBFloat16) steps_.pop_back();  // No step reads the last result.
  steps_.push_back(unary(Function::Convert, new_value(stored), result));
}

void LoopBuilder::run() {
  std::forward_list<hlo::Ints> tables;
  for (const auto& [value, strides] : scattered_) {
    int64_t* offsets = tables.emplace_front(rows_).data();
    for (int64_t i = std::ssize(strides) - 1, inner = 1; i >= 0; inner *= first_.shape[order_[i--]]) {
      for (int64_t row = inner; row < inner * first_.shape[order_[i]]; ++row)
        offsets[row] = offsets[row - inner] + strides[i];
    }
    values_[value].row_offsets = offsets;
  }
  loop_kernel({rows_, values_, steps_});
}

}  // namespace lazuli::graph
