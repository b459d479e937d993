// RMS norm and batch norm, each as one op; and ops that are better recorded as others.
#include <ATen/ops/dropout_native.h>
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/native_dropout.h>
#include <ATen/ops/rms_norm_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/var_mean.h>

#include <cfloat>
#include <numeric>

#include "device/ops/whole_op.h"
#include "device/record/recorder.h"
#include "device/tensor/transfer.h"

namespace lazuli {
namespace {

using at::Tensor;
using c10::IntArrayRef;

// RMS norm.

Tensor rms_norm_meta(const Tensor& input, IntArrayRef /*shape*/, const OptionalTensor& /*weight*/, double /*eps*/) {
  return meta_like(input);
}

std::tuple<Tensor, Tensor> rms_norm_backward_meta(const Tensor& /*grad*/, const Tensor& input, IntArrayRef /*shape*/,
                                                  const OptionalTensor& weight, double /*eps*/) {
  return {meta_like(input), meta_like(weight)};
}

c10::DimVector trailing_dims(IntArrayRef shape) {
  c10::DimVector dims(shape.size());
  std::iota(dims.begin(), dims.end(), -std::ssize(shape));
  return dims;
}

Tensor inverse_rms(const Tensor& x, IntArrayRef shape, double eps) {
  return x.square().mean(trailing_dims(shape), true).add_(eps).rsqrt_();
}

Tensor rms_norm_on_cpu(const Tensor& input, IntArrayRef shape, const OptionalTensor& weight, double eps) {
  Tensor x = widened(input);
  Tensor normal = x.mul(inverse_rms(x, shape, eps));
  return is_present(weight) ? normal.mul_(*weight) : normal;
}

std::tuple<Tensor, Tensor> rms_norm_backward_on_cpu(const Tensor& grad, const Tensor& input, IntArrayRef shape,
                                                    const OptionalTensor& weight, double eps) {
  Tensor x = widened(input);
  Tensor rstd = inverse_rms(x, shape, eps);
  Tensor normal = x.mul(rstd);
  Tensor grad_normal = is_present(weight) ? grad.to(x.dtype()).mul(weight->to(x.dtype())) : grad.to(x.dtype());
  return {grad_normal.addcmul(normal, grad_normal.mul(normal).mean(trailing_dims(shape), true), -1).mul_(rstd),
          is_present(weight) ? normal.mul(grad).sum_to_size(shape) : Tensor()};
}

const Derivative kRmsNormDerivative{
    .backward =
        [](const Derivative::Context& call) {
          static const c10::OperatorHandle kOp = find_op("lazuli::rms_norm_backward");
          Tensors grads = call_backward(kOp, call);
          return Tensors{grads[0], {}, grads[1]};
        },
    .plain =
        [](Arguments a) {
          return at::compositeimplicitautograd::rms_norm_symint(a[0].toTensor(),
                                                                c10::fromIntArrayRefSlow(a[1].toIntVector()),
                                                                a[2].toOptional<Tensor>(), a[3].toDouble());
        },
};

Tensor rms_norm(const Tensor& input, c10::SymIntArrayRef shape, const OptionalTensor& weight,
                std::optional<double> eps) {
  static const c10::OperatorHandle kOp = find_op("lazuli::rms_norm");
  int64_t leading = input.dim() - std::ssize(shape);
  if (!can_stay_whole_on_shards({input, weight}) || !input.is_floating_point() || shape.empty() || leading < 0 ||
      input.sym_sizes().slice(leading) != shape ||
      (is_present(weight) && (weight->sym_sizes() != shape || !weight->is_floating_point()))) {
    return at::compositeimplicitautograd::rms_norm_symint(input, shape, weight, eps);
  }
  double smallest = input.dtype() == at::kDouble ? DBL_EPSILON : FLT_EPSILON;
  // Eager saves its operands only for the input's gradient, and a low-precision input as float32.
  bool saves_input = input.requires_grad() && !c10::isReducedFloatingType(input.scalar_type());
  OptionalTensor scale = is_present(weight) && !input.requires_grad() ? copy_to_save(*weight) : weight;
  return call_op(
      kOp, {saves_input ? input : copy_to_save(input), input.sizes().slice(leading), scale, eps.value_or(smallest)})[0];
}

// Batch norm. ATen's op writes the running statistics without saying so in its schema.

std::tuple<Tensor, Tensor, Tensor, Tensor> batch_norm_meta(const Tensor& input, const OptionalTensor& /*weight*/,
                                                           const OptionalTensor& /*bias*/,
                                                           const OptionalTensor& /*mean*/,
                                                           const OptionalTensor& /*var*/, bool /*training*/,
                                                           double /*eps*/) {
  Tensor statistic = meta_tensor(input.size(1), at::toOpMathType(input.scalar_type()));
  return {meta_like(input), statistic, statistic, statistic};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> batch_norm_on_cpu(const Tensor& input, const OptionalTensor& weight,
                                                             const OptionalTensor& bias,
                                                             const OptionalTensor& running_mean,
                                                             const OptionalTensor& running_var, bool training,
                                                             double eps) {
  auto per_channel = [&](const OptionalTensor& t) { return is_present(t) ? widened(*t).reshape(-1) : Tensor(); };
  c10::DimVector others(input.dim() - 1);
  std::iota(others.begin() + 1, others.end(), 2);
  auto [var, mean] = training ? at::var_mean(widened(input), others, false)
                              : std::tuple(per_channel(running_var), per_channel(running_mean));
  Tensor output =
      std::get<0>(at::native_batch_norm(input, per_channel(weight), per_channel(bias), mean, var, false, 0, eps));
  return {output, mean, var.add(eps).rsqrt_(), var};
}

std::tuple<Tensor, Tensor, Tensor> batch_norm(const Tensor& input, const OptionalTensor& weight,
                                              const OptionalTensor& bias, const OptionalTensor& running_mean,
                                              const OptionalTensor& running_var, bool training, double momentum,
                                              double eps) {
  static const c10::OperatorHandle kOp = find_op("lazuli::batch_norm");
  TORCH_CHECK(input.dim() >= 2 && input.is_floating_point(),
              "batch_norm expected a floating-point input with at least 2 "
              "dimensions, but got ",
              input.scalar_type(), input.sizes());
  TORCH_CHECK(training || (is_present(running_mean) && is_present(running_var)),
              "batch_norm expected running_mean and running_var in evaluation mode, but got None");
  at::ScalarType saved_dtype = input.scalar_type();
  for (const OptionalTensor& parameter : {weight, bias, running_mean, running_var}) {
    if (!is_present(parameter)) continue;
    saved_dtype = parameter->scalar_type();
    TORCH_CHECK((saved_dtype == input.scalar_type() || saved_dtype == at::toOpMathType(input.scalar_type())) &&
                    parameter->numel() == input.size(1),
                "batch_norm expected parameters of dtype ", input.scalar_type(), " with ", input.size(1),
                " elements, but got ", saved_dtype, parameter->sizes());
  }
  Tensors results = call_op(kOp, {input, weight, bias, running_mean, running_var, training, eps});
  if (!training) return {results[0], make_empty({0}, {1}, saved_dtype), make_empty({0}, {1}, saved_dtype)};

  auto update = [&](const OptionalTensor& running, const Tensor& seen) {
    if (is_present(running)) assign(*running, running->to(seen.dtype()).lerp(seen, momentum));
  };
  double count = static_cast<double>(input.numel()) / static_cast<double>(input.size(1));
  update(running_mean, results[1]);
  update(running_var, results[3].mul(count / (count - 1)));
  return {results[0], results[1].to(saved_dtype), results[2].to(saved_dtype)};
}

// One random op whose probability is an input, as on CUDA.
Tensor dropout(const Tensor& input, double p, bool train) {
  bool fused = train && p > 0 && p < 1 && input.is_floating_point() && input.sym_numel() > 0;
  return fused ? std::get<0>(at::native_dropout(input, p, train)) : at::native::dropout(input, p, train);
}

// `x[mask] = number` has no data-dependent shape.
void index_put(const c10::OperatorHandle& handle, Stack* stack) {
  static const Operator& op = Operator::of(handle);
  Arguments arguments = torch::jit::last(*stack, 4);
  const Tensor& self = arguments[0].toTensor();
  const Tensor& values = arguments[2].toTensor();
  Tensors indices = flatten_returns({arguments[1]});
  auto skipped = std::ranges::find_if(indices, &Tensor::defined) - indices.begin();
  Tensor mask = skipped + 1 == std::ssize(indices) ? indices.back() : Tensor();
  if (!mask.defined() || mask.dtype() != at::kBool || arguments[3].toBool() || !self.is_xla() || values.dim() != 0 ||
      values.dtype() != self.dtype() || skipped + mask.dim() > self.dim() ||
      self.sizes().slice(skipped, mask.dim()) != mask.sizes()) {
    return record_call(op, *stack);
  }
  while (skipped + mask.dim() < self.dim()) mask = mask.unsqueeze(-1);
  Tensor result = self.masked_fill(mask.to(self.device()), values);
  torch::jit::drop(*stack, 4);
  stack->emplace_back(std::move(result));
}

TORCH_LIBRARY_FRAGMENT(lazuli, m) {
  m.def("rms_norm(Tensor input, int[] normalized_shape, Tensor? weight, float eps) -> Tensor",
        torch::dispatch(c10::kMeta, rms_norm_meta));
  m.impl("rms_norm", c10::kAutograd, differentiate(kRmsNormDerivative));
  m.def(
      "rms_norm_backward(Tensor grad_output, Tensor input, int[] normalized_shape, Tensor? weight, float eps) "
      "-> (Tensor grad_input, Tensor grad_weight)",
      torch::dispatch(c10::kMeta, rms_norm_backward_meta));
  m.def(
      "batch_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, Tensor? running_var, bool "
      "training, "
      "float eps) -> (Tensor output, Tensor mean, Tensor invstd, Tensor var)",
      torch::dispatch(c10::kMeta, batch_norm_meta));
}

TORCH_LIBRARY_IMPL(lazuli, CPU, m) {
  m.impl("rms_norm", rms_norm_on_cpu);
  m.impl("rms_norm_backward", rms_norm_backward_on_cpu);
  m.impl("batch_norm", batch_norm_on_cpu);
}

FRONT_END("rms_norm", rms_norm)
FRONT_END("dropout", dropout)

TORCH_LIBRARY_IMPL(aten, XLA, m) {
  m.impl("native_batch_norm", batch_norm);
  m.impl("index_put", torch::CppFunction::makeFromBoxedFunction<&index_put>());
}

}  // namespace
}  // namespace lazuli
