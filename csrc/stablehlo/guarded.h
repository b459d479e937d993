// A write that may have to be skipped at run time.
#pragma once

#include "stablehlo/builder.h"

namespace lazuli::hlo {

/// `where(enabled, updated, old)`, for a bool scalar. If the ops after the current block's first `earlier_ops` made
/// `updated` by replacing a part of `old`, the choice is made for that part alone, so that the update stays in place.
Value guarded(const Value& enabled, const Value& updated, const Value& old, size_t earlier_ops);

}  // namespace lazuli::hlo
