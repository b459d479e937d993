// Turns ops into the steps of one fused loop. All their results must have the same sizes but in the innermost
// dimension, which is the loop's columns.
#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/FunctionRef.h>

#include <forward_list>

#include "graph/interpreter/loop_ops.h"
#include "runtime/free_list.h"

namespace lazuli::graph {

class LoopBuilder {
 public:
  using Columns = Loop::Columns;
  using Dims = c10::SmallVector<int64_t, 6>;
  /// An array that exists before the loop, or a view of one.
  struct Memory {
    void* data;
    DType dtype;
    Dims strides;
  };
  /// Nothing if the operand cannot be had.
  using Operand = std::variant<std::monostate, Columns, Memory>;

  /// `first` is the type of the first result, and must outlive this. `order` has its dimensions, outermost first.
  LoopBuilder(const Type& first, Dims order);

  /// The op's result. Nothing if it does not fit this loop, after which no other op may be added.
  std::optional<Columns> add(const LoopOp& op, const Signature& signature, c10::function_ref<Operand(int)> operand);
  /// A view of a result that has this layout. Nothing unless it is a slice of each row, or one column repeated.
  std::optional<Columns> view_of(const Columns& result, const Geometry& layout, const View& view, int64_t offset) const;
  bool is_faster_than_aten() const;

  /// The strides in which a result is stored. Nothing if they are eager's.
  std::optional<Geometry> other_geometry(const Geometry& eager) const;
  void store(const Columns& result, DType dtype, void* data);
  void run();

 private:
  int64_t width_of(const Type& type) const { return order_.empty() ? 1 : type.shape[order_.back()]; }
  c10::IntArrayRef row_dims() const { return {order_.data(), order_.empty() ? 0 : order_.size() - 1}; }
  bool is_wide() const { return width_of(first_) > Loop::kMostColumns; }
  bool has_the_rows(const Type& type) const;
  bool is_dense(const Columns& columns) const;

  Columns new_value(const Loop::Value& value);
  Columns constant(float number, int64_t width);
  std::optional<Columns> in_memory(const Memory& memory, const Type& type, int64_t width);
  std::optional<Columns> as_floats(const Operand& operand, const Type& type, int64_t width);
  bool add_step(const Loop::Step& step);
  bool add_steps(const LoopOp& op, const Signature& signature, c10::function_ref<Operand(int)> operand,
                 const Columns& result);

  const Type& first_;
  Dims order_;
  int64_t rows_ = 1;
  int64_t ops_ = 0, arrays_read_ = 0;
  c10::SmallVector<Loop::Value, 24> values_;
  c10::SmallVector<Loop::Step, 12> steps_;
  std::forward_list<float, runtime::FreeListAllocator<float>> constants_;
  /// The values whose rows no one stride leads to, with a stride for each of `row_dims`.
  std::vector<std::pair<int, Dims>> scattered_;
};

}  // namespace lazuli::graph
