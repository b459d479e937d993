// Exports a body as a StableHLO module, and runs a module that was exported.
#pragma once

#include "device/record/capture.h"
#include "runtime/executable.h"

namespace lazuli {

/// The module's text, and for each of its inputs after the arguments: a captured tensor, or None for a random key. Then
/// the text of the module of its checks, if it has any, and for each of those its message and whether it is an
/// IndexError.
using Exported = std::tuple<std::string, std::vector<std::optional<at::Tensor>>, std::string,
                            std::vector<std::pair<std::string, bool>>>;
Exported export_module(const Capture& capture, const Tensors& arguments, const Tensors& outputs,
                       bool inline_composites);

/// A compiled module from outside. The caller checks the operands' types, which XLA does not.
class ForeignProgram {
 public:
  ForeignProgram(const std::string& module, const Tensors& like_results);
  Tensors operator()(const Tensors& operands) const;

 private:
  std::vector<hlo::Type> results_;
  runtime::Executable executable_;
};

}  // namespace lazuli
