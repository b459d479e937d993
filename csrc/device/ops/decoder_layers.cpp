// The rotary embedding and SwiGLU, each as one op. Models spell them in ATen's ops, so only `mark_composites` calls
// these. Their definitions, in ATen's ops, serve every device.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>

#include "device/ops/whole_op.h"

namespace lazuli {
namespace {

using at::Tensor;

// A quarter turn of each pair of features, whose members are half the width apart.
Tensor rotate_half(const Tensor& x) {
  int64_t half = x.size(-1) / 2;
  return at::cat({x.narrow(-1, half, half).neg(), x.narrow(-1, 0, half)}, -1);
}

Tensor rope(const Tensor& x, const Tensor& cos, const Tensor& sin) { return x.mul(cos).add(rotate_half(x).mul(sin)); }

Tensor rope_backward(const Tensor& grad, const Tensor& cos, const Tensor& sin) {
  return grad.mul(cos).sub(rotate_half(grad.mul(sin)));
}

Tensor rope_meta(const Tensor& x, const Tensor& cos, const Tensor& sin) {
  TORCH_CHECK(x.dim() > 0 && x.size(-1) % 2 == 0 && cos.sizes() == sin.sizes() && cos.dtype() == sin.dtype() &&
                  at::is_expandable_to(cos.sizes(), x.sizes()),
              "rope expected an even width, and tables of one type that broadcast to it, but got ", x.sizes(), ", ",
              cos.sizes(), " and ", sin.sizes());
  return at::empty_like(x, c10::promoteTypes(x.scalar_type(), cos.scalar_type()));
}

const Derivative kRopeDerivative{
    .backward =
        [](const Derivative::Context& call) {
          static const c10::OperatorHandle kOp = find_op("lazuli::rope_backward");
          const Tensor& x = call.arguments[0].toTensor();
          Tensors grads = call_op(kOp, {call.grad, call.arguments[1], call.arguments[2]});
          // Autograd sums these over what was broadcast.
          grads.push_back(call.needed[1] ? call.grad.mul(x) : Tensor());
          grads.push_back(call.needed[2] ? call.grad.mul(rotate_half(x)) : Tensor());
          return grads;
        },
    .plain = [](Arguments a) { return rope(a[0].toTensor(), a[1].toTensor(), a[2].toTensor()); },
};

Tensor swiglu(const Tensor& gate, const Tensor& up) { return at::silu(gate).mul(up); }

std::tuple<Tensor, Tensor> swiglu_backward(const Tensor& grad, const Tensor& gate, const Tensor& up) {
  return {at::silu_backward(grad.mul(up), gate), grad.mul(at::silu(gate))};
}

Tensor swiglu_meta(const Tensor& gate, const Tensor& up) {
  TORCH_CHECK(gate.is_floating_point() && gate.sizes() == up.sizes() && gate.dtype() == up.dtype(),
              "swiglu expected two floating-point tensors of one type, but got ", gate.scalar_type(), gate.sizes(),
              " and ", up.scalar_type(), up.sizes());
  return at::empty_like(gate);
}

std::tuple<Tensor, Tensor> swiglu_backward_meta(const Tensor& /*grad*/, const Tensor& gate, const Tensor& up) {
  return {at::empty_like(gate), at::empty_like(up)};
}

const Derivative kSwigluDerivative{
    .backward =
        [](const Derivative::Context& call) {
          static const c10::OperatorHandle kOp = find_op("lazuli::swiglu_backward");
          return call_op(kOp, {call.grad, call.arguments[0], call.arguments[1]});
        },
    .plain = [](Arguments a) { return swiglu(a[0].toTensor(), a[1].toTensor()); },
};

TORCH_LIBRARY_FRAGMENT(lazuli, m) {
  auto define = [&](const char* name, const char* signature, auto meta, auto definition) {
    m.def(hlo::str(name, signature).c_str(), torch::dispatch(c10::kMeta, meta));
    m.impl(name, c10::DispatchKey::CompositeExplicitAutograd, definition);
  };
  define("rope", "(Tensor input, Tensor cos, Tensor sin) -> Tensor", rope_meta, rope);
  define("rope_backward", "(Tensor grad_output, Tensor cos, Tensor sin) -> Tensor", rope_meta, rope_backward);
  define("swiglu", "(Tensor gate, Tensor up) -> Tensor", swiglu_meta, swiglu);
  define("swiglu_backward", "(Tensor grad_output, Tensor gate, Tensor up) -> (Tensor grad_gate, Tensor grad_up)",
         swiglu_backward_meta, swiglu_backward);
  m.impl("rope", c10::kAutograd, differentiate(kRopeDerivative));
  m.impl("swiglu", c10::kAutograd, differentiate(kSwigluDerivative));
}

}  // namespace
}  // namespace lazuli
