// Makes the graph's kind of kernel, which sees addresses, out of one that sees tensors.
#pragma once

#include "device/kernel.h"
#include "graph/settings.h"

namespace lazuli {

/// Whose threads do a kernel's work. With XLA's, each ATen call in the kernel uses one thread.
enum class Threads : uint8_t { OfXla, OfAten };

std::shared_ptr<const graph::Kernel> adapt_kernel(TensorKernel kernel, Threads threads);

/// Copies what a kernel returned into the call's results. Throws if their number, shapes or dtypes are wrong.
void deliver(const std::string& kernel, const std::vector<at::Tensor>& returned, const KernelCall& call);

}  // namespace lazuli
