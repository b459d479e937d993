// The ops that can be part of a fused loop: those that compute each row of their result from the same row of their
// operands, in float32 or bfloat16.
#pragma once

#include <c10/util/SmallVector.h>

#include "graph/interpreter/loop.h"
#include "graph/ir/signature.h"

namespace lazuli::graph {

struct LoopOp {
  enum class Kind : uint8_t {
    Elementwise,
    Reduction,
    Concatenation,  // Of equal parts, as in a rotary embedding.
    Padding         // With zeros, as in the gradient of a slice.
  };
  struct Argument {
    int operand = -1;  // None for a constant.
    float constant = 0;
  };

  static std::optional<LoopOp> of(const Signature& signature);

  Kind kind = Kind::Elementwise;
  Loop::Function function = Loop::Function::Identity;
  c10::SmallVector<Argument, 3> arguments{};
  /// For the other kinds: the dimension that must be the loop's columns, and where the padded operand starts in it.
  int64_t dim = 0, start = 0;
};

}  // namespace lazuli::graph
