// How the interpreter runs attention where no kernel of ours does. On an accelerator that is one of ATen's fused ops,
// which store no scores. Those cannot repeat our dropout, and lose a row that an additive mask makes very negative.
#include <ATen/ops/_scaled_dot_product_efficient_attention.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/where.h>
#include <c10/util/Synchronized.h>

#include "device/ops/whole_op.h"
#include "graph/diagnostics/metrics.h"
#include "kernels/cpu/ops/dropout.h"
#include "lowering/chunk_sizes.h"

namespace lazuli {
namespace {

using at::Tensor;

constexpr double kNever = -std::numeric_limits<double>::infinity();

// For grouped-query attention: the heads of keys or values, repeated to match the query's.
Tensor repeat_heads(const Tensor& x, const Tensor& query) {
  return x.unsqueeze(2).expand({-1, -1, query.size(1) / x.size(1), -1, -1}).flatten(1, 2);
}

Tensor sum_heads(const Tensor& repeated, const Tensor& key) {
  return repeated.size(1) == key.size(1) ? repeated : widened(repeated).unflatten(1, {key.size(1), -1}).sum(2);
}

// Some of the queries, whose scores are held together.
struct QueryChunk {
  /// Its rows of `x`, unless that broadcasts.
  Tensor of(const Tensor& x) const { return x.size(2) == 1 ? x : x.narrow(2, first, count); }

  int64_t first, count, queries;
};

std::vector<QueryChunk> chunks_of(const Tensor& query, const Tensor& key) {
  int64_t queries = query.size(2);
  int64_t step = lowering::queries_per_chunk(queries, query.size(0) * query.size(1) * key.size(2));
  std::vector<QueryChunk> chunks;
  for (int64_t first = 0; first < queries; first += step)
    chunks.push_back({first, std::min(step, queries - first), queries});
  return chunks;
}

// The softmax of the scores, which is zero in a row that is all masked, and their logsumexp.
std::pair<Tensor, Tensor> attention_weights(QueryChunk chunk, const Tensor& query, const Tensor& keys,
                                            const OptionalTensor& mask, bool is_causal, double scale) {
  Tensor scores = widened(chunk.of(query)).matmul(keys.mT()).mul_(scale);
  if (is_present(mask))
    scores.add_(mask->dtype() == at::kBool ? at::where(chunk.of(*mask), 0.0, kNever) : chunk.of(*mask));
  if (is_causal)
    scores.masked_fill_(at::ones(scores.sizes().slice(2), scores.options().dtype(at::kBool)).triu_(1 + chunk.first),
                        kNever);
  Tensor shift = scores.amax(3, true);
  Tensor all_masked = shift.eq(kNever);
  Tensor total = scores.sub_(shift.masked_fill_(all_masked, 0)).exp_().sum(3, true).masked_fill_(all_masked, 1);
  return {scores.div_(total), total.log().add_(shift).squeeze(3)};
}

Tensor dropped(QueryChunk chunk, const Tensor& weights, double p, int64_t seed) {
  if (p == 0) return weights;
  int64_t keys = weights.size(3);
  kernels::PlaneRange part{chunk.queries * keys, chunk.first * keys, chunk.count * keys};
  return weights.mul(kernels::dropout_mask(weights, p, seed, part)).mul_(1 / (1 - p));
}

std::tuple<Tensor, Tensor> plain_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                           const OptionalTensor& mask, bool is_causal, double scale, double dropout_p,
                                           int64_t seed) {
  Tensor keys = repeat_heads(widened(key), query);
  Tensor values = repeat_heads(widened(value), query);
  Tensor outputs = values.new_empty({query.size(0), query.size(1), query.size(2), value.size(3)});
  Tensor sums = values.new_empty(query.sizes().slice(0, 3));
  for (QueryChunk chunk : chunks_of(query, key)) {
    auto [weights, logsumexp] = attention_weights(chunk, query, keys, mask, is_causal, scale);
    chunk.of(outputs).copy_(dropped(chunk, weights, dropout_p, seed).matmul(values));
    chunk.of(sums).copy_(logsumexp);
  }
  return {outputs, sums};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> plain_attention_backward(
    const Tensor& grad, const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& mask,
    const Tensor& /*output*/, const Tensor& /*logsumexp*/, bool is_causal, double scale, bool mask_requires_grad,
    double dropout_p, int64_t seed) {
  Tensor keys = repeat_heads(widened(key), query);
  Tensor values = repeat_heads(widened(value), query);
  Tensor grad_query = keys.new_empty(query.sizes());
  Tensor grad_keys;
  Tensor grad_values;
  Tensor grad_mask = mask_requires_grad ? keys.new_zeros(mask->sizes()) : Tensor();
  auto add = [](Tensor& total, const Tensor& part) { total = total.defined() ? total.add_(part) : part; };
  for (QueryChunk chunk : chunks_of(query, key)) {
    Tensor grads = widened(chunk.of(grad));
    Tensor weights = attention_weights(chunk, query, keys, mask, is_causal, scale).first;
    Tensor grad_scores = dropped(chunk, grads.matmul(values.mT()), dropout_p, seed);
    grad_scores.sub_(grad_scores.mul(weights).sum(3, true)).mul_(weights);
    chunk.of(grad_query).copy_(grad_scores.matmul(keys));
    add(grad_keys, grad_scores.mT().matmul(widened(chunk.of(query))));
    add(grad_values, dropped(chunk, weights, dropout_p, seed).mT().matmul(grads));
    if (mask_requires_grad) chunk.of(grad_mask).add_(grad_scores.sum_to_size(chunk.of(grad_mask).sizes()));
  }
  return {grad_query.mul_(scale), sum_heads(grad_keys.mul_(scale), key), sum_heads(grad_values, key), grad_mask};
}

int64_t rounded_up(int64_t size, int64_t multiple) { return (size + multiple - 1) / multiple * multiple; }

// The operands as ATen's fused ops take them.
struct FusedOperands {
  FusedOperands(const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& mask)
      : q(query.contiguous()), k(repeat_heads(key, query).contiguous()), v(repeat_heads(value, query).contiguous()) {
    if (!is_present(mask)) return;
    constexpr int64_t kAlignment = 16;  // Of the rows of the bias, on CUDA.
    bias = q.new_full({mask->size(0), mask->size(1), q.size(2), rounded_up(k.size(2), kAlignment)}, kNever)
               .narrow(3, 0, k.size(2))
               .masked_fill_(*mask, 0)
               .expand({q.size(0), q.size(1), -1, -1});
  }

  Tensor q, k, v;
  OptionalTensor bias;
};

std::tuple<Tensor, Tensor> fused_attention(const FusedOperands& x, bool is_causal, double scale) {
  if (x.q.is_cpu()) return at::_scaled_dot_product_flash_attention_for_cpu(x.q, x.k, x.v, 0, is_causal, x.bias, scale);
  auto results = at::_scaled_dot_product_efficient_attention(x.q, x.k, x.v, x.bias, true, 0, is_causal, scale);
  Tensor logsumexp = std::get<1>(results).narrow(2, 0, x.q.size(2));
  return {std::get<0>(results), logsumexp.masked_fill(logsumexp.isinf(), 0)};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> fused_attention_backward(const Tensor& grad, const FusedOperands& x,
                                                                    const Tensor& output, const Tensor& logsumexp,
                                                                    bool is_causal, double scale) {
  if (x.q.is_cpu()) {
    return std::tuple_cat(at::_scaled_dot_product_flash_attention_for_cpu_backward(
                              grad, x.q, x.k, x.v, output.contiguous(), logsumexp, 0, is_causal, x.bias, scale),
                          std::tuple(Tensor()));
  }
  constexpr int64_t kRowsInBlock = 32;
  auto tokens_first = [](const Tensor& y) { return y.transpose(1, 2).contiguous().transpose(1, 2); };
  Tensor padded = at::constant_pad_nd(logsumexp, {0, rounded_up(x.q.size(2), kRowsInBlock) - x.q.size(2)}, -kNever);
  Tensor no_seed = at::ones({}, at::kLong);
  return at::_scaled_dot_product_efficient_attention_backward(
      tokens_first(grad), x.q, x.k, x.v, x.bias.value_or(Tensor()), tokens_first(output), padded.contiguous(), no_seed,
      no_seed, 0, {true, true, true, false}, is_causal, scale);
}

// Causal, and then with a mask that hides all of one row.
bool fused_attention_is_right(const at::TensorOptions& options) {
  constexpr int64_t kTokens = 41;
  auto data = [&](int64_t seed) {
    return at::arange(2 * kTokens * 16, options.dtype(at::kFloat))
        .mul_(seed)
        .sin_()
        .view({1, 2, kTokens, 16})
        .to(options);
  };
  auto is_close = [&](const Tensor& a, const Tensor& b) {
    double tolerance = options.dtype() == at::kFloat ? 1e-3 : 5e-2;
    return widened(a).allclose(widened(b), tolerance, tolerance);
  };
  Tensor mask = at::ones({1, 1, kTokens, kTokens}, options.dtype(at::kBool)).tril_(-1);
  return std::ranges::all_of(std::array{OptionalTensor(), OptionalTensor(mask)}, [&](const OptionalTensor& given) {
    FusedOperands x(data(1), data(2), data(3), given);
    auto [output, logsumexp] = fused_attention(x, !given, 0.3);
    auto [expected, expected_sum] = plain_attention(x.q, x.k, x.v, given, !given, 0.3, 0, 0);
    auto got = fused_attention_backward(data(4), x, output, expected_sum, !given, 0.3);
    auto wanted = plain_attention_backward(data(4), x.q, x.k, x.v, given, {}, {}, !given, 0.3, false, 0, 0);
    return is_close(output, expected) && is_close(logsumexp, expected_sum) &&
           is_close(std::get<0>(got), std::get<0>(wanted)) && is_close(std::get<1>(got), std::get<1>(wanted)) &&
           is_close(std::get<2>(got), std::get<2>(wanted));
  });
}

bool can_fuse(const Tensor& query, const Tensor& value, const OptionalTensor& mask, double dropout_p) {
  if (!runtime::target().is_accelerator || !(query.is_cpu() || query.is_cuda()) || dropout_p != 0 ||
      (is_present(mask) && mask->dtype() != at::kBool) || query.dtype() == at::kDouble || query.itemsize() == 1 ||
      query.size(3) % 8 != 0 || value.size(3) != query.size(3))
    return false;
  static auto& passed = *new c10::Synchronized<std::map<std::pair<c10::DeviceType, at::ScalarType>, bool>>;
  return passed.withLock([&](auto& known) {
    auto [entry, is_new] = known.try_emplace({query.device().type(), query.scalar_type()}, false);
    try {
      if (is_new) entry->second = fused_attention_is_right(query.options());
    } catch (const c10::Error&) {
      entry->second = false;
    }
    if (is_new && !entry->second) graph::count("FailedKernelSelfTest");
    return entry->second;
  });
}

std::tuple<Tensor, Tensor> attention_in_aten(const Tensor& query, const Tensor& key, const Tensor& value,
                                             const OptionalTensor& mask, bool is_causal, double scale, double dropout_p,
                                             int64_t seed) {
  if (can_fuse(query, value, mask, dropout_p)) return fused_attention({query, key, value, mask}, is_causal, scale);
  return plain_attention(query, key, value, mask, is_causal, scale, dropout_p, seed);
}

std::tuple<Tensor, Tensor, Tensor, Tensor> attention_backward_in_aten(const Tensor& grad, const Tensor& query,
                                                                      const Tensor& key, const Tensor& value,
                                                                      const OptionalTensor& mask, const Tensor& output,
                                                                      const Tensor& logsumexp, bool is_causal,
                                                                      double scale, bool mask_requires_grad,
                                                                      double dropout_p, int64_t seed) {
  if (!can_fuse(query, value, mask, dropout_p)) {
    return plain_attention_backward(grad, query, key, value, mask, output, logsumexp, is_causal, scale,
                                    mask_requires_grad, dropout_p, seed);
  }
  auto grads = fused_attention_backward(grad, {query, key, value, mask}, output, logsumexp, is_causal, scale);
  return {std::get<0>(grads), sum_heads(std::get<1>(grads), key), sum_heads(std::get<2>(grads), key), Tensor()};
}

TORCH_LIBRARY_IMPL(lazuli, CPU, m) {
  m.impl("scaled_dot_product_attention", attention_in_aten);
  m.impl("scaled_dot_product_attention_backward", attention_backward_in_aten);
}

}  // namespace
}  // namespace lazuli
