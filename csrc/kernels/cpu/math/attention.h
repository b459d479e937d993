// Scaled dot-product attention and its gradients, in memory linear in the number of tokens.
#pragma once

#include "kernels/cpu/math/blocking.h"

namespace lazuli::kernels {

/// A strided view of a tensor [batch, head, row, column]. `first` is the matrix of batch 0 and head 0.
struct Heads {
  Matrix first;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;

  Matrix at(int64_t batch, int64_t head) const { return first.shifted(batch * batch_stride + head * head_stride); }
};

struct Attention {
  int64_t batches, heads, key_heads;
  Heads query, key, value;
  Heads logsumexp;    ///< One column of floats.
  Heads mask;         ///< [queries, keys], or absent. It is added to the scores, unless `boolean_mask` says otherwise.
  bool boolean_mask;  ///< The mask's elements are bytes, zero where attention is forbidden.
  /// Instead of a mask: [queries, 2] of int32, for each query's first key and the one after its last. Or absent.
  Heads ranges;
  bool causal;
  float scale;
  float dropout;
  uint64_t seed;
};

struct AttentionGradients {
  Heads output, query, key, value;
  Heads scores;  ///< Absent, unless the mask needs its gradient.
};

/// Writes the output and the logsumexp, both 0 for a query that may attend to nothing.
void attend(const Attention& attention, const Heads& outputs);

/// Given the gradient of the output, writes the others.
void attend_backward(const Attention& attention, const AttentionGradients& gradients);

}  // namespace lazuli::kernels
