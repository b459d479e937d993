// XLA's compilers change values in four ways that no option turns off. This pass prevents them. It runs just before
// the compile, so that exports get it too and printed graphs stay plain.
//
// - LLVM contracts a multiply and an add into an FMA, and may do so for one use of a product and not for another.
// - The algebraic simplifier rewrites pairs of ops, such as `log(exp(x))` and `x * mask`, and so drops NaN and inf.
// - LLVM makes 0 / 0 zero where one condition selects both zeros, as in a mean loss whose targets are all ignored.
// - An in-place `dynamic_update_slice` may be fused with the ops that make its update, which then read their output.
//
// Against the first two, an op that starts such a pair has 0.0 subtracted from its result, from behind an optimization
// barrier, if any arithmetic reads it. That changes no value, and an FMA with it is just the rounded product. Against
// the third, so has a divisor that is no constant. Against the fourth, the update goes through a barrier.
#pragma once

#include "stablehlo/module.h"

namespace lazuli::hlo {

void add_safeguards(Module& module);

}  // namespace lazuli::hlo
