// A region is where the body of a user's composite, or of an export, is recorded. Its tensors stand for values and
// have none. What it uses from outside (numbers, random keys, other tensors) become trailing operands.
#pragma once

#include <ATen/core/Tensor.h>

#include "graph/graph.h"

namespace lazuli {

class Region {
 public:
  using Tensors = std::vector<at::Tensor>;
  using Attributes = std::vector<std::pair<std::string, graph::Attribute>>;

  explicit Region(std::string name);

  const std::string& name() const { return scope_->name; }
  /// A new argument, which stands for a tensor like this one.
  at::Tensor argument(const at::Tensor& like);
  /// Between these, all that this thread records is inside the region. Without them, only what uses its arguments is.
  void enter();
  void leave();
  /// The tensors of a closed region have leaked if they are used.
  void set_open(bool open) { scope_->open = open; }

  /// The graph from `arguments` to `outputs`.
  graph::Trace trace(const Tensors& arguments, const Tensors& outputs) const;
  /// Records one composite, with that graph as its decomposition, on `operands`.
  Tensors call(const std::string& name, int64_t version, const Attributes& attributes, const Tensors& arguments,
               const Tensors& outputs, const Tensors& operands) const;

  /// Cuts the outputs' autograd graph where it leads to tensors from outside that are no `arguments`. For each, it
  /// returns a leaf that receives the gradient inside, and a tensor that passes a gradient on outside.
  std::vector<std::pair<at::Tensor, at::Tensor>> cut_gradients(const Tensors& arguments, const Tensors& outputs) const;

 private:
  graph::ScopePtr scope_;
  uint64_t first_autograd_node_;
  std::vector<std::unique_ptr<graph::ActiveScope>> entered_;
};

}  // namespace lazuli
