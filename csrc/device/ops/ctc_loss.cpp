// The CTC loss as one op whose lengths are operands. ATen's takes them as constants, so each batch would be a new
// graph.
#include <ATen/core/Reduction.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/_ctc_loss.h>
#include <ATen/ops/_ctc_loss_backward.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/ctc_loss_native.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/where.h>

#include "device/ops/whole_op.h"

namespace lazuli {
namespace {

using at::Tensor;

std::tuple<Tensor, Tensor> ctc_meta(const Tensor& log_probs, const Tensor& targets, const Tensor& input_lengths,
                                    const Tensor& target_lengths, int64_t blank, bool /*zero_infinity*/,
                                    bool with_gradient) {
  TORCH_CHECK(log_probs.dim() == 3 && targets.dim() == 2 && targets.size(0) == log_probs.size(1) && blank >= 0 &&
                  blank < log_probs.size(2) && input_lengths.sizes() == targets.sizes().slice(0, 1) &&
                  target_lengths.sizes() == input_lengths.sizes(),
              "ctc_loss expected a row of targets and two lengths for each sequence, but got ", log_probs.sizes(),
              " and ", targets.sizes());
  return {meta_tensor(log_probs.size(1), log_probs.scalar_type()),
          with_gradient ? meta_tensor(log_probs.sizes(), log_probs.scalar_type()) : Tensor()};
}

std::tuple<Tensor, Tensor> ctc_on_cpu(const Tensor& log_probs, const Tensor& targets, const Tensor& input_lengths,
                                      const Tensor& target_lengths, int64_t blank, bool zero_infinity,
                                      bool with_gradient) {
  Tensor x = widened(log_probs);
  auto [losses, alpha] = at::_ctc_loss(x, targets, input_lengths, target_lengths, blank, zero_infinity);
  if (!with_gradient) return {losses, Tensor()};
  return {losses, at::_ctc_loss_backward(losses.new_ones(losses.sizes()), x, targets, input_lengths, target_lengths,
                                         losses, alpha, blank, zero_infinity)};
}

const Derivative kCtcDerivative{
    .backward = [](const Derivative::Context& call) { return Tensors{call.results[1].mul(call.grad.unsqueeze(1))}; },
    .plain =
        [](Arguments a) {
          return std::get<0>(at::_ctc_loss(a[0].toTensor(), a[1].toTensor(), a[2].toTensor(), a[3].toTensor(),
                                           a[4].toInt(), a[5].toBool()));
        },
    .uses_results = true,
};

// A row for each sequence, with blanks after its length. No alignment has more targets than steps.
Tensor padded_targets(const Tensor& targets, const Tensor& lengths, int64_t steps, int64_t blank) {
  int64_t width = targets.dim() == 2 ? targets.size(1) : std::min(targets.size(0), steps + 1);
  Tensor position = at::arange(width, lengths.options());
  Tensor rows = targets;
  if (targets.dim() == 1) {
    at::_assert_async(lengths.sum().eq(targets.size(0)), "ctc_loss expected target_lengths that add up to the targets");
    rows = targets.take(lengths.cumsum(0).sub(lengths).unsqueeze(1).add(position).clamp(0, targets.size(0) - 1));
  }
  return at::where(position.lt(lengths.unsqueeze(1)), rows, blank);
}

// Lengths on the host are checked at the call, as in eager.
bool are_valid_lengths(const Tensor& lengths, int64_t count, int64_t most) {
  return lengths.numel() == count && at::isIntegralType(lengths.scalar_type(), false) &&
         (!lengths.is_cpu() || lengths.clamp(0, most).equal(lengths));
}

Tensor ctc_loss(const Tensor& log_probs, const Tensor& targets, const Tensor& input_lengths,
                const Tensor& target_lengths, int64_t blank, int64_t reduction, bool zero_infinity) {
  static const c10::OperatorHandle kOp = find_op("lazuli::ctc_loss");
  Tensor x = log_probs.dim() == 2 ? log_probs.unsqueeze(1) : log_probs;
  if (!can_stay_whole({log_probs}) || x.dim() != 3 || x.numel() == 0 || !x.is_floating_point() || blank < 0 ||
      blank >= x.size(2) || (targets.dtype() != at::kLong && targets.dtype() != at::kInt) || targets.numel() == 0 ||
      (targets.dim() != 1 && (targets.dim() != 2 || targets.size(0) != x.size(1))) ||
      !are_valid_lengths(input_lengths, x.size(1), x.size(0)) ||
      !are_valid_lengths(target_lengths, x.size(1), targets.size(-1)))
    return at::native::ctc_loss(log_probs, targets, input_lengths, target_lengths, blank, reduction, zero_infinity);
  auto moved = [&](const Tensor& t) { return t.to(x.device(), at::kLong); };
  Tensor lengths = moved(target_lengths).flatten();
  Tensor rows = padded_targets(moved(targets), lengths, x.size(0), blank);
  Tensor losses = call_op(
      kOp, {x, rows, moved(input_lengths).flatten(), targets.dim() == 1 ? lengths.clamp_max(rows.size(1)) : lengths,
            blank, zero_infinity, at::GradMode::is_enabled() && x.requires_grad()})[0];
  losses = zero_infinity ? at::where(losses.eq(INFINITY), 0, losses) : losses.clone();
  if (reduction == at::Reduction::Mean) return losses.div(lengths.clamp_min(1)).mean();
  return reduction == at::Reduction::Sum ? losses.sum() : log_probs.dim() == 2 ? losses.squeeze(0) : losses;
}

Tensor ctc_loss_of_lists(const Tensor& log_probs, const Tensor& targets, c10::IntArrayRef input_lengths,
                         c10::IntArrayRef target_lengths, int64_t blank, int64_t reduction, bool zero_infinity) {
  if (!can_stay_whole({log_probs}))
    return at::native::ctc_loss(log_probs, targets, input_lengths, target_lengths, blank, reduction, zero_infinity);
  return lazuli::ctc_loss(log_probs, targets, at::tensor(input_lengths, at::kLong),
                          at::tensor(target_lengths, at::kLong), blank, reduction, zero_infinity);
}

TORCH_LIBRARY_FRAGMENT(lazuli, m) {
  m.def(
      "ctc_loss(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, int blank, "
      "bool zero_infinity, bool with_gradient) -> (Tensor losses, Tensor gradient)",
      torch::dispatch(c10::kMeta, ctc_meta));
  m.impl("ctc_loss", c10::kCPU, ctc_on_cpu);
  m.impl("ctc_loss", c10::kAutograd, differentiate(kCtcDerivative));
}

FRONT_END("ctc_loss.Tensor", ctc_loss)
FRONT_END("ctc_loss.IntList", ctc_loss_of_lists)

}  // namespace
}  // namespace lazuli
