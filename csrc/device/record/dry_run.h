// A dry run calls an op's CPU kernel on dummy tensors, to learn whether eager would refuse the call.
#pragma once

#include "device/record/operators.h"

namespace lazuli {

using MakeDummy = std::function<at::Tensor(const at::Tensor&)>;

/// The arguments for a call on another device, with `make_dummy(tensor)` for each tensor.
Stack moved_to(const Operator& op, Arguments arguments, c10::DeviceType device, const MakeDummy& make_dummy);

bool can_dry_run(const Operator& op);
/// The op's returns. Throws what eager would throw: if the kernel refuses the dummies, the real data decides.
Stack dry_run(const Operator& op, Arguments arguments);
/// The same, or nothing if the kernel refuses the dummies or wants a larger block of memory.
std::optional<Stack> dry_run_if_small(const Operator& op, Arguments arguments, size_t most_bytes);

// These two throw only NotImplementedError.

bool runs_on_dummies(const Operator& op, Arguments arguments);
/// Whether the kernel gets as far as its first allocation, where it is stopped. That costs the same at any size.
bool passes_first_checks(const Operator& op, Arguments arguments);

/// Throws if eager would run `op`'s functional form on `functional_arguments`, but refuse to write where `op` does.
void dry_run_mutation(const Operator& op, Arguments arguments, Arguments functional_arguments);

}  // namespace lazuli
