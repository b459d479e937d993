#include "device/ops/attention_under_modes.h"

#include <ATen/ops/_scaled_dot_product_efficient_attention.h>
#include <ATen/ops/_scaled_dot_product_flash_attention.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros_like.h>

#include "device/ops/whole_op.h"
#include "device/tensor/generator.h"

namespace lazuli {
namespace {

using at::Tensor;
using Four = std::tuple<Tensor, Tensor, Tensor, Tensor>;

// ATen's op takes a bias that has been expanded to all the scores.
Tensor unexpanded(Tensor bias) {
  for (int64_t dim = 0; bias.defined() && dim < bias.dim(); ++dim) {
    if (bias.stride(dim) == 0) bias = bias.narrow(dim, 0, 1);
  }
  return bias;
}

double scale_for(const Tensor& query, std::optional<double> scale) {
  return scale.value_or(1 / std::sqrt(static_cast<double>(query.size(-1))));
}

// As on CUDA, the seed is a tensor on the host.
Four efficient_attention(const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& bias,
                         bool /*compute_log_sumexp*/, double dropout_p, bool is_causal, std::optional<double> scale) {
  static const c10::OperatorHandle kOp = find_op("lazuli::scaled_dot_product_attention");
  Tensor mask = unexpanded(bias.value_or(Tensor()));
  auto has_four_dims = [](const Tensor& t) { return !t.defined() || t.dim() == 4; };
  TORCH_CHECK(std::ranges::all_of(std::array{query, key, value, mask}, has_four_dims) &&
                  fit_attention(query, key, value, mask, true) && dropout_p >= 0 && dropout_p < 1,
              "fused attention expected operands of one dtype, shaped [batch, heads, tokens, features], but got ",
              query.sizes(), ", ", key.sizes(), " and ", value.sizes());
  int64_t seed = dropout_p > 0 ? next_random_key() : 0;
  Tensors results = call_op(kOp, {query, key, value, mask, is_causal, scale_for(query, scale), dropout_p, seed});
  return {results[0], results[1], at::scalar_tensor(seed, at::kLong), at::scalar_tensor(0, at::kLong)};
}

Four efficient_attention_backward(const Tensor& grad, const Tensor& query, const Tensor& key, const Tensor& value,
                                  const Tensor& bias, const Tensor& output, const Tensor& logsumexp, const Tensor& seed,
                                  const Tensor& /*offset*/, double dropout_p, std::array<bool, 4> wanted,
                                  bool is_causal, std::optional<double> scale) {
  static const c10::OperatorHandle kOp = find_op("lazuli::scaled_dot_product_attention_backward");
  bool of_bias = wanted[3] && bias.defined();
  Tensors grads =
      call_op(kOp, {grad, query, key, value, of_bias ? bias : unexpanded(bias), output, logsumexp, is_causal,
                    scale_for(query, scale), of_bias, dropout_p, dropout_p > 0 ? seed.item<int64_t>() : 0});
  return {grads[0], grads[1], grads[2], grads[3]};
}

auto flash_attention(const Tensor& query, const Tensor& key, const Tensor& value, double dropout_p, bool is_causal,
                     bool return_debug_mask, std::optional<double> scale) {
  TORCH_CHECK_NOT_IMPLEMENTED(!return_debug_mask && (!is_causal || query.size(-2) == key.size(-2)),
                              "flash attention has no debug mask here, and is causal only for equal lengths");
  auto [output, logsumexp, seed, offset] =
      efficient_attention(query, key, value, {}, true, dropout_p, is_causal, scale);
  return std::tuple(output, logsumexp, Tensor(), Tensor(), query.sym_size(2), key.sym_size(2), seed, offset,
                    query.new_empty({0}));
}

std::tuple<Tensor, Tensor, Tensor> flash_attention_backward(const Tensor& grad, const Tensor& query, const Tensor& key,
                                                            const Tensor& value, const Tensor& output,
                                                            const Tensor& logsumexp, const Tensor& /*cum_seq_q*/,
                                                            const Tensor& /*cum_seq_k*/, int64_t /*max_q*/,
                                                            int64_t /*max_k*/, double dropout_p, bool is_causal,
                                                            const Tensor& seed, const Tensor& offset,
                                                            std::optional<double> scale) {
  Four grads = efficient_attention_backward(grad, query, key, value, {}, output, logsumexp, seed, offset, dropout_p, {},
                                            is_causal, scale);
  return {std::get<0>(grads), std::get<1>(grads), std::get<2>(grads)};
}

TORCH_LIBRARY_IMPL(aten, XLA, m) {
  m.impl("_scaled_dot_product_efficient_attention", efficient_attention);
  m.impl("_scaled_dot_product_efficient_attention_backward", efficient_attention_backward);
  m.impl("_scaled_dot_product_flash_attention", flash_attention);
  m.impl("_scaled_dot_product_flash_attention_backward", flash_attention_backward);
}

}  // namespace

Tensor as_fused_op_of_aten(const Tensor& query, const Tensor& key, const Tensor& value, Tensor mask, double dropout_p,
                           bool is_causal, double scale) {
  if (c10::isReducedFloatingType(query.scalar_type()) && !mask.defined() && value.size(3) == query.size(3) &&
      (!is_causal || query.size(2) == key.size(2)))
    return std::get<0>(at::_scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, false, scale));
  if (mask.defined() && mask.dtype() == at::kBool)
    mask = at::zeros_like(mask, query.scalar_type()).masked_fill(mask.logical_not(), -INFINITY);
  OptionalTensor bias;
  if (mask.defined()) bias = mask.expand({query.size(0), query.size(1), query.size(2), key.size(2)});
  // This op has no grouped heads in ATen, so nothing that knows it expects them.
  auto repeated = [&](const Tensor& x) {
    return x.size(1) == query.size(1)
               ? x
               : x.unsqueeze(2).expand({-1, -1, query.size(1) / x.size(1), -1, -1}).flatten(1, 2);
  };
  return std::get<0>(at::_scaled_dot_product_efficient_attention(query, repeated(key), repeated(value), bias, true,
                                                                 dropout_p, is_causal, scale));
}

bool fit_attention(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask, bool grouped) {
  auto like_query = [&](const Tensor& t) {
    return t.dtype() == query.dtype() && t.size(0) == query.size(0) && t.numel() > 0;
  };
  if (!query.is_floating_point() || !like_query(query) || !like_query(key) || !like_query(value) ||
      key.size(3) != query.size(3) || key.sizes().slice(0, 3) != value.sizes().slice(0, 3) ||
      (grouped ? query.size(1) % key.size(1) != 0 : query.size(1) != key.size(1))) {
    return false;
  }
  if (!mask.defined()) return true;
  for (int64_t dim = 0; dim < 4; ++dim) {
    if (mask.size(dim) != 1 && mask.size(dim) != (dim == 3 ? key.size(2) : query.size(dim))) return false;
  }
  return mask.dtype() == at::kBool || mask.dtype() == at::kFloat || mask.dtype() == query.dtype();
}

}  // namespace lazuli
