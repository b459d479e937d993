// Runs an op that has a lowering with PyTorch's CPU kernel, in place where an operand's memory is free.
#pragma once

#include "graph/aten/aten_call.h"

namespace lazuli::graph {

/// What the interpreter must know of an op for which a plain call of ATen would not match the lowering.
struct HostOp {
  /// Whether the data passes the lowering's checks, for an op whose CPU kernels don't make them all.
  bool (*is_valid)(const Signature& signature, const Stack& arguments) = nullptr;
  /// Replaces the call. It gets the operands too, which end with the random keys. No results mean that it declines.
  Tensors (*run)(const Signature& signature, Stack& arguments, const Tensors& operands) = nullptr;
  /// Whether the call sums many updates into one element. The lowering does that in float32 at least.
  bool (*accumulates)(const Signature& signature) = nullptr;
};

/// `ops` are separated by spaces, as in "aten::div aten::fmod". Call it only while the library loads. Returns true.
bool register_host_op(std::string_view ops, HostOp op);

class AtenOp {
 public:
  /// For a signature that has an op of the dispatcher's.
  static const AtenOp& of(const Signature& signature);
  explicit AtenOp(const c10::OperatorHandle& op);

  bool is_elementwise() const { return elementwise_; }
  bool can_validate() const { return host_op_.is_valid != nullptr; }
  bool is_valid(const Signature& signature, const Tensors& operands) const;
  /// Where ATen cannot give the result, or finds an error, the op is compiled by itself. If it throws, each
  /// operand still has its value, or is undefined. The first may be overwritten if it is exclusive, or `first_is_free`.
  Tensors run(const SignaturePtr& signature, Tensors& operands, bool first_is_free = false) const;

 private:
  std::optional<size_t> operand_to_overwrite(const Signature& signature, const Tensors& operands,
                                             bool first_is_free) const;
  Tensors call(const Signature& signature, const Tensors& operands, std::optional<size_t> overwritten) const;

  c10::OperatorHandle op_;
  std::optional<c10::OperatorHandle> in_place_, with_out_;
  HostOp host_op_;
  bool elementwise_, takes_any_strides_;
};

/// Gives the visible operands the memory order that they have in eager, on which PyTorch's inner ops may rely.
void order_as_in_eager(const Signature& signature, Tensors& operands);

}  // namespace lazuli::graph
