// A body is a function that was recorded on placeholders: a decomposition, a custom op's kernel, a user's composite, a
// function under `torch.compile`, or an export. All of them treat what the function used from outside in the same way:
// it becomes an input, and nothing is frozen into the graph.
#pragma once

#include "graph/ir/graph.h"

namespace lazuli::graph {

struct Body {
  struct Input {
    /// A capture is an array from outside the function, such as a weight that a closure refers to.
    enum class Kind : uint8_t { Argument, RandomKey, Number, Capture };
    Kind kind;
    /// As it was when the function was recorded; null for an argument.
    ArrayPtr array;
  };

  /// The part of a scope between `arguments` and `outputs`. The arguments are the first inputs. It also runs the
  /// `checks`, whether or not an output needs them.
  Body(const Scope& scope, std::span<const ArrayPtr> arguments, std::span<const ArrayPtr> outputs,
       std::span<const NodePtr> checks = {});

  /// The operands of one call. `rekey` gives the random key to use for each recorded one; by default it is the same.
  Arrays bind(Arrays arguments, const std::function<int64_t(int64_t recorded)>& rekey = {}) const;
  /// Makes this the signature's definition, and adds a trailing operand for each input beyond its operands.
  void define(Signature& signature) const;
  /// Makes one input of the random keys that are equal, as those of an op and of its recomputation or gradient are.
  void merge_equal_keys();

  GraphPtr graph;
  std::vector<Input> inputs;
};

}  // namespace lazuli::graph
