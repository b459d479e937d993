#include "kernels/cpu/ops/dropout.h"

#include <ATen/ops/empty.h>

#include "graph/interpreter/aten_op.h"
#include "kernels/cpu/math/blocking.h"

namespace lazuli::kernels {
namespace {

using at::Tensor;

constexpr int64_t kBlock = 4096;
constexpr int64_t kMultiplyAddsPerDraw = 32;  // The cost of one element.

void for_each_block(int64_t elements, const std::function<void(int64_t first, int64_t count)>& task) {
  run_tasks(ceil_div(elements, kBlock), threads_for(elements * kMultiplyAddsPerDraw),
            [&](int64_t block) { task(block * kBlock, std::min(kBlock, elements - block * kBlock)); });
}

// Float64 draws more bits, and is left to the lowering.
bool is_computed_in_float(const Tensor& x) { return x.is_floating_point() && x.dtype() != at::kDouble; }

Tensors dropout(const graph::Signature& signature, Stack& arguments, const Tensors& operands) {
  if (!signature.draws()) return call_op(*signature.aten->op, std::move(arguments));
  if (!is_computed_in_float(operands[0])) return {};
  const Tensor x = operands[0].to(at::kFloat).contiguous();
  const Tensor out = at::empty(x.sizes(), at::kFloat);
  const Tensor mask = at::empty(x.sizes(), at::kBool);
  const auto p = static_cast<float>(arguments[1].toDouble());
  const auto key = operands.back().item<int64_t>();
  for_each_block(x.numel(), [&](int64_t first, int64_t count) {
    const float* __restrict input = x.const_data_ptr<float>() + first;
    float* __restrict output = out.data_ptr<float>() + first;
    bool* __restrict kept = mask.data_ptr<bool>() + first;
    simd().dropout(key, first, p, output, count);
    for (int64_t i = 0; i < count; ++i) kept[i] = output[i] != 0;
    for (int64_t i = 0; i < count; ++i) output[i] *= input[i];
  });
  return {out, mask};
}

// ATen's makes three passes.
Tensors dropout_backward(const graph::Signature& signature, Stack& arguments, const Tensors& operands) {
  const Tensor mask = operands[1].contiguous();
  if (!is_computed_in_float(operands[0]) || mask.dtype() != at::kBool || mask.sizes() != operands[0].sizes())
    return call_op(*signature.aten->op, std::move(arguments));
  const Tensor grad = operands[0].to(at::kFloat).contiguous();
  const Tensor out = at::empty(grad.sizes(), at::kFloat);
  const auto scale = static_cast<float>(arguments[2].toDouble());
  for_each_block(grad.numel(), [&](int64_t first, int64_t count) {
    const float* __restrict input = grad.const_data_ptr<float>() + first;
    const auto* __restrict kept = static_cast<const uint8_t*>(mask.const_data_ptr()) + first;
    float* __restrict output = out.data_ptr<float>() + first;
    for (int64_t i = 0; i < count; ++i) output[i] = input[i] * (kept[i] != 0 ? scale : 0);
  });
  return {out};
}

[[maybe_unused]] const bool kDropoutRegistered =
    graph::register_host_op("aten::native_dropout", {.run = dropout}) &&
    graph::register_host_op("aten::native_dropout_backward", {.run = dropout_backward});

}  // namespace

Tensor dropout_scales(c10::IntArrayRef sizes, double p, int64_t key) {
  Tensor scales = at::empty(sizes, at::kFloat);
  for_each_block(scales.numel(), [&](int64_t first, int64_t count) {
    simd().dropout(key, first, static_cast<float>(p), scales.data_ptr<float>() + first, count);
  });
  return scales;
}

}  // namespace lazuli::kernels
