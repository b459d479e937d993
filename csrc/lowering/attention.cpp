// Scaled dot-product attention on [batch, heads, tokens, features], with the softmax in the opmath type.
// Large scores are computed for a chunk of queries at a time, so that memory is linear in the tokens.
#include "lowering/chunk_sizes.h"
#include "lowering/chunks.h"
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

Attended attend(const Chunk& chunk, V query, V key, const OptionalValue& mask, bool is_causal, double scale) {
  // Safeguards would make a GPU store the weights twice. Only an inexact scaling needs one: if that were contracted,
  // a row's greatest score would not cancel.
  int exponent = 0;
  Override inner(target().needs_safeguards, target().needs_safeguards && std::frexp(scale, &exponent) != 0.5);
  Value scores = contract(query, kColumns, key, kColumns) * scale;
  target().needs_safeguards = false;
  Value never = lowest(scores.dtype());
  // Eager turns a boolean mask into an additive one, so NaN in a masked score still propagates.
  if (mask) {
    Value bias = chunk.of(*mask, kRows);
    if (bias.dtype() == DType::I32) {  // Ranges of keys.
      Value position = iota({DType::I32, {1, key.size(kRows)}}, 1);
      bias = (position >= slice(bias, kColumns, 0, 1)) & (position < slice(bias, kColumns, 1, 2));
    }
    scores = scores + (bias.dtype() == DType::Bool ? where(bias, 0, never) : convert(bias, scores.dtype()));
  }
  if (is_causal) {
    Type pairs{DType::I32, {query.size(kRows), key.size(kRows)}};
    scores = where(iota(pairs, 1) <= chunk.among_all(iota(pairs, 0)), scores, never);
  }
  Softmax softmax = Softmax::safe(scores, {kColumns});
  return {softmax.probabilities(), softmax.logsumexp()};
}

Value dropout(const Chunk& chunk, V x, V probability, V seed) {
  Value keep =
      dropout_uniform(bitcast(seed, DType::U64), {DType::F32, x.shape()}, &chunk) >= convert(probability, DType::F32);
  return where(keep, x * (1 / (1 - convert(probability, x.dtype()))), 0);
}

Values fold_queries(V query, V key, const Types& state,
                    const std::function<Values(const Chunk&, const Values&)>& step) {
  int64_t queries = query.size(kRows);
  return fold_chunks(queries, queries_per_chunk(queries, query.size(0) * query.size(kHeads) * key.size(kRows)), state,
                     step);
}

LOWER("lazuli::scaled_dot_product_attention lazuli::ranged_attention",
      [](V query, V key, V value, const OptionalValue& mask, bool is_causal, double scale, V dropout_p, V seed) {
        constexpr size_t kDropoutArgument = 6;
        Value keys = repeat_heads(key, query);
        Value values = repeat_heads(value, query);
        return fold_queries(query, key, {result_type(0), result_type(1)}, [&](const Chunk& chunk, const Values& all) {
          auto [weights, logsumexp] = attend(chunk, chunk.of(query, kRows), keys, mask, is_causal, scale);
          if (!is_constant(kDropoutArgument)) weights = dropout(chunk, weights, dropout_p, seed);
          return Values{chunk.put(all[0], contract(weights, kColumns, values, kRows), kRows),
                        chunk.put(all[1], reshape(logsumexp, pick(logsumexp.shape(), {0, kHeads, kRows})), kRows)};
        });
      });

// `total` is the gradient of the mask so far.
Value add_to_mask(const Chunk& chunk, V total, V grad_scores) {
  Ints shared = all_dims(total);
  std::erase_if(shared, [&](int64_t dim) { return total.size(dim) != 1; });
  if (total.size(kRows) != 1) return chunk.put(total, sum(grad_scores, shared, true), kRows);
  return chunk.add(total, sum(chunk.unless_repeated(grad_scores, kRows), shared, true));
}

// Recomputes the softmax and ignores `logsumexp`, in which a row masked by the least finite number has lost its sum.
LOWER("lazuli::scaled_dot_product_attention_backward lazuli::ranged_attention_backward",
      [](V grad, V query, V key, V value, const OptionalValue& mask, V /*output*/, V /*logsumexp*/, bool is_causal,
         double scale, bool mask_requires_grad, V dropout_p, V seed) {
        constexpr size_t kDropoutArgument = 10;
        Value keys = repeat_heads(key, query);
        Value values = repeat_heads(value, query);
        DType wide = opmath_dtype(query.dtype());
        Types state{query.type(),
                    {wide, key.shape()},
                    {wide, value.shape()},
                    {wide, mask_requires_grad ? mask.value().shape() : Ints()}};
        return fold_queries(query, key, state, [&](const Chunk& chunk, const Values& all) {
          auto drop = [&](V x) { return is_constant(kDropoutArgument) ? x : dropout(chunk, x, dropout_p, seed); };
          auto over_queries = [&](V a, V b) { return contract(chunk.unless_repeated(a, kRows), kRows, b, kRows); };
          Value queries = chunk.of(query, kRows);
          Value grads = chunk.of(grad, kRows);
          Value weights = attend(chunk, queries, keys, mask, is_causal, scale).weights;
          Value grad_scores = softmax_backward(drop(contract(grads, kColumns, values, kColumns)), weights, {kColumns});
          return Values{chunk.put(all[0], contract(grad_scores, kColumns, keys, kRows) * scale, kRows),
                        chunk.add(all[1], sum_heads(over_queries(grad_scores, queries) * scale, key)),
                        chunk.add(all[2], sum_heads(over_queries(drop(weights), grads), value)),
                        mask_requires_grad ? add_to_mask(chunk, all[3], grad_scores) : all[3]};
        });
      });

}  // namespace
}  // namespace lazuli::lowering
