#include "device/ops/whole_op.h"

#include <ATen/EmptyTensor.h>
#include <ATen/TensorUtils.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include "config/callbacks.h"

namespace lazuli {
namespace {

using torch::autograd::AutogradContext;

bool has_tensor(const c10::IValue& value) { return value.isTensor() && value.toTensor().defined(); }

bool is_subclass(const at::Tensor& tensor) { return tensor.key_set().has(c10::DispatchKey::Python); }

// What a call's backward keeps beside the saved tensors.
struct Saved : torch::CustomClassHolder {
  const Derivative* derivative = nullptr;
  Stack arguments;  // None in the place of each tensor.
  std::vector<size_t> positions;
  std::vector<std::pair<c10::DimVector, at::ScalarType>> types;
  std::vector<bool> needed;
  bool lacks_second = false;  // The second result is None, which autograd cannot take.
};

// Recomputes the op from ATen's, whose gradients have gradients.
Tensors differentiable_backward(const Saved& saved, Stack arguments, const Tensors& incoming) {
  c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  Tensors inputs;
  for (size_t position : saved.positions) {
    if (!saved.needed[position]) continue;
    // An alias of its own, so that a tensor that is passed twice is not counted twice.
    at::Tensor alias = arguments[position].toTensor().alias();
    arguments[position] = inputs.emplace_back(alias.requires_grad() ? alias : alias.detach().requires_grad_());
  }
  const Derivative& rule = *saved.derivative;
  Tensors results = rule.plain != nullptr ? Tensors{rule.plain(arguments)} : rule.plain_pair(arguments);
  Tensors roots;
  Tensors weights;
  for (size_t i = 0; i < results.size(); ++i) {
    if (!incoming[i].defined()) continue;
    roots.push_back(results[i]);
    weights.push_back(incoming[i]);
  }
  Tensors found = torch::autograd::grad(roots, inputs, weights, true, true, true);
  Tensors grads(arguments.size());
  auto next = found.begin();
  for (size_t position : saved.positions) {
    if (saved.needed[position]) grads[position] = *next++;
  }
  return grads;
}

struct Whole : torch::autograd::Function<Whole> {
  struct Request {
    const c10::OperatorHandle& op;
    c10::intrusive_ptr<Saved> saved;
  };

  static Tensors forward(AutogradContext* context, const Request* request, at::TensorList tensors) {
    Saved& saved = *request->saved;
    Stack arguments = saved.arguments;
    Tensors kept;
    for (size_t i = 0; i < tensors.size(); ++i) {
      size_t position = saved.positions[i];
      arguments[position] = tensors[i];
      saved.types.emplace_back(tensors[i].sizes(), tensors[i].scalar_type());
      bool used = saved.derivative->uses == nullptr || saved.derivative->uses(position, saved.needed);
      kept.push_back(used || is_subclass(tensors[i]) ? tensors[i] : at::Tensor());
    }
    at::AutoDispatchBelowADInplaceOrView below;
    at::AutoGradMode as_for_atens_ops(true);  // The recorder tells recomputation from the backward pass by this.
    Tensors results = call_op(request->op, std::move(arguments));
    if (saved.derivative->uses_results) std::ranges::copy(results, std::back_inserter(kept));
    context->save_for_backward(std::move(kept));
    saved.lacks_second = results.size() > 1 && !results[1].defined();
    if (saved.lacks_second) results.erase(results.begin() + 1);
    bool is_pair = saved.derivative->plain == nullptr && !saved.lacks_second;
    context->mark_non_differentiable({results.begin() + (is_pair ? 2 : 1), results.end()});
    context->set_materialize_grads(false);
    context->saved_data["call"] = c10::IValue::make_capsule(request->saved);
    return results;
  }

  static Tensors backward(AutogradContext* context, const Tensors& incoming) {
    const auto& saved = static_cast<const Saved&>(*context->saved_data["call"].toCapsule());
    Tensors returned(1 + saved.positions.size());
    at::Tensor second = saved.derivative->plain != nullptr ? at::Tensor() : incoming[1];
    if (!incoming[0].defined() && !second.defined()) return returned;
    Tensors kept = context->get_saved_variables();
    Stack arguments = saved.arguments;
    for (size_t i = 0; i < saved.positions.size(); ++i) {
      const auto& [sizes, dtype] = saved.types[i];
      arguments[saved.positions[i]] =
          kept[i].defined() ? kept[i] : make_empty(sizes, c10::DimVector(sizes.size(), 0), dtype);
    }
    Tensors results(kept.begin() + std::ssize(saved.positions), kept.end());
    Tensors grads = at::GradMode::is_enabled()
                        ? differentiable_backward(saved, arguments, incoming)
                        : saved.derivative->backward({arguments, results, incoming[0], saved.needed, second});
    grads.resize(arguments.size());
    for (size_t i = 0; i < saved.positions.size(); ++i) returned[1 + i] = grads[saved.positions[i]];
    return returned;
  }
};

class AutogradKernel final : public c10::OperatorKernel {
 public:
  explicit AutogradKernel(const Derivative& derivative) : derivative_(derivative) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) const {
    Arguments arguments = torch::jit::last(*stack, op.schema().arguments().size());
    auto needs_grad = [](const c10::IValue& value) { return has_tensor(value) && value.toTensor().requires_grad(); };
    if (!at::GradMode::is_enabled() || std::ranges::none_of(arguments, needs_grad)) {
      at::AutoDispatchBelowADInplaceOrView below;
      return op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
    }
    Whole::Request request{op, c10::make_intrusive<Saved>()};
    Saved& saved = *request.saved;
    saved.derivative = &derivative_;
    Tensors tensors;
    for (size_t i = 0; i < arguments.size(); ++i) {
      saved.needed.push_back(needs_grad(arguments[i]));
      saved.arguments.push_back(has_tensor(arguments[i]) ? c10::IValue() : arguments[i]);
      if (!has_tensor(arguments[i])) continue;
      saved.positions.push_back(i);
      tensors.push_back(arguments[i].toTensor());
    }
    torch::jit::drop(*stack, arguments.size());
    Tensors results = Whole::apply(&request, at::TensorList(tensors));
    if (saved.lacks_second) results.emplace(results.begin() + 1);
    for (at::Tensor& result : results) stack->emplace_back(std::move(result));
  }

 private:
  Derivative derivative_;
};

enum class Watchers : uint8_t { None, OnlyDTensor, Any };

bool are_plain(std::initializer_list<OptionalTensor> tensors, Watchers allowed) {
  using c10::DispatchKey;
  constexpr c10::DispatchKeySet kTransforms(
      {DispatchKey::FuncTorchDynamicLayerFrontMode, DispatchKey::FuncTorchDynamicLayerBackMode,
       DispatchKey::FuncTorchGradWrapper, DispatchKey::FuncTorchBatched, DispatchKey::Batched,
       DispatchKey::Functionalize, DispatchKey::ZeroTensor, DispatchKey::Tracer});
  // A dispatch mode, such as the FLOP counter, expects ATen's ops.
  c10::DispatchKeySet active = c10::impl::tls_local_dispatch_key_set().included_;
  if (active.has_any(kTransforms) || (active.has(DispatchKey::Python) && allowed != Watchers::Any)) return false;
  auto is_allowed = [&](const at::Tensor& subclass) {
    if (allowed != Watchers::Any) return allowed == Watchers::OnlyDTensor && callbacks().passes_whole_ops_on(subclass);
    return !subclass.unsafeGetTensorImpl()->has_symbolic_sizes_strides() && !subclass.is_nested();
  };
  return std::ranges::all_of(tensors, [&](const OptionalTensor& t) {
    return !is_present(t) || (t->is_xla() && !t->key_set().has_any(kTransforms) && !t->_fw_grad(0).defined() &&
                              (!is_subclass(*t) || is_allowed(*t)));
  });
}

}  // namespace

torch::CppFunction differentiate(const Derivative& derivative) {
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<AutogradKernel>(derivative));
}

bool can_stay_whole(std::initializer_list<OptionalTensor> tensors) { return are_plain(tensors, Watchers::None); }
bool can_stay_whole_on_shards(std::initializer_list<OptionalTensor> tensors) {
  return are_plain(tensors, Watchers::OnlyDTensor);
}
bool can_be_one_op(std::initializer_list<OptionalTensor> tensors) { return are_plain(tensors, Watchers::Any); }

at::Tensor copy_to_save(const at::Tensor& tensor) {
  return tensor.defined() && at::GradMode::is_enabled() ? tensor.clone() : tensor;
}

at::Tensor copy_unless_viewable(const at::Tensor& tensor, c10::IntArrayRef order,
                                std::initializer_list<int64_t> groups) {
  c10::DimVector sizes;
  c10::DimVector strides;
  c10::DimVector merged;
  for (int64_t dim : order) {
    sizes.push_back(tensor.size(dim));
    strides.push_back(tensor.stride(dim));
  }
  const auto* next = sizes.begin();
  for (int64_t count : groups) {
    merged.push_back(c10::multiply_integers(next, next + count));
    next += count;
  }
  return at::detail::computeStride(sizes, strides, merged) ? tensor : copy_to_save(tensor);
}

at::Tensor meta_tensor(c10::IntArrayRef sizes, at::ScalarType dtype) { return at::detail::empty_meta(sizes, dtype); }

at::Tensor meta_like(const OptionalTensor& model, bool wanted) {
  return wanted && is_present(model) ? meta_tensor(dense_geometry_of(*model)) : at::Tensor();
}

}  // namespace lazuli
