// For `mark_composites`: what a layer's own code has just recorded, as a formula of the layer's inputs.
//
// A formula has only arithmetic that is analytic, and that treats all rows alike. So if it equals a definition on a few
// random rows, it does so everywhere: it can hide no clamp and no branch. And if autograd has followed all of it, its
// gradient is the definition's too.
#pragma once

#include "device/tensor/storage.h"
#include "graph/aten/memo.h"

namespace torch::autograd {
struct Node;
}

namespace lazuli {

class Formula {
 public:
  /// Nothing if the result is not a pending formula of just these inputs, or if autograd has seen another one.
  static std::optional<Formula> of(const at::Tensor& result, const Tensors& inputs);

  /// Equal for formulas that compute alike.
  const std::string& key() const { return key_; }
  const std::vector<double>& numbers() const { return numbers_; }
  /// Computes it in the inputs' dtype. They have the real ones' last dimensions, and at most 2 for each other one.
  at::Tensor evaluate(const Tensors& inputs) const;
  /// A tensor like the result, with the value and the gradient of `equal`. A backward pass that asks for the gradient
  /// of a tensor inside the formula, or would call a hook there, still goes through the formula's own ops.
  at::Tensor replaced_by(const at::Tensor& equal) const;

 private:
  struct Term;
  class Reader;

  at::Tensor result_;
  std::shared_ptr<const Term> root_;
  std::vector<torch::autograd::Node*> backward_nodes_;  // The result keeps them alive.
  std::string key_;
  std::vector<double> numbers_;
};

/// The op that made a pending tensor, and its operands with their places in the autograd graph. The name is empty if
/// there is no such op, or if autograd has another one.
std::pair<std::string, Tensors> producer_of(const at::Tensor& tensor);

}  // namespace lazuli
