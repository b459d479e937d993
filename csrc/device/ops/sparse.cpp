// The device has no sparse or quantized tensors. The embeddings' sparse gradients are dense.
#include <ATen/ops/embedding_dense_backward.h>

#include "device/ops/whole_op.h"
#include "device/record/recorder.h"

namespace lazuli {
namespace {

at::Tensor embedding_backward(const at::Tensor& grad, const at::Tensor& indices, c10::SymInt rows, c10::SymInt padding,
                              bool scale_by_frequency, bool /*sparse*/) {
  return at::embedding_dense_backward_symint(grad, indices, std::move(rows), std::move(padding), scale_by_frequency);
}

void embedding_bag_backward(const c10::OperatorHandle& handle, Stack* stack) {
  const c10::FunctionSchema& schema = handle.schema();
  (stack->end() - std::ssize(schema.arguments()))[schema.argumentIndexWithName("sparse").value()] = false;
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
TORCH_LIBRARY_IMPL(_, SparseXLA, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&refuse_layout>()); }
TORCH_LIBRARY_IMPL(_, SparseCsrXLA, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&refuse_layout>()); }
TORCH_LIBRARY_IMPL(_, QuantizedXLA, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&refuse_layout>()); }

}  // namespace
}  // namespace lazuli
