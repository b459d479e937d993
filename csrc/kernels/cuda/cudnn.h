// cuDNN's flash attention, which XLA's GPU compiler knows as the custom calls `__cudnn$fmha...`.
#pragma once

#include "lowering/lowering.h"

namespace lazuli::kernels::cudnn {

/// All are [batch, heads, tokens, features], of bfloat16 or float16. Keys and values may have fewer heads.
struct Attention {
  hlo::Value query, key, value;
  /// Added to the scores, if it is defined: [batch or 1, heads or 1, queries, keys], in the query's dtype.
  hlo::Value bias;
  bool is_causal;
  double scale;
  /// Whether the tensors are stored with the tokens outside the heads, as after `view(b, t, h, d).transpose(1, 2)`.
  bool tokens_first;
};

/// The output, and each row's logsumexp in float32.
hlo::Values forward(const Attention& attention);
/// The gradients of the query, the key and the value.
hlo::Values backward(const Attention& attention, lowering::V grad, lowering::V output, lowering::V logsumexp);

}  // namespace lazuli::kernels::cudnn
