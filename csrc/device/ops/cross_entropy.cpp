// Cross entropy as one op, and the ops into which a pass joins it with the Linear before it.
#include <ATen/core/Reduction.h>
#include <ATen/ops/cross_entropy_loss_native.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros_like.h>

#include "device/ops/whole_op.h"
#include "lowering/chunk_sizes.h"
#include "stablehlo/movement.h"

namespace lazuli {
namespace {

using at::Tensor;

c10::DimVector without_classes(const Tensor& logits) {
  c10::DimVector sizes(logits.sizes());
  sizes.erase(sizes.begin() + (logits.dim() == 1 ? 0 : 1));
  return sizes;
}

Tensor cross_entropy_meta(const Tensor& self, const Tensor& target, const OptionalTensor& /*weight*/, int64_t reduction,
                          int64_t /*ignore_index*/, double /*label_smoothing*/) {
  return meta_tensor(reduction == at::Reduction::None ? without_classes(self) : c10::DimVector(),
                     c10::promoteTypes(self.scalar_type(), target.scalar_type()));
}

Tensor cross_entropy_backward_meta(const Tensor& /*grad*/, const Tensor& self, const Tensor& /*target*/,
                                   const OptionalTensor& /*weight*/, int64_t /*reduction*/, int64_t /*ignore_index*/,
                                   double /*label_smoothing*/) {
  return meta_tensor(self.sizes(), self.scalar_type());
}

Tensor wide_logits(const Tensor& logits, const Tensor& target) {
  return target.dtype() == at::kDouble ? logits.to(at::kDouble) : widened(logits);
}

Tensor cross_entropy_on_cpu(const Tensor& self, const Tensor& target, const OptionalTensor& weight, int64_t reduction,
                            int64_t ignore_index, double smoothing) {
  Tensor x = wide_logits(self, target);
  return at::native::cross_entropy_loss_symint(x, target.is_floating_point() ? target.to(x.dtype()) : target,
                                               is_present(weight) ? weight->to(x.dtype()) : Tensor(), reduction,
                                               ignore_index, smoothing);
}

// The loss is `-sum(mass * log_softmax(x))`, where the mass is the smoothed target times the class weights.
Tensor cross_entropy_backward_on_cpu(const Tensor& grad, const Tensor& self, const Tensor& target,
                                     const OptionalTensor& weight, int64_t reduction, int64_t ignore_index,
                                     double smoothing) {
  Tensor x = wide_logits(self, target);
  int64_t dim = x.dim() == 1 ? 0 : 1;
  int64_t classes = x.size(dim);
  Tensor scale = reduction == at::Reduction::None ? grad.to(x.dtype()).unsqueeze(dim) : grad.to(x.dtype());
  c10::DimVector along_classes(x.dim() - dim, 1);
  along_classes[0] = classes;
  Tensor weights = is_present(weight) ? weight->to(x.dtype()).reshape(along_classes) : at::ones({}, x.options());
  Tensor mass;
  if (target.is_floating_point()) {
    mass = target.to(x.dtype()).mul(weights);
    if (reduction == at::Reduction::Mean) scale = scale.div(x.numel() / classes);
  } else {
    Tensor ignored = target.eq(ignore_index).unsqueeze(dim);
    Tensor index = target.unsqueeze(dim).masked_fill(ignored, 0);
    Tensor chosen = weights.expand_as(x).gather(dim, index);
    mass = at::zeros_like(x).scatter_(dim, index, chosen);
    if (reduction == at::Reduction::Mean) scale = scale.div(chosen.masked_fill(ignored, 0).sum());
    scale = scale.expand_as(ignored).masked_fill(ignored, 0);
  }
  if (smoothing != 0) mass.mul_(1 - smoothing).add_(weights, smoothing / static_cast<double>(classes));
  return x.softmax(dim).mul_(mass.sum(dim, true)).sub_(mass).mul_(scale);
}

const Derivative kCrossEntropyDerivative{
    .backward =
        [](const Derivative::Context& call) {
          static const c10::OperatorHandle kOp = find_op("lazuli::cross_entropy_loss_backward");
          return call_backward(kOp, call);
        },
    .plain =
        [](Arguments a) {
          return at::native::cross_entropy_loss_symint(a[0].toTensor(), a[1].toTensor(), a[2].toOptional<Tensor>(),
                                                       a[3].toInt(), a[4].toInt(), a[5].toDouble());
        },
};

Tensor cross_entropy(const Tensor& self, const Tensor& target, const OptionalTensor& weight, int64_t reduction,
                     c10::SymInt ignore_index, double smoothing) {
  static const c10::OperatorHandle kOp = find_op("lazuli::cross_entropy_loss");
  bool whole = can_stay_whole({self, target, weight}) && self.is_floating_point() && self.dim() > 0 &&
               self.numel() > 0 && smoothing >= 0 && smoothing <= 1 && !target.requires_grad();
  whole = whole &&
          (target.is_floating_point() ? target.sizes() == self.sizes() && ignore_index < 0
                                      : target.dtype() == at::kLong && target.sizes().equals(without_classes(self)));
  if (whole && is_present(weight)) {
    whole = weight->dtype() == self.dtype() && !weight->requires_grad() &&
            weight->sizes() == self.sizes().slice(self.dim() == 1 ? 0 : 1, 1);
  }
  if (whole) {
    // Eager saves the log-probabilities, and a target that it has smoothed or made contiguous.
    bool reworked = target.is_floating_point() ? smoothing > 0 : self.dim() > 2 && !target.is_contiguous();
    return call_op(kOp, {copy_to_save(self), reworked ? copy_to_save(target) : target, weight, reduction, ignore_index,
                         smoothing})[0];
  }
  return at::native::cross_entropy_loss_symint(self, target, weight, reduction, std::move(ignore_index), smoothing);
}

// With a Linear. The results are the gradients of the input, the weight and the bias, and the loss.

using JoinedResults = std::tuple<Tensor, Tensor, Tensor, Tensor>;

JoinedResults joined_backward_meta(const Tensor& grad, const Tensor& input, const Tensor& matrix,
                                   const OptionalTensor& bias, const OptionalTensor& logits, const Tensor& target,
                                   const OptionalTensor& weight, int64_t reduction, int64_t /*ignore_index*/,
                                   double /*label_smoothing*/, std::array<bool, 4> mask) {
  auto has_sizes = [](const OptionalTensor& t, c10::IntArrayRef sizes) {
    return !is_present(t) || t->sizes() == sizes;
  };
  auto per_target = [&](int64_t dim) { return hlo::concat(target.sizes().vec(), {matrix.size(dim)}); };
  c10::IntArrayRef losses = reduction == at::Reduction::None ? target.sizes() : c10::IntArrayRef();
  TORCH_CHECK(matrix.dim() == 2 && has_sizes(input, per_target(1)) && has_sizes(logits, per_target(0)) &&
                  has_sizes(bias, matrix.size(0)) && has_sizes(weight, matrix.size(0)) && has_sizes(grad, losses) &&
                  input.dtype() == matrix.dtype() && target.dtype() == at::kLong && input.numel() > 0,
              "linear_cross_entropy expected a row of the input for each int64 target, and one of the weight for each "
              "class, but got ",
              input.sizes(), ", ", target.sizes(), " and ", matrix.sizes());
  auto result = [&](bool wanted, c10::IntArrayRef sizes, at::ScalarType dtype) {
    return wanted ? meta_tensor(sizes, dtype) : Tensor();
  };
  at::ScalarType dtype = input.scalar_type();
  return {result(mask[0], input.sizes(), dtype), result(mask[1], matrix.sizes(), dtype),
          result(mask[2], matrix.size(0), dtype), result(mask[3], losses, at::toOpMathType(dtype))};
}

JoinedResults joined_backward_on_cpu(const Tensor& grad, const Tensor& input, const Tensor& matrix,
                                     const OptionalTensor& bias, const OptionalTensor& logits, const Tensor& target,
                                     const OptionalTensor& weight, int64_t reduction, int64_t ignore_index,
                                     double smoothing, std::array<bool, 4> mask) {
  Tensor x = input.reshape({-1, matrix.size(1)});
  Tensor index = target.flatten();
  at::TensorOptions wide = x.options().dtype(at::toOpMathType(x.scalar_type()));
  Tensor counts = index.ne(ignore_index);
  Tensor divisor =
      (is_present(weight) ? widened(*weight).index_select(0, index.mul(counts)).mul_(counts) : counts).sum();
  Tensor scale = grad.defined() ? widened(grad).flatten().expand_as(index) : Tensor();
  if (scale.defined() && reduction == at::Reduction::Mean) scale = scale.div(divisor);
  Tensor grad_input = mask[0] ? x.new_empty(x.sizes()) : Tensor();
  Tensor grad_weight = mask[1] ? x.new_zeros(matrix.sizes(), wide) : Tensor();
  Tensor grad_bias = mask[2] ? x.new_zeros(matrix.size(0), wide) : Tensor();
  Tensor losses = x.new_empty(index.sizes(), wide);
  int64_t step = lowering::logit_rows_per_chunk(matrix.size(0), matrix.size(1));
  for (int64_t first = 0; first < x.size(0); first += step) {
    auto part = [&](const Tensor& t) { return t.slice(0, first, first + step); };
    Tensor z = is_present(logits) ? part(logits->reshape({x.size(0), -1})) : at::linear(part(x), matrix, bias);
    constexpr int64_t kNone = at::Reduction::None;
    if (mask[3]) part(losses).copy_(cross_entropy_on_cpu(z, part(index), weight, kNone, ignore_index, smoothing));
    if (!scale.defined()) continue;
    z = cross_entropy_backward_on_cpu(part(scale), z, part(index), weight, kNone, ignore_index, smoothing)
            .to(x.dtype());
    if (mask[0]) part(grad_input).copy_(z.mm(matrix));
    if (mask[1]) x.dtype() == wide.dtype() ? grad_weight.addmm_(z.t(), part(x)) : grad_weight.add_(z.t().mm(part(x)));
    if (mask[2]) grad_bias.add_(z.sum(0, false, grad_bias.scalar_type()));
  }
  losses = reduction == at::Reduction::None ? losses.view(target.sizes()) : losses.sum();
  return {mask[0] ? grad_input.view(input.sizes()) : Tensor(), grad_weight, grad_bias,
          reduction == at::Reduction::Mean ? losses.div(divisor) : losses};
}

template <auto kBackward>
Tensor only_the_loss(const Tensor& input, const Tensor& matrix, const OptionalTensor& bias, const Tensor& target,
                     const OptionalTensor& weight, int64_t reduction, int64_t ignore_index, double smoothing) {
  return std::get<3>(kBackward({}, input, matrix, bias, {}, target, weight, reduction, ignore_index, smoothing,
                               {false, false, false, true}));
}

TORCH_LIBRARY_FRAGMENT(lazuli, m) {
  m.def(
      "cross_entropy_loss(Tensor self, Tensor target, Tensor? weight, int reduction, int ignore_index, "
      "float label_smoothing) -> Tensor",
      torch::dispatch(c10::kMeta, cross_entropy_meta));
  m.impl("cross_entropy_loss", c10::kAutograd, differentiate(kCrossEntropyDerivative));
  m.def(
      "cross_entropy_loss_backward(Tensor grad_output, Tensor self, Tensor target, Tensor? weight, int reduction, "
      "int ignore_index, float label_smoothing) -> Tensor",
      torch::dispatch(c10::kMeta, cross_entropy_backward_meta));
  m.def(
      "linear_cross_entropy(Tensor input, Tensor linear_weight, Tensor? bias, Tensor target, Tensor? weight, "
      "int reduction, int ignore_index, float label_smoothing) -> Tensor",
      torch::dispatch(c10::kMeta, only_the_loss<joined_backward_meta>));
  m.def(
      "linear_cross_entropy_backward(Tensor grad_output, Tensor input, Tensor linear_weight, Tensor? bias, "
      "Tensor? logits, Tensor target, Tensor? weight, int reduction, int ignore_index, float label_smoothing, "
      "bool[4] output_mask) -> (Tensor grad_input, Tensor grad_weight, Tensor grad_bias, Tensor loss)",
      torch::dispatch(c10::kMeta, joined_backward_meta));
}

TORCH_LIBRARY_IMPL(lazuli, CPU, m) {
  m.impl("cross_entropy_loss", cross_entropy_on_cpu);
  m.impl("cross_entropy_loss_backward", cross_entropy_backward_on_cpu);
  m.impl("linear_cross_entropy", only_the_loss<joined_backward_on_cpu>);
  m.impl("linear_cross_entropy_backward", joined_backward_on_cpu);
}

FRONT_END("cross_entropy_loss", cross_entropy)

}  // namespace
}  // namespace lazuli
