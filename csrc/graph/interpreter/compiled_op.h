// An op's lowering defines it, and ATen is only the interpreter's fast way to the same result. Where ATen has no way,
// the op runs as a compiled program of its own: for random draws, for dtypes that the CPU kernel lacks, and for bad
// data, so that both tiers draw the same bits and raise the same errors.
#pragma once

#include "graph/aten/aten_call.h"

namespace lazuli::graph {

/// Throws the error of the first check that fails.
Tensors run_compiled_op(const SignaturePtr& signature, const Tensors& operands);
/// Whether the platform's compiler accepts the op's definition.
bool can_compile(const Signature& signature);

}  // namespace lazuli::graph
