// A dispatch mode or a subclass goes by ATen's names: selective checkpointing, the FLOP counter, DTensor. So it is
// shown the fused op that CUDA would choose, whose kernel for this device is our whole op.
#pragma once

#include <ATen/core/Tensor.h>

namespace lazuli {

/// The operands have four dimensions, and fit the whole op. The mask may be undefined.
at::Tensor as_fused_op_of_aten(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value, at::Tensor mask,
                               double dropout_p, bool is_causal, double scale);

/// Whether operands of four dimensions fit the whole op.
bool fit_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value, const at::Tensor& mask,
                   bool grouped);

}  // namespace lazuli
