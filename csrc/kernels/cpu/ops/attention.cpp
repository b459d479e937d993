// The kernels for attention.
#include "kernels/cpu/math/attention.h"

#include <string>

#include "kernels/cpu/ops/matrix_views.h"

namespace lazuli::kernels {
namespace {

Heads as_heads(const at::Tensor& tensor) {
  return {as_matrix(tensor, {2}, dim_range(3, tensor.dim())), tensor.stride(0), tensor.stride(1)};
}

Dims score_sizes(const KernelCall& call) {
  const at::Tensor query = call.tensor("query");
  return {query.size(0), query.size(1), query.size(2), call.tensor("key").size(2)};
}

bool are_ranges(const at::Tensor& mask) { return mask.defined() && mask.scalar_type() == at::kInt; }

Attention attention_of(const KernelCall& call, const at::Tensor& logsumexp) {
  const at::Tensor query = call.tensor("query");
  const at::Tensor key = call.tensor("key");
  const at::Tensor mask = call.tensor("attn_mask");
  return {
      .batches = query.size(0),
      .heads = query.size(1),
      .key_heads = key.size(1),
      .query = as_heads(query),
      .key = as_heads(key),
      .value = as_heads(call.tensor("value")),
      .logsumexp = as_heads(logsumexp),
      .mask = mask.defined() && !are_ranges(mask) ? as_heads(mask.expand(score_sizes(call))) : Heads{},
      .boolean_mask = mask.defined() && mask.scalar_type() == at::kBool,
      .ranges = are_ranges(mask) ? as_heads(mask.expand({query.size(0), query.size(1), query.size(2), 2})) : Heads{},
      .causal = call["is_causal"].toBool(),
      .scale = number(call, "scale"),
      .dropout = number(call, "dropout_p"),
      .seed = static_cast<uint64_t>(call["seed"].toInt()),
  };
}

/// Shards do not know their offsets, which dropout needs for each score and a causal mask for each query.
std::string split_attention(const KernelCall& call, std::string rule) {
  if (call["is_causal"].toBool()) std::ranges::replace(rule, 'q', '_');
  return number(call, "dropout_p") > 0 ? "" : rule;
}

bool has_attention_operands(const KernelCall& call) {
  const at::Tensor mask = call.tensor("attn_mask");
  const at::Tensor query = call.tensor("query");
  const at::Tensor key = call.tensor("key");
  const at::Tensor value = call.tensor("value");
  return are_matrix_types({query, key, value}) &&
         (are_matrix_types({mask}) || mask.scalar_type() == at::kBool || are_ranges(mask)) && query.dim() == 4 &&
         key.dim() == 4 && value.dim() == 4 && query.size(1) % key.size(1) == 0 &&
         have_sizes({key}, {query.size(0), value.size(1), value.size(2), query.size(3)}) &&
         value.size(0) == query.size(0);
}

void run_attention(const KernelCall& call) { attend(attention_of(call, call.result(1)), as_heads(call.result(0))); }
CPU_KERNEL("lazuli::scaled_dot_product_attention lazuli::ranged_attention", has_attention_operands, run_attention,
           [](const KernelCall& call) { return split_attention(call, "bhq_,bh__,bh__,bhq_->bhq_,bhq"); });

bool accepts_attention_backward(KernelCall& call) {
  if (!has_attention_operands(call)) return false;
  const at::Tensor grad = call.tensor("grad_output");
  const at::Tensor logsumexp = call.tensor("logsumexp");
  const Dims rows(call.tensor("query").sizes().slice(0, 3));
  if (!are_matrix_types({grad, logsumexp}) || logsumexp.scalar_type() != at::kFloat || !have_sizes({logsumexp}, rows) ||
      !have_sizes({grad}, joined(rows, {call.tensor("value").size(3)}))) {
    return false;
  }
  if (!call.result(3).defined()) return true;
  // A mask that needs its gradient may be broadcast along the batch, but no other dimension.
  if (call.result(3).sizes().slice(1) != at::IntArrayRef(score_sizes(call)).slice(1)) return false;
  request_layout(call, row_major, {}, {3});
  return true;
}
void run_attention_backward(const KernelCall& call) {
  const Attention attention = attention_of(call, call.tensor("logsumexp"));
  const at::Tensor& grad_mask = call.result(3);
  const bool shared = grad_mask.defined() && grad_mask.size(0) < attention.batches;
  const Scratch partials(shared ? attention.batches : 0, shared ? grad_mask.numel() : 0);
  Heads grad_scores = grad_mask.defined() ? as_heads(grad_mask) : Heads{};
  if (shared) {
    const int64_t keys = grad_mask.size(3);
    const int64_t queries = grad_mask.size(2);
    grad_scores = {float_matrix(partials.data(), queries, keys, keys), partials.matrix().rows.stride, queries * keys};
  }
  attend_backward(attention, {as_heads(call.tensor("grad_output")), as_heads(call.result(0)), as_heads(call.result(1)),
                              as_heads(call.result(2)), grad_scores});
  if (shared) sum_columns(partials.matrix(), as_row(grad_mask));
}
CPU_KERNEL("lazuli::scaled_dot_product_attention_backward lazuli::ranged_attention_backward",
           accepts_attention_backward, run_attention_backward, [](const KernelCall& call) {
             return split_attention(call, "bhq_,bhq_,bh__,bh__,bhq_,bhq_,bhq->bhq_,bh__,bh__,bhq_");
           });

}  // namespace
}  // namespace lazuli::kernels
