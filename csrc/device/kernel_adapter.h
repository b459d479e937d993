// Makes the graph's kind of kernel, which sees addresses, out of one that sees tensors.
#pragma once

#include "device/kernel.h"
#include "device/recipe.h"
#include "graph/settings.h"

namespace lazuli {

/// Whose threads do a kernel's work. With XLA's, each ATen call in the kernel uses one thread.
enum class Threads : uint8_t { OfXla, OfAten };

std::shared_ptr<const graph::Kernel> adapt_kernel(TensorKernel kernel, Threads threads);

/// A CPU tensor that views this memory.
at::Tensor tensor_over(void* data, const Geometry& geometry);
/// The op's arguments around these operands. A number whose operand has no data keeps the value first seen.
Stack arguments_around(const Recipe& recipe, const std::vector<at::Tensor>& operands);

/// Copies what a kernel returned into its results. Throws if their number, shapes or dtypes are wrong.
void deliver(const std::string& kernel, const std::vector<at::Tensor>& returned,
             const std::vector<at::Tensor>& results);

}  // namespace lazuli
