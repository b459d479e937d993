// Ordering along the last dimension, for the families that build on it. NaN is greater than every number.
#pragma once

#include "lowering/lowering.h"

namespace lazuli::lowering {

/// The int64 indices of the elements in order. Equal elements keep theirs.
Value sorted_order(const Value& x, bool descending = false);
/// The first `k` of `sorted_order`.
Value first_in_order(const Value& x, int64_t k, bool descending);
/// How many elements of `sorted` are less than each of `values`, or with `right`, not greater. Both have one rank.
Value count_before(const Value& sorted, const Value& values, bool right);

}  // namespace lazuli::lowering
