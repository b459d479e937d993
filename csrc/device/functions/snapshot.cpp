#include "device/functions/snapshot.h"

#include <torch/csrc/autograd/variable.h>

namespace lazuli {

Snapshot::Snapshot(const Tensors& operands, const Tensors& results) {
  operands_.reserve(operands.size());
  versions_.reserve(operands.size() + results.size());
  for (const at::Tensor& each : operands) {
    operands_.push_back({each, stored_content(each.storage()), c10::DimVector(each.sizes()),
                         c10::DimVector(each.strides()), each.storage_offset(),
                         each.grad_fn() ? torch::autograd::impl::gradient_edge(each) : torch::autograd::Edge()});
  }
  for (const Tensors* tensors : {&operands, &results}) {
    for (const at::Tensor& each : *tensors) {
      const c10::VariableVersion& counter = each.unsafeGetTensorImpl()->version_counter();
      versions_.emplace_back(counter, each.is_inference() ? 0 : counter.current_version());
    }
  }
}

bool Snapshot::is_written(size_t position) const {
  auto [counter, version] = versions_[position];
  return counter.enabled() && counter.current_version() != version;
}

std::vector<size_t> Snapshot::written() const {
  std::vector<size_t> positions;
  for (size_t i = 0; i < versions_.size(); ++i) {
    if (is_written(i)) positions.push_back(i);
  }
  return positions;
}

Tensors Snapshot::operands() const {
  Tensors tensors;
  for (const Operand& each : operands_) {
    if (!is_written(tensors.size()) || !each.content.array) {
      tensors.push_back(each.tensor);
      continue;
    }
    Geometry view{{dtype_of(each.tensor.scalar_type()), {each.sizes.begin(), each.sizes.end()}},
                  {each.strides.begin(), each.strides.end()}};
    view.conjugated = each.tensor.is_conj();
    view.negated = each.tensor.is_neg();
    at::Tensor old = view_storage(make_tensor(each.content.array, each.content.layout).storage(), view, each.offset);
    bool is_leaf = each.tensor.requires_grad() && each.tensor.is_leaf();
    torch::autograd::Edge edge = is_leaf ? torch::autograd::impl::gradient_edge(each.tensor) : each.edge;
    if (edge.is_valid()) torch::autograd::impl::set_gradient_edge(old, edge);
    tensors.push_back(std::move(old));
  }
  return tensors;
}

}  // namespace lazuli
