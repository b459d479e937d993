// Running sums, for the families that build on them.
#pragma once

#include "lowering/lowering.h"

namespace lazuli::lowering {

/// Each element plus all before it along `dim`.
Value running_sum(const Value& x, int64_t dim);

}  // namespace lazuli::lowering
