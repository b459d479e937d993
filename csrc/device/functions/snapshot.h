// What a call of a recorded function keeps for its backward pass.
#pragma once

#include <torch/csrc/autograd/edge.h>

#include "device/tensor/storage.h"

namespace lazuli {

/// The operands as they were at the call, and the versions of those and of the results.
class Snapshot {
 public:
  Snapshot(const Tensors& operands, const Tensors& results);

  /// The positions, among the operands and then the results, of those that have been written since.
  std::vector<size_t> written() const;
  /// One that has been written has its old value and its old place in the autograd graph.
  Tensors operands() const;

 private:
  struct Operand {
    at::Tensor tensor;
    Content content;
    c10::DimVector sizes, strides;
    int64_t offset;
    torch::autograd::Edge edge;
  };

  bool is_written(size_t position) const;

  std::vector<Operand> operands_;
  std::vector<std::pair<c10::VariableVersion, uint32_t>> versions_;
};

}  // namespace lazuli
