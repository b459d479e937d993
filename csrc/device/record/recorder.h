// One boxed kernel serves every op: it finds the call's plan, records a node, and wraps its results in tensors.
#pragma once

#include "device/record/op_plan.h"

namespace lazuli {

/// Replaces the op's arguments, on top of the stack, with its returns.
void record_call(const Operator& op, Stack& stack);
/// The same for an op that writes to its arguments.
void record_mutation(const Operator& op, Stack& stack);

/// Records a functional op, and returns its results with no tensors around them. Nothing if it has no lowering for
/// these arguments, which must be on the device.
std::optional<std::pair<OpPlanPtr, graph::Arrays>> record_lowered(const Operator& op, Arguments arguments);
/// In eager mode, runs what has been recorded.
void run_if_eager();

/// Records a call by a plan whose operands are ready, and returns the results, with undefined tensors for None.
c10::SmallVector<at::Tensor, 3> record_plan(const OpPlanPtr& plan, graph::Arrays operands);

/// Registers the recorder for ATen's ops. It must run after the kernels that serve single ops have been registered.
void register_recorder();
/// Registers it for a user's op, whose kernel for all devices would bypass the backend's fallback and lose its name.
void record_custom_op(const std::string& space, const std::string& name);

}  // namespace lazuli
