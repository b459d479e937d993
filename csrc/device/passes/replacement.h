// A pass writes its replacement in PyTorch's ops, which are recorded as the body of one instruction.
#pragma once

#include "graph/aten/memo.h"
#include "graph/exec/rewrite.h"

namespace lazuli {

/// Values of a graph, with nothing for None.
using ValueIds = std::vector<std::optional<int>>;
/// It gets undefined tensors for None, and may use no Python number as an operand. No results mean that it declines.
using Formula = std::function<Tensors(const Tensors& operands)>;

/// A formula, recorded for operands of certain types.
class Replacement {
 public:
  /// `key` stands for all else that the formula depends on.
  Replacement(const std::string& name, Key key, const ValueIds& operands, const graph::Rewrite& rewrite,
              const Formula& formula);

  explicit operator bool() const { return signature_ != nullptr; }
  /// `results` has an id for each of the formula's that is defined.
  void put(graph::Rewrite& rewrite, size_t instruction, std::vector<int> results) const {
    rewrite.replace(instruction, signature_, operands_, std::move(results));
  }

 private:
  graph::SignaturePtr signature_;
  std::vector<int> operands_;
};

/// Whether a user has a kernel for the op, which a pass must then leave as it is.
bool is_replaced(const Settings& settings, const graph::Signature& signature);
/// Has the instruction pass on these values, as those of its results that are not None.
void forward_values(graph::Rewrite& rewrite, size_t instruction, std::vector<int> values);
/// The ids of the instruction's results that are not None.
std::vector<int> defined_results(const graph::Rewrite& rewrite, size_t instruction);

}  // namespace lazuli
