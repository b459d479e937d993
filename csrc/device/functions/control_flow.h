// Branches and loops: functions recorded in a capture become the bodies of one instruction.
#pragma once

#include "device/record/capture.h"

namespace lazuli {

/// Records the instruction on `operands`. Each of its bodies is what the capture holds from `arguments` to one list of
/// `outputs`, with its `checks` if there are any. The caller has made sure that their types agree.
Tensors record_control_flow(const Capture& capture, graph::ControlFlow flow, const Tensors& arguments,
                            const std::vector<Tensors>& outputs, const std::vector<Checks>& checks,
                            const Tensors& operands);

/// What the gradient of a loop's body, from `incoming` to `gradients`, needs of each iteration of the forward loop.
/// What is the same in all iterations is left out, and so is computed again.
Tensors residuals_of(const Capture& forward, const Capture& backward, const Tensors& incoming,
                     const Tensors& gradients);

}  // namespace lazuli
