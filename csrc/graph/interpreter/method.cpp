#include "graph/interpreter/method.h"

#include <algorithm>

#include "graph/aten/host_buffer.h"
#include "graph/aten/memo.h"
#include "graph/ir/graph.h"

namespace lazuli::graph {

std::shared_ptr<const Method> Method::of(const SignaturePtr& signature,
                                         const std::shared_ptr<const Settings>& settings) {
  static auto& memo = *new Memo<Method>;
  Key key;
  key.add(static_cast<int64_t>(signature->id));
  key.add(static_cast<int64_t>(settings->generation));
  return memo.get(key, [&] { return std::make_shared<Method>(signature, settings); });
}

Method::Method(SignaturePtr given, std::shared_ptr<const Settings> settings)
    : signature(std::move(given)),
      kernels(kernels_for(*settings, *signature)),
      composite(is_composite(*settings, *signature)),
      settings_(std::move(settings)),
      has_user_kernel_(std::ranges::count(settings_->kernels, signature->composite, &UserKernel::composite) != 0) {
  if (composite || !kernels.empty()) types = describe_types(*signature);
  if (signature->get<const lowering::Lowering*>() != nullptr && signature->aten) {
    aten = &AtenOp::of(*signature);
    // The backend's other ops have a CPU kernel.
    if (signature->op.starts_with("lazuli::") && !signature->aten->op->hasKernelForDispatchKey(c10::DispatchKey::CPU))
      needs_xla = signature->op == "lazuli::custom_call" ? "it has a custom call" : "it has a collective";
  }
  if (signature->get<Resharding>() != nullptr) needs_xla = "it has a sharding";
  if (std::ranges::any_of(kernels, &Kernel::needs_xla)) needs_xla = "it has a custom call, or a kernel that emits";
  for (const GraphPtr& body : signature->bodies()) {
    for (const Graph::Instruction& instruction : body->instructions) {
      if (needs_xla.empty()) needs_xla = of(instruction.signature, settings_)->needs_xla;
    }
  }
}

const Replacement* Method::ask(const Kernel& kernel, const Tensors& operands) const {
  auto visible = std::span(operands).first(signature->visible_operands);
  auto same = [](const at::Tensor& operand, const Geometry& offered) { return has_strides(operand, offered.strides); };
  auto answer = std::ranges::find_if(answers_, [&](const Answer& each) {
    return each.kernel == &kernel && std::ranges::equal(visible, each.offered, same);
  });
  if (answer == answers_.end()) {
    constexpr size_t kMostAnswers = 16;  // The gaps between an operand's elements may differ in every call.
    std::vector<Geometry> offered;
    for (const at::Tensor& operand : visible)
      offered.push_back({signature->operands[offered.size()].type, operand.strides().vec()});
    std::optional<Replacement> replacement = kernel.accept(*signature, offered);
    if (answers_.size() == kMostAnswers) answers_.pop_back();
    answer = answers_.insert(answers_.begin(), {std::move(offered), &kernel, std::move(replacement)});
  }
  return answer->replacement ? &*answer->replacement : nullptr;
}

const Replacement* Method::find_kernel(Tensors& operands) const {
  if (has_user_kernel_) order_as_in_eager(*signature, operands);
  for (const Kernel* kernel : kernels) {
    if (const Replacement* replacement = ask(*kernel, operands)) return replacement;
  }
  return nullptr;
}

const Replacement& Method::fallback(Tensors& operands) const {
  order_as_in_eager(*signature, operands);
  return *ask(**signature->get<KernelPtr>(), operands);
}

Tensors run_kernel(const Signature& signature, const Replacement& replacement, Tensors& operands) {
  Tensors results(replacement.results.size());
  Tensors converted;
  c10::SmallVector<void*, 16> addresses;
  auto overwrite = replacement.overwrites.begin();
  for (const auto& [result, position] : replacement.overwrites) {
    at::Tensor& operand = operands[position];
    const Geometry& wanted = replacement.operands[position];
    results[result] =
        is_exclusive(operand) && has_strides(operand, wanted.strides) ? operand : allocate(wanted).copy_(operand);
  }
  for (size_t i = 0; i < signature.visible_operands; ++i) {
    const Geometry& wanted = replacement.operands[i];
    if (overwrite != replacement.overwrites.end() && overwrite->second == i) {
      addresses.push_back(results[(overwrite++)->first].data_ptr());
    } else if (has_strides(operands[i], wanted.strides) && operands[i].dtype() == scalar_type_of(wanted.type.dtype)) {
      addresses.push_back(operands[i].data_ptr());
    } else {
      addresses.push_back(converted.emplace_back(allocate(wanted).copy_(operands[i])).data_ptr());
    }
  }
  for (size_t i = 0; i < results.size(); ++i) {
    if (!replacement.results[i]) continue;
    if (!results[i].defined()) results[i] = allocate(*replacement.results[i]);
    addresses.push_back(results[i].data_ptr());
  }
  std::span<void* const> all(addresses.data(), addresses.size());
  replacement.function(all.first(signature.visible_operands), all.subspan(signature.visible_operands));
  return results;
}

}  // namespace lazuli::graph
