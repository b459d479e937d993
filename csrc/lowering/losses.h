// What the lowerings of losses share.
#pragma once

#include "lowering/numerics.h"

namespace lazuli::lowering {

using Weight = const OptionalValue&;

// The values of PyTorch's `reduction` argument.
inline constexpr int64_t kNone = 0;
inline constexpr int64_t kMean = 1;

inline Value reduced(V losses, int64_t reduction, Operand total_weight) {
  if (reduction == kNone) return losses;
  Value total = sum(losses, all_dims(losses));
  return reduction == kMean ? total / total_weight : total;
}
inline Value reduced(V losses, int64_t reduction) { return reduced(losses, reduction, losses.numel()); }

}  // namespace lazuli::lowering
