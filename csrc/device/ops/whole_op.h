// ATen decomposes some ops (linear, einsum, attention, ...) above the backend, which loses their leading dimensions or
// their name. For each we define a whole op: one in the `lazuli` namespace that stays a single node, forward and
// backward. A front end sends it the well-formed calls, and all others go on to ATen, for its results and errors. Its
// CPU kernel, written in ATen's ops, is what the interpreter runs where no kernel of ours accepts the call.
#pragma once

#include <ATen/OpMathType.h>
#include <torch/library.h>

#include "device/tensor/storage.h"

namespace lazuli {

using OptionalTensor = std::optional<at::Tensor>;

/// How to differentiate an op with respect to its first result, or with `plain_pair` its first two.
struct Derivative {
  struct Context {
    const Stack& arguments;
    const Tensors& results;  // Only with `uses_results`.
    const at::Tensor& grad;
    const std::vector<bool>& needed;  // For each argument.
    const at::Tensor& second_grad;    // One of the two may be undefined.
  };

  /// The gradient of each argument, as far as the last that has one.
  Tensors (*backward)(const Context& context);
  /// The op in terms of ATen's, for higher derivatives.
  at::Tensor (*plain)(Arguments arguments) = nullptr;
  Tensors (*plain_pair)(Arguments arguments) = nullptr;
  /// Whether `backward` needs an argument's value. If not, it gets zeros, and the tensor may be freed or overwritten.
  bool (*uses)(size_t position, const std::vector<bool>& needed) = nullptr;
  bool uses_results = false;
};

/// Calls a backward op that takes the gradient, then all that the forward op took.
inline Tensors call_backward(const c10::OperatorHandle& op, const Derivative::Context& call) {
  Stack arguments{call.grad};
  std::ranges::copy(call.arguments, std::back_inserter(arguments));
  return call_op(op, std::move(arguments));
}

/// The op's kernel for the Autograd key.
torch::CppFunction differentiate(const Derivative& derivative);

/// Whether these are all plain xla tensors or None, with no functorch transform or forward-mode gradient in play.
bool can_stay_whole(std::initializer_list<OptionalTensor> tensors);
/// The same for an op that DTensor has a rule for, so that these may be DTensors too.
bool can_stay_whole_on_shards(std::initializer_list<OptionalTensor> tensors);

/// The same for an op that ATen has a fused form of, which dispatch modes and subclasses know.
bool can_be_one_op(std::initializer_list<OptionalTensor> tensors);

/// A whole op saves its operands for the backward pass. Where eager saves something made from one, the user may still
/// write to it, so the op must get this copy, which costs nothing in the graph.
at::Tensor copy_to_save(const at::Tensor& tensor);
/// The same, where eager saves the tensor with its dimensions put in `order`, and merged in groups of these lengths.
/// If a view can do that, eager saves the tensor itself, and so this returns it.
at::Tensor copy_unless_viewable(const at::Tensor& tensor, c10::IntArrayRef order,
                                std::initializer_list<int64_t> groups);

inline bool is_present(const OptionalTensor& tensor) { return tensor && tensor->defined(); }
/// For CPU kernels: the tensor in the dtype that its arithmetic is done in.
inline at::Tensor widened(const at::Tensor& tensor) { return tensor.to(at::toOpMathType(tensor.scalar_type())); }
/// For Meta kernels. The first is contiguous; the second is None if `model` is.
at::Tensor meta_tensor(c10::IntArrayRef sizes, at::ScalarType dtype);
at::Tensor meta_like(const OptionalTensor& model, bool wanted = true);

}  // namespace lazuli

/// Registers a front end where it comes before ATen's composite kernel: with autograd, and in inference mode.
#define FRONT_END(name, function)                                         \
  TORCH_LIBRARY_IMPL(aten, AutogradXLA, m) { m.impl(name, &(function)); } \
  TORCH_LIBRARY_IMPL(aten, XLA, m) { m.impl(name, &(function)); }
