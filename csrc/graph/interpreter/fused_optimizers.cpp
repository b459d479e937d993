#include "graph/interpreter/fused_optimizers.h"

#include <ATen/ops/empty_like.h>

#include "graph/aten/aten_array.h"

namespace lazuli::graph {

bool is_fused_optimizer(const Signature& signature) {
  return signature.get<const lowering::Lowering*>() != nullptr &&
         (signature.op.starts_with("aten::_fused_adam") || signature.op == "aten::_fused_sgd");
}

Tensors step_in_place(const Signature& signature, Tensors& operands, const at::Tensor& passed) {
  constexpr size_t kGrads = 1;
  const c10::FunctionSchema& schema = *signature.aten->schema;
  auto lists = std::span(signature.arguments).first(schema.returns().size());
  const std::vector<int>& weights = lists[0].operands;
  c10::Device device = operands[0].device();
  auto is_like_first = [&](int position) {
    return operands[position].dtype() == operands[0].dtype() && operands[position].device() == device;
  };
  auto is_plain = [&](const Argument& list) { return std::ranges::all_of(list.operands, is_like_first); };
  auto op =
      c10::Dispatcher::singleton().findSchemaOrThrow((signature.op + '_').c_str(), schema.overload_name().c_str());
  if (!operands[0].is_floating_point() || operands[0].itemsize() == 1 || !std::ranges::all_of(lists, is_plain) ||
      !op.hasComputedKernelForDispatchKey(dispatch_key_of(device)))
    return {};

  size_t found_inf = schema.argumentIndexWithName("found_inf").value();
  bool unscales = std::ranges::any_of(signature.arguments[found_inf - 1].operands, [](int each) { return each >= 0; });
  for (size_t list = 0; list < lists.size(); ++list) {
    for (size_t i = 0; i < lists[list].operands.size(); ++i) {
      at::Tensor& entry = operands[lists[list].operands[i]];
      const at::Tensor& weight = operands[weights[i]];
      bool is_only_read = list == kGrads && !unscales;
      if (!has_strides(entry, weight.strides()) || !(is_only_read || is_exclusive(entry)))
        entry = at::empty_like(weight).copy_(entry);
    }
  }
  Stack arguments = arguments_around(signature, operands);
  // A device's kernels read the step counts and the other scalars as float32.
  for (c10::IValue& argument : std::span(arguments).subspan(lists.size())) {
    if (!device.is_cpu())
      argument = map_tensors(argument, [&](const at::Tensor& t) { return t.to(device, at::kFloat); });
  }
  if (c10::IValue& skips = arguments[found_inf]; passed.defined()) {
    at::Tensor failed = passed.logical_not();
    skips = (skips.isTensor() ? failed.logical_or(skips.toTensor().eq(1)) : failed).to(at::kFloat);
  }
  call_op(op, std::move(arguments));
  Tensors results;
  for (const Argument& list : lists) {
    for (int position : list.operands) results.push_back(operands[position]);
  }
  return results;
}

}  // namespace lazuli::graph
