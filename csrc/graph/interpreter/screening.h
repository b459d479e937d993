// The lowerings' checks, in ATen's ops. They read no value, so on an accelerator they stay in its queue, and bad data
// is replaced before it reaches a kernel: on CUDA a bad index is an assertion that ruins the context, which XLA shares.
#pragma once

#include "graph/aten/aten_call.h"

namespace lazuli::graph {

/// What must hold of one call's operands.
struct Screening {
  /// Reads the conditions on the host.
  bool holds() const;
  /// Whether they all hold, as a bool scalar; undefined if there are none.
  at::Tensor passed() const;
  /// Replaces the operands that could do harm. Unless `valid` is true, each index becomes 0.
  void disarm(Tensors& operands, const at::Tensor& valid) const;

  /// Bool scalars.
  Tensors conditions;
  /// The positions of the operands for which zeros are valid, and the dimensions of the first one that they index.
  hlo::Ints indices, dims;
  /// The position of a divisor, and where dividing by it would trap.
  size_t divisor = 0;
  at::Tensor traps;
  at::ScalarType divisor_type{};
  /// Only the lowering can run the call.
  bool is_declined = false;
};

struct ScreeningRule {
  /// Null if the op has none.
  static const ScreeningRule* of(const std::string& op);

  Screening operator()(const Signature& signature, const Tensors& operands) const;

  class Call;
  void (*screen)(Call& call);
  /// ATen's CPU kernel makes the same checks, and writes to no operand.
  bool is_redundant_on_the_host = false;
};

/// Whether ATen might take one of the operands for positions in memory.
bool takes_indices(const Signature& signature);

}  // namespace lazuli::graph
