// A method is how the interpreter runs one signature under one generation of the settings: the kernels to try, and
// their answers so far. Methods are memoized, and belong to the holder of the launch lock.
#pragma once

#include <list>

#include "graph/aten/aten_array.h"
#include "graph/interpreter/aten_op.h"
#include "graph/interpreter/loop_ops.h"
#include "graph/ir/kernel.h"

namespace lazuli::graph {

/// A kernel's answer to operands that have certain strides.
class Offer {
 public:
  Offer(const Kernel& kernel, const Signature& signature, const AtenArrays& operands);

  bool is_for(const Kernel& kernel, const AtenArrays& operands) const;
  bool accepted() const { return replacement_.has_value(); }
  /// Overwrites an operand only if that is exclusive, and releases none.
  AtenArrays run(const Signature& signature, const AtenArrays& operands) const;

 private:
  /// What each call would otherwise have to read an operand's geometries for.
  struct Summary {
    bool row_major, keeps_strides;
    DType wanted;
  };

  const Kernel* kernel_;
  std::vector<Geometry> offered_;
  std::vector<Summary> summaries_;
  std::optional<Replacement> replacement_;
};

class Method {
 public:
  static std::shared_ptr<const Method> of(const SignaturePtr& signature,
                                          const std::shared_ptr<const Settings>& settings);
  Method(SignaturePtr signature, std::shared_ptr<const Settings> settings);

  /// The first kernel that accepts these operands, or null. It may reorder them.
  const Offer* find_kernel(AtenArrays& operands) const;
  /// The same for a kernel that stands for the definition: a fallback to the CPU, or the interpreter's own.
  const Offer* find_definition(AtenArrays& operands) const;

  /// For each operand, whether the lowering's checks depend on it.
  const std::vector<bool>& checked_operands() const;

  SignaturePtr signature;  // Replacements refer to it.
  std::vector<const Kernel*> kernels;
  /// Null unless one accepts operands that have eager's strides.
  const Kernel* interpreter_kernel = nullptr;
  bool composite;
  /// Nothing unless it may be part of a fused loop.
  std::optional<LoopOp> loop_op;
  /// As `describe_types` gives them, if calls are counted.
  std::string types;
  /// Null unless the definition is the lowering of an op that the dispatcher knows.
  const AtenOp* aten = nullptr;
  /// Why a graph that has this signature must be compiled; empty if it need not be.
  std::string_view needs_xla;
  bool takes_indices = false;

 private:
  const Offer* ask(const Kernel& kernel, const AtenArrays& operands) const;
  void reorder_as_in_eager(AtenArrays& operands) const;

  std::shared_ptr<const Settings> settings_;  // Owns the users' kernels.
  bool has_user_kernel_;
  mutable std::list<Offer> offers_;
  mutable std::vector<bool> checked_operands_;
};

}  // namespace lazuli::graph
