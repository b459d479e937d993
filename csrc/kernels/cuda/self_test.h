// What a library of NVIDIA's computes depends on its version and on the GPU, so a kernel that relies on one is first
// compared with its decomposition on the device.
#pragma once

#include "lowering/lowering.h"

namespace lazuli::kernels {

/// Compiles and runs the ops that `agrees` emits, and returns its result, a bool scalar. A failure to compile is false.
bool passes_self_test(const std::function<hlo::Value()>& agrees);

/// Uniform in [-2, 2), and the same in every run.
hlo::Value test_data(const hlo::Type& type, uint64_t seed);

}  // namespace lazuli::kernels
