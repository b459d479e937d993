// Runs the nodes that graph/small_work.h takes out of a graph, with ATen's CPU kernels.
#include "graph/small_work.h"

#include <ATen/ops/empty_strided.h>
#include <ATen/ops/lt.h>

#include "device/clean_state.h"
#include "device/kernel_adapter.h"

namespace lazuli {
namespace {

using Tensors = std::vector<at::Tensor>;

at::Tensor evaluate_strided(const graph::Signature& signature, int64_t offset, const Tensors& operands) {
  const Geometry& layout = signature.operands[0];
  const Geometry& view = *signature.view;
  TORCH_CHECK(view.type.dtype == layout.type.dtype && !view.negated, "the view reinterprets its storage");
  at::Tensor storage = at::empty_strided(layout.type.shape, layout.strides, operands[0].dtype()).copy_(operands[0]);
  at::Tensor part = storage.as_strided(view.type.shape, view.strides, offset);
  if (operands.size() == 1) return part;
  part.copy_(operands[1]);
  return storage;
}

// Dividing the lowest integer by -1 would trap, and end the process.
void refuse_overflow(const Recipe& recipe, const Tensors& operands) {
  static const std::set<std::string, std::less<>> kDivisions{"aten::div", "aten::floor_divide", "aten::fmod",
                                                             "aten::remainder"};
  if (!kDivisions.contains(recipe.op)) return;
  TORCH_CHECK(operands.size() == 2 && !at::lt(operands[1], 0).any().item<bool>(), "the divisor is negative");
}

Tensors evaluate_op(const Recipe& recipe, const Tensors& operands) {
  refuse_overflow(recipe, operands);
  Stack stack = arguments_around(recipe, operands);
  if (recipe.origin->device_argument) stack[*recipe.origin->device_argument] = c10::Device(at::kCPU);
  recipe.origin->handle.callBoxed(stack);
  return flatten_returns(stack);
}

void evaluate(const graph::Signature& signature, int64_t offset, std::span<void* const> operand_data,
              std::span<void* const> result_data) {
  CleanState clean;
  Tensors operands;
  Tensors results;
  for (size_t i = 0; i < operand_data.size(); ++i) {
    operands.push_back(tensor_over(operand_data[i], Geometry::contiguous(signature.operands[i].type)));
  }
  for (size_t i = 0; i < result_data.size(); ++i) {
    const std::optional<Geometry>& result = signature.results[i];
    results.push_back(result ? tensor_over(result_data[i], Geometry::contiguous(result->type)) : at::Tensor());
  }
  if (const auto* recipe = dynamic_cast<const Recipe*>(&signature)) {
    deliver(signature.op, evaluate_op(*recipe, operands), results);
  } else if (signature.view) {
    results[0].copy_(evaluate_strided(signature, offset, operands));
  } else if (operands.empty()) {  // The content of a storage that was never written.
    results[0].zero_();
  } else {  // A conversion.
    results[0].copy_(operands[0]);
  }
}

[[maybe_unused]] const bool kConnected = (graph::evaluate_on_host = evaluate, true);

}  // namespace
}  // namespace lazuli
