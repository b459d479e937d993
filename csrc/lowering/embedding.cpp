// Embedding and EmbeddingBag, with their backward ops.
#include <cmath>

#include "lowering/indexing.h"

namespace lazuli::lowering {
namespace {

Value rows_at(V table, V index) { return take_slices(table, 0, checked(index, table.size(0))); }

LOWER("embedding", rows_at);

Value table_gradient(Value rows, Value index, int64_t size, int64_t padding, bool scale_by_frequency) {
  rows = widen(rows);
  index = convert(checked(index, size), DType::I64);
  if (scale_by_frequency) {
    Value counts = add_slices(full({rows.dtype(), index.shape()}, 1), 0, index, size);
    rows = rows / unsqueeze(take_slices(counts, 0, index), index.rank());
  }
  return add_slices(rows, 0, padding < 0 ? index : where(index == padding, size, index), size);
}

LOWER("embedding_dense_backward", table_gradient);

LOWER("embedding_renorm", [](V table, Value index, double limit, double p) {
  if (p <= 0) throw Unsupported("the norm's order is not positive");
  index = wrapped(flatten(index), table.size(0));
  Value rows = widen(take_slices(table, 0, index));
  Value norm = std::isinf(p) ? amax(abs(rows), {1}, true) : pow(sum(pow(abs(rows), p), {1}, true), 1 / p);
  return scatter(table, {0}, {index},
                 convert(where(norm > limit, rows * (limit / (norm + 1e-7)), rows), table.dtype()));
});

enum Mode : uint8_t { kSum, kMean, kMax };

// The bag of each index. Padding, and whatever follows the last bag, is in the bag numbered `count`.
Value bags_of(V index, V offsets, int64_t count, int64_t padding) {
  Value bags = searchsorted(convert(offsets, DType::I64), positions(index.numel()), true) - 1;
  return where(index == padding, count, bags);
}

// The number of indices in each bag, of shape [count, 1].
Value bag_sizes(V bags, int64_t count, DType dtype) {
  return add_slices(full({dtype, {bags.numel(), 1}}, 1), 0, bags, count);
}

Value weighted_rows(V rows, const OptionalValue& weights) {
  return weights ? widen(rows) * unsqueeze(widen(*weights), 1) : widen(rows);
}

// The row of each index's bag; zeros for an index in none.
Value of_bags(V rows, V bags) { return where(unsqueeze(bags < rows.size(0), 1), take_slices(rows, 0, bags), 0); }

LOWER("_embedding_bag _embedding_bag_forward_only",
      [](V table, V index, V offsets, bool, int64_t mode, bool, const OptionalValue& weights, bool, int64_t padding) {
        if (index.rank() != 1) throw Unsupported("the indices are not a vector");
        int64_t count = result_type().shape[0];
        int64_t length = index.numel();
        Value ends = concatenate({slice(offsets, 0, 1, offsets.numel()), full({offsets.dtype(), {1}}, length)}, 0);
        check(offsets <= ends, "expected offsets that do not decrease and are at most the number of indices");
        check(slice(offsets, 0, 0, 1) == 0, "expected offsets[0] to be 0");
        Value bags = bags_of(index, offsets, count, padding);
        Value rows = weighted_rows(rows_at(table, index), weights);
        Value sizes = bag_sizes(bags, count, rows.dtype());
        Value out = add_slices(rows, 0, bags, count);
        Value chosen = full(result_type(3), 0);
        if (mode == kMean) out = out / max(sizes, 1);
        if (mode == kMax) {
          out = scatter(broadcast_to(lowest(rows.dtype()), out.shape()), {0}, {bags}, rows, maximum);
          Value places = where(rows < take_slices(out, 0, bags), length, positions(rows.shape(), 0));
          Value first = scatter(full({DType::I64, out.shape()}, length), {0}, {bags}, places, minimum);
          chosen = where(sizes > 0, take_slices(index, 0, first), -1);
          out = where(sizes > 0, out, 0);
        }
        return Values{out, bags, flatten(bag_sizes(bags, result_type(2).numel(), DType::I64)), chosen};
      });

LOWER("_embedding_bag_backward",
      [](Value grad, V index, V offsets, V, V, V chosen, int64_t size, bool scale_by_frequency, int64_t mode,
         bool /*sparse*/, const OptionalValue& weights, int64_t padding) {
        grad = widen(grad);
        if (mode == kMax) return put_along(full({grad.dtype(), result_type().shape}, 0), 0, chosen, grad, plus);
        Value bags = bags_of(index, offsets, grad.size(0), padding);
        if (mode == kMean) grad = grad / max(bag_sizes(bags, grad.size(0), grad.dtype()), 1);
        return table_gradient(weighted_rows(of_bags(grad, bags), weights), index, size, padding, scale_by_frequency);
      });

LOWER("_embedding_bag_per_sample_weights_backward", [](V grad, V table, V index, V offsets, V, int64_t,
                                                       int64_t padding) {
  return sum(widen(of_bags(grad, bags_of(index, offsets, grad.size(0), padding))) * widen(rows_at(table, index)), {1});
});

}  // namespace
}  // namespace lazuli::lowering
