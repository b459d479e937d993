// The device has no sparse or quantized tensors. The embeddings' sparse gradients are dense.
#include <ATen/ops/embedding_dense_backward.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "config/callbacks.h"
#include "device/ops/whole_op.h"
#include "device/record/recorder.h"
#include "graph/aten/clean_state.h"

namespace lazuli {
namespace {

// A dense gradient does not say which rows a sparse one would have had.
void note_rows(const at::Tensor& indices, int64_t padding) {
  auto node = torch::autograd::get_current_node();
  if (!node || node->next_edges().empty() || graph::ActiveScope::current()) return;
  if (const auto* leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(node->next_edge(0).function.get())) {
    CleanState clean;
    callbacks().note_sparse_rows(leaf->variable, indices, padding);
  }
}

at::Tensor embedding_backward(const at::Tensor& grad, const at::Tensor& indices, c10::SymInt rows, c10::SymInt padding,
                              bool scale_by_frequency, bool sparse) {
  if (sparse) note_rows(indices, padding.expect_int());
  return at::embedding_dense_backward_symint(grad, indices, std::move(rows), std::move(padding), scale_by_frequency);
}

void embedding_bag_backward(const c10::OperatorHandle& handle, Stack* stack) {
  const c10::FunctionSchema& schema = handle.schema();
  auto argument = [&](const char* name) -> c10::IValue& {
    return (stack->end() - std::ssize(schema.arguments()))[schema.argumentIndexWithName(name).value()];
  };
  if (argument("sparse").toBool()) note_rows(argument("indices").toTensor(), argument("padding_idx").toInt());
  argument("sparse") = false;
  record_call(Operator::of(handle), *stack);
}

void refuse_layout(const c10::OperatorHandle& op, Stack* /*stack*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, op.operator_name().name,
                              ": the xla device has no sparse or quantized tensors; use a dense one, or the CPU");
}

FRONT_END("embedding_backward", embedding_backward)

TORCH_LIBRARY_IMPL(aten, XLA, m) {
  m.impl("_embedding_bag_backward", torch::CppFunction::makeFromBoxedFunction<&embedding_bag_backward>());
}
// ATen's own would ignore the device, and return a copy on the CPU.
TORCH_LIBRARY_IMPL(aten, QuantizedXLA, m) {
  m.impl("_to_copy", torch::CppFunction::makeFromBoxedFunction<&refuse_layout>());
}
TORCH_LIBRARY_IMPL(_, SparseXLA, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&refuse_layout>()); }
TORCH_LIBRARY_IMPL(_, SparseCsrXLA, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&refuse_layout>()); }
TORCH_LIBRARY_IMPL(_, QuantizedXLA, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&refuse_layout>()); }

}  // namespace
}  // namespace lazuli
