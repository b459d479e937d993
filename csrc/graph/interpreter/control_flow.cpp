#include "graph/interpreter/control_flow.h"

#include <ATen/ops/scalar_tensor.h>

#include "graph/aten/aten_array.h"

namespace lazuli::graph {

Tensors run_control_flow(const Signature& signature, Tensors operands, c10::Device device,
                         const std::function<Tensors(const Graph&, Tensors)>& run,
                         const std::function<bool(const at::Tensor&)>& goes_on) {
  const ControlFlow& flow = *signature.get<ControlFlow>();
  auto take = [&](size_t count) {
    return Tensors(std::make_move_iterator(operands.begin()),
                   std::make_move_iterator(operands.begin() + static_cast<int64_t>(count)));
  };
  auto iterate = [&](size_t body, Tensors arguments, int64_t iteration) {
    auto fold = [&](const at::Tensor& key) {
      return at::scalar_tensor(static_cast<int64_t>(lowering::random_bits_at(key.item<int64_t>(), iteration)),
                               at::kLong);
    };
    return run(*flow.bodies[body], inputs_of_body(signature, body, std::move(arguments), operands, fold));
  };

  if (flow.kind == ControlFlow::Kind::Cond) {
    size_t branch = operands[0].is_nonzero() ? 0 : 1;
    return run(*flow.bodies[branch],
               inputs_of_body(signature, branch, take(signature.visible_operands), operands, std::identity()));
  }
  if (flow.kind == ControlFlow::Kind::While) {
    Tensors carry = take(signature.visible_operands);
    int64_t count = 0;
    for (; goes_on(iterate(0, carry, count)[0]); ++count) carry = iterate(1, std::move(carry), count);
    carry.push_back(at::scalar_tensor(count, at::TensorOptions(device).dtype(at::kLong)));
    return carry;
  }
  Tensors carry = take(flow.carried);
  Tensors stacked = hlo::map_vector(std::span(signature.results).subspan(flow.carried),
                                    [&](const auto& result) { return allocate(*result, device); });
  for (int64_t i = 0; i < flow.length; ++i) {
    int64_t index = flow.reverse ? flow.length - 1 - i : i;
    for (size_t k = flow.carried; k < signature.visible_operands; ++k) carry.push_back(operands[k].select(0, index));
    carry = iterate(0, std::move(carry), flow.first + index);
    for (size_t k = 0; k < stacked.size(); ++k) stacked[k].select(0, index).copy_(carry[flow.carried + k]);
    carry.resize(flow.carried);
  }
  std::ranges::move(stacked, std::back_inserter(carry));
  return carry;
}

}  // namespace lazuli::graph
