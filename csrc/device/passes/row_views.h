// What lies between a Linear and its cross entropy in a real model: casts, reshapes and slices, which move whole rows
// of logits. They commute with the product, so they can be applied to its input instead, whose rows are narrower.
#pragma once

#include "graph/aten/memo.h"
#include "graph/exec/rewrite.h"

namespace lazuli {

/// A tensor, and the dimension along which each of its rows lies.
struct Rows {
  at::Tensor tensor;
  int64_t dim;

  /// Contiguous, with that dimension last.
  at::Tensor last() const { return tensor.movedim(dim, -1).contiguous(); }
};

/// A chain of such instructions.
class RowViews {
 public:
  /// The longest chain that ends in this value.
  RowViews(const graph::Rewrite& rewrite, int end);

  /// The value that it starts from, then the result of each instruction.
  const std::vector<int>& values() const { return values_; }
  const std::vector<size_t>& instructions() const { return instructions_; }
  /// Whether no value is of lower precision than this dtype, or wider than its arithmetic.
  bool keeps_precision_of(hlo::DType dtype) const;
  void add_to(Key& key) const;

  /// Moves rows of any width as the chain does those of this width. Nothing if it would not keep them whole.
  std::optional<Rows> operator()(Rows rows, int64_t width) const;

 private:
  const graph::Rewrite& rewrite_;
  std::vector<int> values_;
  std::vector<size_t> instructions_;
};

}  // namespace lazuli
