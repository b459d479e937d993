// Runs an op that has a lowering with ATen's kernel, in place where an operand's memory is free.
#pragma once

#include "graph/interpreter/screening.h"

namespace lazuli::graph {

/// What the interpreter must know of an op for which a plain call of ATen would not match the lowering.
struct AtenOverride {
  /// Replaces the call. It gets the operands too, which end with the random keys. No results mean that it declines.
  Tensors (*run)(const Signature& signature, Stack& arguments, const Tensors& operands) = nullptr;
  /// Whether the call sums many updates into one element. The lowering does that in float32 at least.
  bool (*accumulates)(const Signature& signature) = nullptr;
};

/// `ops` are separated by spaces, as in "aten::div aten::fmod". Call it only while the library loads. Returns true.
bool register_override(std::string_view ops, AtenOverride op);

/// Where the interpreter runs an op, and what it knows of the operands.
struct Circumstances {
  c10::Device device = at::kCPU;
  /// The caller has screened them.
  bool is_screened = false;
  /// The first may be overwritten, although it is a view.
  bool first_is_free = false;
};

class AtenOp {
 public:
  /// For a signature that has an op of the dispatcher's.
  static const AtenOp& of(const Signature& signature);
  explicit AtenOp(const c10::OperatorHandle& op);

  bool is_elementwise() const { return elementwise_; }
  /// Null if it has none.
  const ScreeningRule* rule() const { return rule_; }
  /// These two are for the host, and read the data.
  bool can_validate() const { return rule_ != nullptr && !rule_->is_redundant_on_the_host; }
  bool is_valid(const Signature& signature, const Tensors& operands) const;
  /// Where ATen cannot give the result, or finds an error, the op is compiled by itself. If it throws, each
  /// operand still has its value, or is undefined. One that is exclusive may be overwritten.
  Tensors run(const SignaturePtr& signature, Tensors& operands, const Circumstances& where) const;

 private:
  std::optional<size_t> operand_to_overwrite(const Signature& signature, const Tensors& operands,
                                             bool first_is_free) const;
  Tensors call(const Signature& signature, const Tensors& operands, std::optional<size_t> overwritten,
               c10::Device device) const;

  c10::OperatorHandle op_;
  std::optional<c10::OperatorHandle> in_place_, with_out_;
  AtenOverride override_;
  const ScreeningRule* rule_;
  bool elementwise_, takes_any_strides_;
};

/// Gives the visible operands the memory order that they have in eager, on which PyTorch's inner ops may rely.
void order_as_in_eager(const Signature& signature, Tensors& operands);

}  // namespace lazuli::graph
