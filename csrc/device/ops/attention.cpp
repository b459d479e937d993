// scaled_dot_product_attention as one op, so that a kernel can run it without storing the scores.
#include <ATen/Context.h>
#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/scaled_dot_product_attention_native.h>
#include <torch/version.h>

#include "device/ops/attention_under_modes.h"
#include "device/ops/whole_op.h"
#include "device/tensor/generator.h"

namespace lazuli {
namespace {

using at::Tensor;

constexpr int64_t kLeastFusedRank = TORCH_VERSION_MINOR >= 14 ? 3 : 4;  // Of the operands of eager's fused kernel.

enum Position : uint8_t { kQuery, kKey, kValue, kMask, kIsCausal, kScale, kDropout, kSeed };

std::tuple<Tensor, Tensor> attention_meta(const Tensor& query, const Tensor& /*key*/, const Tensor& value,
                                          const OptionalTensor& /*mask*/, bool /*is_causal*/, double /*scale*/,
                                          double /*dropout_p*/, int64_t /*seed*/) {
  c10::IntArrayRef rows = query.sizes().slice(0, 3);
  // The output has the query's memory order, so that merging the heads again is free.
  Tensor output = value.size(3) == query.size(3) && query.stride(3) == 1
                      ? meta_like(query)
                      : meta_tensor({rows[0], rows[1], rows[2], value.size(3)}, query.scalar_type());
  return {output, meta_tensor(rows, at::toOpMathType(query.scalar_type()))};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> attention_backward_meta(const Tensor& /*grad*/, const Tensor& query,
                                                                   const Tensor& key, const Tensor& value,
                                                                   const OptionalTensor& mask, const Tensor& /*output*/,
                                                                   const Tensor& /*logsumexp*/, bool /*is_causal*/,
                                                                   double /*scale*/, bool mask_requires_grad,
                                                                   double /*dropout_p*/, int64_t /*seed*/) {
  return {meta_like(query), meta_like(key), meta_like(value), meta_like(mask, mask_requires_grad)};
}

const Derivative kDerivative{
    .backward =
        [](const Derivative::Context& call) {
          static const c10::OperatorHandle kOp = find_op("lazuli::scaled_dot_product_attention_backward");
          const Stack& a = call.arguments;
          return call_op(kOp, {call.grad, a[kQuery], a[kKey], a[kValue], a[kMask], call.results[0], call.results[1],
                               a[kIsCausal], a[kScale], static_cast<bool>(call.needed[kMask]), a[kDropout], a[kSeed]});
        },
    .plain =
        [](Arguments a) {
          TORCH_CHECK_NOT_IMPLEMENTED(a[kDropout].toDouble() == 0,
                                      "scaled_dot_product_attention with dropout has no second "
                                      "derivative; run it under torch.nn.attention.sdpa_kernel(SDPBackend.MATH)");
          return at::native::scaled_dot_product_attention(a[kQuery].toTensor(), a[kKey].toTensor(),
                                                          a[kValue].toTensor(), a[kMask].toOptional<Tensor>(), 0,
                                                          a[kIsCausal].toBool(), a[kScale].toDouble(), true);
        },
    .uses_results = true,
};

Tensor with_four_dims(Tensor tensor) {
  while (tensor.dim() < 4) tensor = tensor.unsqueeze(0);
  return tensor;
}

Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& mask,
                 double dropout_p, bool is_causal, std::optional<double> scale, bool enable_gqa) {
  static const c10::OperatorHandle kOp = find_op("lazuli::scaled_dot_product_attention");
  int64_t rank = query.dim();
  const at::Context& context = at::globalContext();
  bool only_math =
      context.userEnabledMathSDP() && !context.userEnabledFlashSDP() && !context.userEnabledMemEfficientSDP();
  if (can_be_one_op({query, key, value, mask}) && !only_math && rank >= 2 + static_cast<int>(enable_gqa) && rank <= 4 &&
      key.dim() == rank && value.dim() == rank && dropout_p >= 0 && dropout_p < 1 &&
      (!is_present(mask) || (!is_causal && mask->dim() <= rank))) {
    Tensor q = with_four_dims(query);
    Tensor k = with_four_dims(key);
    Tensor v = with_four_dims(value);
    Tensor m = is_present(mask) ? with_four_dims(*mask) : Tensor();
    if (fit_attention(q, k, v, m, enable_gqa)) {
      double factor = scale.value_or(1 / std::sqrt(static_cast<double>(q.size(3))));
      if (!can_stay_whole({q, k, v, m})) {
        Tensor output = as_fused_op_of_aten(q, k, v, m, dropout_p, is_causal, factor);
        while (output.dim() > rank) output = output.squeeze(0);
        return output;
      }
      int64_t seed = dropout_p > 0 ? next_random_key() : 0;
      // Eager's fused kernel saves the operands and the output; its math form saves at most the values.
      bool fused = rank >= kLeastFusedRank && dropout_p == 0 && v.size(3) == q.size(3) &&
                   !(m.defined() && m.requires_grad()) && q.stride(3) == 1 && k.stride(3) == 1 && v.stride(3) == 1;
      if (m.defined() && (!fused || m.dtype() == at::kBool)) m = copy_to_save(m);
      if (!fused) {
        bool reworked = c10::isReducedFloatingType(v.scalar_type()) || v.size(1) != q.size(1) ||
                        !(q.requires_grad() || k.requires_grad());
        v = reworked ? copy_to_save(v) : copy_unless_viewable(v, {0, 1, 2, 3}, {2, 1, 1});
        q = copy_to_save(q);
        k = copy_to_save(k);
      }
      Tensor output = call_op(kOp, {q, k, v, m.defined() ? m : c10::IValue(), is_causal, factor, dropout_p, seed})[0];
      if (fused) return rank == 4 ? output : output.squeeze(0);
      output = copy_to_save(output);
      return rank == 4 ? output : at::_unsafe_view(output.contiguous(), output.sizes().slice(4 - rank));
    }
  }
  return at::native::scaled_dot_product_attention(query, key, value, mask, dropout_p, is_causal, scale, enable_gqa);
}

// In `ranged_attention` the mask is int32, and has two columns: each query's first key, and the one after its last.
TORCH_LIBRARY_FRAGMENT(lazuli, m) {
  for (std::string name : {"scaled_dot_product_attention", "ranged_attention"}) {
    m.def((name + "(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, bool is_causal, float scale, "
                  "float dropout_p=0.0, int seed=0) -> (Tensor output, Tensor logsumexp)")
              .c_str(),
          torch::dispatch(c10::kMeta, attention_meta));
    m.def((name + "_backward(Tensor grad_output, Tensor query, Tensor key, Tensor value, Tensor? attn_mask, "
                  "Tensor output, Tensor logsumexp, bool is_causal, float scale, bool mask_requires_grad, "
                  "float dropout_p=0.0, int seed=0) -> (Tensor, Tensor, Tensor, Tensor)")
              .c_str(),
          torch::dispatch(c10::kMeta, attention_backward_meta));
  }
  m.impl("scaled_dot_product_attention", c10::kAutograd, differentiate(kDerivative));
}

FRONT_END("scaled_dot_product_attention", attention)

}  // namespace
}  // namespace lazuli
