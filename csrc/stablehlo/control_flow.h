// Branches and loops. Their functions may use values from outside.
#pragma once

#include "stablehlo/builder.h"

namespace lazuli::hlo {

/// `condition` is a bool scalar, and both branches return values of the types `results`.
Values if_else(const Value& condition, const Types& results, const std::function<Values()>& if_true,
               const std::function<Values()>& if_false);

/// `while (condition(state)) state = body(state)`
Values while_loop(const Values& state, const std::function<Value(const Values&)>& condition,
                  const std::function<Values(const Values&)>& body);

/// `for (k = 0; k < count; ++k) state = step(k, state)`, where `k` is an int32 scalar.
Values repeat(int64_t count, Values state, const std::function<Values(const Value&, const Values&)>& step);

/// Row `index` of `x`, without the first dimension, and `x` with another such row.
Value row_at(const Value& x, const Value& index);
Value with_row(const Value& x, const Value& index, const Value& row);

/// A scan. `step` gets the index, an int64 scalar, and the carry followed by that row of each of `xs`. It returns the
/// next carry, followed by that row of each of the `stacked` results. So does this, with those results whole.
Values for_each_row(int64_t length, bool reverse, const Values& carry, const Values& xs, const Types& stacked,
                    const std::function<Values(const Value&, const Values&)>& step);

}  // namespace lazuli::hlo
