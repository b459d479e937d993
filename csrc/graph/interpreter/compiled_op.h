// An op's lowering defines it, and ATen is only the interpreter's fast way to the same result. Where ATen has no way,
// the op runs as a compiled program of its own: for collectives, for random draws, for dtypes that its kernel lacks,
// and for bad data, so that both tiers draw the same bits and raise the same errors.
#pragma once

#include "graph/aten/aten_call.h"

namespace lazuli::graph {

/// Waits for the run, and throws the error of the first check that fails. The results are on `device`.
Tensors run_compiled_op(const SignaturePtr& signature, const Tensors& operands, c10::Device device);
/// Whether the platform's compiler accepts the op's definition.
bool can_compile(const Signature& signature);

}  // namespace lazuli::graph
