// Attention is tiled over queries only. A block of queries is scored against all its keys at once, so unlike
// FlashAttention it needs no online softmax. Leading and trailing keys that are masked for the whole block are skipped.
#include "kernels/cpu/math/attention.h"

#include <cmath>
#include <limits>
#include <tuple>

#include "kernels/cpu/math/gemm.h"

namespace lazuli::kernels {
namespace {

constexpr int64_t kQueryBlock = 48;
constexpr float kMasked = -std::numeric_limits<float>::infinity();

/// A block of queries of one head, and the range of keys that they may attend to.
struct Block {
  int64_t batch = 0, head = 0, row = 0, rows = 0;
  int64_t first_key = 0, keys = 0;

  Matrix of(const Heads& tensor) const { return tensor.at(batch, head).slice_rows(row, rows); }
};

/// The parallel schedule. A task takes one key/value head, and every `parts`-th block of the queries that use it.
class Tasks {
 public:
  explicit Tasks(const Attention& attention)
      : attention_(attention),
        queries_(attention.query.first.rows.size),
        group_(attention.heads / attention.key_heads),
        blocks_(group_ * ceil_div(queries_, kQueryBlock)),
        key_heads_(attention.batches * attention.key_heads),
        threads_(threads_for(key_heads_ * blocks_ * kQueryBlock * attention.key.first.rows.size *
                             (attention.key.first.cols.size + attention.value.first.cols.size))),
        parts_(key_heads_ % threads_ == 0 ? 1 : std::min(blocks_, ceil_div(4 * threads_, key_heads_))) {}

  int64_t parts() const { return parts_; }
  int64_t count() const { return key_heads_ * parts_; }
  void run(const std::function<void(int64_t)>& task) const { run_tasks(count(), threads_, task); }

  Matrix key_head(const Heads& tensor, int64_t task) const { return tensor.at(batch(task), head(task)); }

  void for_each_block(int64_t task, const std::function<void(Block)>& visit) const {
    for (int64_t i = task % parts_; i < blocks_; i += parts_) {
      const int64_t row = i / group_ * kQueryBlock;
      visit({batch(task), head(task) * group_ + i % group_, row, std::min(kQueryBlock, queries_ - row)});
    }
  }

 private:
  int64_t batch(int64_t task) const { return task / parts_ / attention_.key_heads; }
  int64_t head(int64_t task) const { return task / parts_ % attention_.key_heads; }

  const Attention& attention_;
  int64_t queries_, group_, blocks_, key_heads_, threads_, parts_;
};

/// Writes the block's mask to `bias` as an additive mask.
void read_mask(const Attention& attention, const Block& block, const Matrix& bias) {
  if (!attention.boolean_mask) {
    simd().copy(block.of(attention.mask).slice_cols(0, bias.cols.size), bias);
    return;
  }
  const auto& [mask, batch_stride, head_stride] = attention.mask;
  const auto* head = static_cast<const uint8_t*>(mask.data) + block.batch * batch_stride + block.head * head_stride;
  for (int64_t i = 0; i < block.rows; ++i) {
    simd().additive_mask(head + mask.rows.offset(block.row + i), mask.cols.stride, bias.row(i), bias.cols.size);
  }
}

/// The first key that a query of the block may see, and the one after its last, unless the mask hides them.
std::pair<int64_t, int64_t> keys_seen(const Attention& attention, const Block& block, int64_t i) {
  int64_t end = attention.key.first.rows.size;
  if (attention.causal) end = std::min(end, block.row + i + 1);
  if (!attention.ranges.first) return {0, end};
  const Matrix ranges = block.of(attention.ranges);
  const int32_t* range = static_cast<const int32_t*>(ranges.data) + ranges.rows.offset(i);
  return {std::max(range[0], 0), std::min<int64_t>(range[ranges.cols.stride], end)};
}

/// Sets the block's range of keys, and returns their masked scores, which are stored in `memory`.
Matrix score(const Attention& attention, const PackedMatrix& keys, const Matrix& query, Block& block,
             const Scratch& memory) {
  constexpr int64_t kStep = PackedMatrix::kColumnStep;
  int64_t first = INT64_MAX;
  int64_t end = 0;
  for (int64_t i = 0; i < block.rows; ++i) {
    const auto [from, to] = keys_seen(attention, block, i);
    if (from < to) std::tie(first, end) = std::pair(std::min(first, from / kStep * kStep), std::max(end, to));
  }
  first = std::min(first, end);
  Matrix scores = memory.matrix(block.rows, end);
  if (attention.mask.first) {
    read_mask(attention, block, scores);
    const auto all_masked = [&](int64_t from, int64_t to) {
      for (int64_t i = 0; i < block.rows; ++i) {
        if (simd().max(scores.row(i) + from, to - from) != kMasked) return false;
      }
      return true;
    };
    while (end > 0 && all_masked((end - 1) / kStep * kStep, end)) end = (end - 1) / kStep * kStep;
    while (first + kStep < end && all_masked(first, first + kStep)) first += kStep;
  }
  block.first_key = first;
  block.keys = end - first;
  scores = scores.slice_cols(first, block.keys);
  if (block.keys == 0) return scores;
  keys.multiply(query, 0, first, {scores, attention.mask.first ? scores : Matrix{}, attention.scale});
  for (int64_t i = 0; i < block.rows; ++i) {
    const auto [from, to] = keys_seen(attention, block, i);
    std::fill_n(scores.row(i), std::clamp<int64_t>(from - first, 0, block.keys), kMasked);
    std::fill(scores.row(i) + std::clamp<int64_t>(to - first, 0, block.keys), scores.row(i) + block.keys, kMasked);
  }
  return scores;
}

void draw_dropout(const Attention& attention, const Block& block, int64_t i, float* factors) {
  const int64_t query = (block.batch * attention.heads + block.head) * attention.query.first.rows.size + block.row + i;
  const int64_t first = query * attention.key.first.rows.size + block.first_key;
  simd().dropout(attention.seed, first, attention.dropout, factors, block.keys);
}

/// Writes the gradient of a task's queries, and its partial sums of the gradients of the keys and values.
void backward_task(const Attention& attention, const AttentionGradients& gradients, const Tasks& tasks, int64_t task,
                   const Matrix& grad_key, const Matrix& grad_value) {
  const Matrix key = tasks.key_head(attention.key, task);
  const PackedMatrix keys(key);
  const PackedMatrix keys_transposed(key.transposed());
  const PackedMatrix values_transposed(tasks.key_head(attention.value, task).transposed());
  const Scratch weight_memory(kQueryBlock, key.rows.size);
  const Scratch grad_memory(kQueryBlock, key.rows.size);
  const Scratch factors(key.rows.size);
  fill(grad_key, 0);
  fill(grad_value, 0);
  tasks.for_each_block(task, [&](Block block) {
    const InputRows query(block.of(attention.query));
    const OutputRows grad_query(block.of(gradients.query));
    const Matrix weights = score(attention, keys_transposed, query.matrix(), block, weight_memory);
    const OutputRows grad_mask(block.of(gradients.scores));
    if (gradients.scores.first) fill(grad_mask.matrix(), 0);
    if (block.keys == 0) return fill(grad_query.matrix(), 0);

    const InputRows grad_output(block.of(gradients.output));
    const Matrix logsumexp = block.of(attention.logsumexp);
    const Matrix grad_scores = grad_memory.matrix(block.rows, block.keys);
    values_transposed.multiply(grad_output.matrix(), 0, block.first_key, {grad_scores});
    for (int64_t i = 0; i < block.rows; ++i) {
      float* weight = weights.row(i);
      float* grad = grad_scores.row(i);
      const float total = simd().exp(weight, *logsumexp.row(i), weight, block.keys);
      // The total is 1, except where a huge mask on the whole row has absorbed the logarithm in logsumexp.
      if (total > 0) simd().rescale(weight, 0, 1 / total, weight, block.keys);
      if (attention.dropout > 0) {
        draw_dropout(attention, block, i, factors.data());
        simd().mul(grad, 0, factors.data(), grad, block.keys);
      }
      simd().mul(grad, simd().dot(grad, weight, block.keys), weight, grad, block.keys);
      if (attention.dropout > 0) simd().mul(weight, 0, factors.data(), weight, block.keys);
    }
    if (gradients.scores.first) simd().copy(grad_scores, grad_mask.matrix().slice_cols(block.first_key, block.keys));
    const Matrix key_sums = grad_key.slice_rows(block.first_key, block.keys);
    const Matrix value_sums = grad_value.slice_rows(block.first_key, block.keys);
    keys.multiply(grad_scores, block.first_key, 0, {grad_query.matrix(), {}, attention.scale});
    PackedMatrix(query.matrix()).multiply(grad_scores.transposed(), 0, 0, {key_sums, key_sums, attention.scale});
    PackedMatrix(grad_output.matrix()).multiply(weights.transposed(), 0, 0, {value_sums, value_sums});
  });
}

}  // namespace

void attend(const Attention& attention, const Heads& outputs) {
  const Tasks tasks(attention);
  tasks.run([&](int64_t task) {
    const Matrix key = tasks.key_head(attention.key, task);
    const int64_t queries = attention.heads / attention.key_heads * attention.query.first.rows.size;
    const PackedMatrix keys_transposed(key.transposed(), queries);
    const PackedMatrix values(tasks.key_head(attention.value, task), queries);
    const Scratch memory(std::min(queries, kQueryBlock), key.rows.size);
    const Scratch factors(key.rows.size);
    tasks.for_each_block(task, [&](Block block) {
      const Matrix weights =
          score(attention, keys_transposed, InputRows(block.of(attention.query)).matrix(), block, memory);
      const Matrix logsumexp = block.of(attention.logsumexp);
      const OutputRows output(block.of(outputs));
      fill(logsumexp, 0);
      if (block.keys == 0) return fill(output.matrix(), 0);

      for (int64_t i = 0; i < block.rows; ++i) {
        float* weight = weights.row(i);
        const float largest = simd().max(weight, block.keys);
        const bool fully_masked = largest == kMasked;
        const float total = simd().exp(weight, fully_masked ? 0 : largest, weight, block.keys);
        if (fully_masked) continue;
        *logsumexp.row(i) = largest + std::log(total);
        simd().rescale(weight, 0, 1 / total, weight, block.keys);
        if (attention.dropout > 0) {
          draw_dropout(attention, block, i, factors.data());
          simd().mul(weight, 0, factors.data(), weight, block.keys);
        }
      }
      values.multiply(weights, block.first_key, 0, {output.matrix()});
    });
  });
}

void attend_backward(const Attention& attention, const AttentionGradients& gradients) {
  const Tasks tasks(attention);
  const int64_t keys = attention.key.first.rows.size;
  const int64_t key_width = attention.key.first.cols.size;
  const int64_t value_width = attention.value.first.cols.size;
  // The two gradients are summed side by side in one matrix.
  const auto sum = [&](int64_t task, const Matrix& sums) {
    backward_task(attention, gradients, tasks, task, sums.slice_cols(0, key_width),
                  sums.slice_cols(key_width, value_width));
  };
  const auto write = [&](int64_t task, const Matrix& sums) {
    simd().copy(sums.slice_cols(0, key_width), tasks.key_head(gradients.key, task));
    simd().copy(sums.slice_cols(key_width, value_width), tasks.key_head(gradients.value, task));
  };
  if (tasks.parts() == 1) {
    tasks.run([&](int64_t task) {
      const Scratch sums(keys, key_width + value_width);
      sum(task, sums.matrix());
      write(task, sums.matrix());
    });
    return;
  }
  const Scratch partials(tasks.count() * keys, key_width + value_width);
  const auto partial = [&](int64_t task) { return partials.matrix().slice_rows(task * keys, keys); };
  tasks.run([&](int64_t task) { sum(task, partial(task)); });
  tasks.run([&](int64_t task) {
    if (task % tasks.parts() != 0) return;
    for (int64_t part = 1; part < tasks.parts(); ++part) add_to(partial(task), partial(task + part));
    write(task, partial(task));
  });
}

}  // namespace lazuli::kernels
