// Scaled dot-product attention on [batch, heads, tokens, features], with the softmax in the opmath type.
#include "lowering/numerics.h"
#include "lowering/random.h"

namespace lazuli::lowering {
namespace {

constexpr int64_t kHeads = 1;
constexpr int64_t kRows = 2;
constexpr int64_t kColumns = 3;

// A matmul for each head, contracting `a_dim` with `b_dim`: in the dtype of `b`, with the result in its opmath type.
Value contract(V a, int64_t a_dim, V b, int64_t b_dim) {
  return wide_dot(convert(a, b.dtype()), b, {{a_dim}, {0, kHeads}}, {{b_dim}, {0, kHeads}});
}

// Grouped-query attention: repeats the heads of keys or values to match those of the query.
Value repeat_heads(V x, V query) {
  int64_t heads = query.size(kHeads);
  if (x.size(kHeads) == heads) return x;
  Ints groups{x.size(0), x.size(kHeads), heads / x.size(kHeads), x.size(kRows), x.size(kColumns)};
  return reshape(broadcast_in_dim(x, groups, {0, 1, 3, 4}), {x.size(0), heads, x.size(kRows), x.size(kColumns)});
}

// The gradient of `x`, given that of its repeated heads.
Value sum_heads(V grad, V x) {
  if (x.shape() == grad.shape()) return grad;
  Ints groups{x.size(0), x.size(kHeads), grad.size(kHeads) / x.size(kHeads), x.size(kRows), x.size(kColumns)};
  return sum(reshape(grad, groups), {2});
}

struct Attended {
  Value weights, logsumexp;
};

Attended attend(V query, V key, const OptionalValue& mask, bool is_causal, double scale) {
  // Safeguards would make a GPU store the weights twice. Only an inexact scaling needs one: if that were contracted,
  // a row's greatest score would not cancel.
  int exponent = 0;
  Override inner(target().needs_safeguards, target().needs_safeguards && std::frexp(scale, &exponent) != 0.5);
  Value scores = contract(query, kColumns, key, kColumns) * scale;
  target().needs_safeguards = false;
  Value never = lowest(scores.dtype());
  // Eager turns a boolean mask into an additive one, so NaN in a masked score still propagates.
  if (mask) scores = scores + (mask->dtype() == DType::Bool ? where(*mask, 0, never) : convert(*mask, scores.dtype()));
  if (is_causal) {
    Type pairs{DType::I32, {query.size(kRows), key.size(kRows)}};
    scores = where(iota(pairs, 1) <= iota(pairs, 0), scores, never);
  }
  Softmax softmax = Softmax::safe(scores, {kColumns});
  return {softmax.probabilities(), softmax.logsumexp()};
}

Value dropout(V x, V probability, V seed) {
  Value keep = dropout_uniform(bitcast(seed, DType::U64), {DType::F32, x.shape()}) >= convert(probability, DType::F32);
  return where(keep, x * (1 / (1 - convert(probability, x.dtype()))), 0);
}

LOWER("lazuli::scaled_dot_product_attention",
      [](V query, V key, V value, const OptionalValue& mask, bool is_causal, double scale, V dropout_p, V seed) {
        constexpr size_t kDropoutArgument = 6;
        auto [weights, logsumexp] = attend(query, repeat_heads(key, query), mask, is_causal, scale);
        if (!is_constant(kDropoutArgument)) weights = dropout(weights, dropout_p, seed);
        return Values{contract(weights, kColumns, repeat_heads(value, query), kRows),
                      reshape(logsumexp, result_type(1).shape)};
      });

// Recomputes the softmax and ignores `logsumexp`, in which a row masked by the least finite number has lost its sum.
LOWER("lazuli::scaled_dot_product_attention_backward",
      [](V grad, V query, V key, V value, const OptionalValue& mask, V /*output*/, V /*logsumexp*/, bool is_causal,
         double scale, bool mask_requires_grad, V dropout_p, V seed) {
        constexpr size_t kDropoutArgument = 10;
        auto drop = [&](V x) { return is_constant(kDropoutArgument) ? x : dropout(x, dropout_p, seed); };
        Value keys = repeat_heads(key, query);
        Value weights = attend(query, keys, mask, is_causal, scale).weights;
        Value grad_weights = drop(contract(grad, kColumns, repeat_heads(value, query), kColumns));
        Value grad_scores = softmax_backward(grad_weights, weights, {kColumns});
        Value grad_mask;
        if (mask_requires_grad) {
          Ints shared = all_dims(grad_scores);
          std::erase_if(shared, [&](int64_t dim) { return mask.value().size(dim) == grad_scores.size(dim); });
          grad_mask = sum(grad_scores, shared, true);
        }
        return Values{contract(grad_scores, kColumns, keys, kRows) * scale,
                      sum_heads(contract(grad_scores, kRows, query, kRows) * scale, key),
                      sum_heads(contract(drop(weights), kRows, grad, kRows), value), grad_mask};
      });

}  // namespace
}  // namespace lazuli::lowering
