// Collectives between processes, as ops of the graph. Every one that a process records runs, in the order of recording.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include "stablehlo/type.h"

namespace lazuli {

/// Records `lazuli::<name>` among the ranks in `group`, of `world` in all. `options` are the op's own arguments.
at::Tensor record_collective(const std::string& name, const at::Tensor& tensor, const hlo::Ints& group, int64_t world,
                             const std::vector<c10::IValue>& options);

}  // namespace lazuli
