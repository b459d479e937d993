// Calls of a function recorded in a capture. As a user's composite, it stays one named instruction.
#pragma once

#include <map>

#include "device/record/capture.h"

namespace lazuli {

using Attributes = std::vector<std::pair<std::string, graph::Attribute>>;

/// Records one composite on `operands`. Its decomposition is what the capture holds from `arguments` to `outputs`.
Tensors record_composite(const Capture& capture, const std::string& name, int64_t version, const Attributes& attributes,
                         bool narrow_attributes, const Tensors& arguments, const Tensors& outputs, const Checks& checks,
                         const Tensors& operands);
/// Records those ops themselves. `new_keys` replaces some of the random keys that were recorded.
Tensors record_inline(const Capture& capture, const Tensors& arguments, const Tensors& outputs, const Checks& checks,
                      const Tensors& operands, const std::map<int64_t, int64_t>& new_keys);
/// Equal for functions that compute the same from their arguments, but for the random numbers that they draw. It names
/// the arrays that they use from outside by address, so it holds while the outputs live.
std::string identity_of(const Capture& capture, const Tensors& arguments, const Tensors& outputs, const Checks& checks);

/// Cuts the outputs' autograd graph where it leads to tensors from outside the capture that are not `arguments`. For
/// each, it returns a leaf that receives the gradient inside, and a tensor that passes a gradient on outside.
std::vector<std::pair<at::Tensor, at::Tensor>> cut_gradients(const Capture& capture, const Tensors& arguments,
                                                             const Tensors& outputs);

}  // namespace lazuli
