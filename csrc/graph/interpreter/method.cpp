#include "graph/interpreter/method.h"

#include <algorithm>

#include "graph/aten/memo.h"
#include "graph/ir/graph.h"

namespace lazuli::graph {

Offer::Offer(const Kernel& kernel, const Signature& signature, const AtenArrays& operands) : kernel_(&kernel) {
  for (size_t i = 0; i < signature.visible_operands; ++i)
    offered_.push_back({signature.operands[i].type, operands[i].strides()});
  replacement_ = kernel.accept(signature, offered_);
  for (size_t i = 0; i < offered_.size(); ++i) {
    const Geometry& wanted = replacement_ ? replacement_->operands[i] : offered_[i];
    summaries_.push_back({offered_[i].is_row_major(), operands[i].has_strides(wanted), wanted.type.dtype});
  }
}

bool Offer::is_for(const Kernel& kernel, const AtenArrays& operands) const {
  if (&kernel != kernel_) return false;
  for (size_t i = 0; i < summaries_.size(); ++i) {
    if (summaries_[i].row_major ? !operands[i].is_row_major() : !operands[i].has_strides(offered_[i])) return false;
  }
  return true;
}

AtenArrays Offer::run(const Signature& signature, const AtenArrays& operands) const {
  const Replacement& replacement = *replacement_;
  AtenArrays results(replacement.results.size());
  // A result may outlive this offer, so unless it has the signature's geometry, it is a tensor.
  auto lasting = [&](size_t result, const Geometry& geometry) {
    const std::optional<Geometry>& eager = signature.results[result];
    return eager == geometry ? AtenArray::uninitialised(*eager) : allocate(geometry);
  };
  AtenArrays copies;
  c10::SmallVector<void*, 16> addresses;
  auto overwrite = replacement.overwrites.begin();
  for (size_t i = 0; i < summaries_.size(); ++i) {
    const AtenArray& operand = operands[i];
    const Geometry& wanted = replacement.operands[i];
    bool fits = summaries_[i].keeps_strides && operand.dtype() == summaries_[i].wanted;
    if (overwrite != replacement.overwrites.end() && overwrite->second == i) {
      AtenArray& result = results[(overwrite++)->first];
      result = fits && operand.is_exclusive() ? operand : operand.copy(wanted).tensor();
      addresses.push_back(result.data());
    } else {
      addresses.push_back((fits ? operand : copies.emplace_back(operand.copy(wanted))).data());
    }
  }
  for (size_t i = 0; i < results.size(); ++i) {
    if (!replacement.results[i]) continue;
    if (!results[i].defined()) results[i] = lasting(i, *replacement.results[i]);
    addresses.push_back(results[i].data());
  }
  std::span<void* const> all(addresses.data(), addresses.size());
  replacement.function(all.first(summaries_.size()), all.subspan(summaries_.size()));
  return results;
}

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
  if (runtime::target().is_accelerator) {
    if (has_user_kernel(*settings_, *signature))
      needs_xla = "it has a kernel";
    else
      kernels.clear();  // ATen has its own for what ours do there.
  }
  if (composite || !kernels.empty()) types = describe_types(*signature);
  if (signature->get<const lowering::Lowering*>() != nullptr && signature->aten) {
    aten = &AtenOp::of(*signature);
    takes_indices = graph::takes_indices(*signature);
    const Kernel* own = interpreter_kernel_for(*settings_, *signature);
    if (own != nullptr && own->accept(*signature, signature->operands)) interpreter_kernel = own;
  }
  // While kernels are verified, ATen alone computes their references.
  if (settings_->builtin_kernels && !settings_->verify_kernels && !has_user_kernel_) loop_op = LoopOp::of(*signature);
  if (signature->op == "lazuli::custom_call") needs_xla = "it has a custom call";
  if (signature->get<Resharding>() != nullptr) needs_xla = "it has a sharding";
  if (signature->always_composite && runtime::target().is_accelerator)
    needs_xla = "it has a composite whose name the platform's compiler may know";
  if (std::ranges::any_of(kernels, &Kernel::needs_xla)) needs_xla = "it has a custom call, or a kernel that emits";
  for (const GraphPtr& body : signature->bodies()) {
    for (const Graph::Instruction& instruction : body->instructions) {
      if (needs_xla.empty()) needs_xla = of(instruction.signature, settings_)->needs_xla;
    }
  }
}

const std::vector<bool>& Method::checked_operands() const {
  if (checked_operands_.empty()) checked_operands_ = graph::checked_operands(*signature);
  return checked_operands_;
}

const Offer* Method::ask(const Kernel& kernel, const AtenArrays& operands) const {
  auto offer = std::ranges::find_if(offers_, [&](const Offer& each) { return each.is_for(kernel, operands); });
  if (offer == offers_.end()) {
    constexpr size_t kMostOffers = 16;  // The gaps between an operand's elements may differ in every call.
    offer = offers_.emplace(offers_.begin(), kernel, *signature, operands);
    if (offers_.size() > kMostOffers) offers_.pop_back();
  }
  offers_.splice(offers_.begin(), offers_, offer);
  return offer->accepted() ? &*offer : nullptr;
}

void Method::reorder_as_in_eager(AtenArrays& operands) const {
  Tensors tensors = tensors_of(std::move(operands));
  order_as_in_eager(*signature, tensors);
  operands = arrays_of(std::move(tensors));
}

const Offer* Method::find_kernel(AtenArrays& operands) const {
  if (has_user_kernel_) reorder_as_in_eager(operands);
  for (const Kernel* kernel : kernels) {
    if (const Offer* offer = ask(*kernel, operands)) return offer;
  }
  return nullptr;
}

const Offer* Method::find_definition(AtenArrays& operands) const {
  if (interpreter_kernel != nullptr) return ask(*interpreter_kernel, operands);
  const auto* fallback = signature->get<KernelPtr>();
  if (fallback == nullptr) return nullptr;
  reorder_as_in_eager(operands);
  return ask(**fallback, operands);
}

}  // namespace lazuli::graph
