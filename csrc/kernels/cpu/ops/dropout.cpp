#include "kernels/cpu/ops/dropout.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>

#include "graph/interpreter/aten_op.h"
#include "kernels/cpu/math/blocking.h"
#include "runtime/runtime.h"

namespace lazuli::kernels {
namespace {

using at::Tensor;

constexpr int64_t kBlock = 4096;
constexpr int64_t kMultiplyAddsPerDraw = 32;  // The cost of one element.

void for_each_block(int64_t elements, const std::function<void(int64_t first, int64_t count)>& task) {
  run_tasks(ceil_div(elements, kBlock), threads_for(elements * kMultiplyAddsPerDraw),
            [&](int64_t block) { task(block * kBlock, std::min(kBlock, elements - block * kBlock)); });
}

// The scales that an accelerator's `dropout_uniform` gives.
void draw_in_32_bits(uint64_t key, int64_t first, float p, float* scales, int64_t count) {
  auto mix = [](uint32_t z) {
    z = (z ^ (z >> 16)) * 0x85EBCA6B;
    z = (z ^ (z >> 13)) * 0xC2B2AE35;
    return z ^ (z >> 16);
  };
  const auto salt = static_cast<uint32_t>(key >> 32);
  for (int64_t i = 0; i < count; ++i) {
    auto state = static_cast<uint32_t>(key + (first + i + 1) * lowering::kRandomIncrement);
    scales[i] = static_cast<float>(mix(mix(state) ^ salt) >> 8) * 0x1p-24F >= p ? 1 / (1 - p) : 0;
  }
}

// The same in ATen's ops, for a device. They have no shifts of unsigned integers.
Tensor mask_on_device(const Tensor& x, float p, uint64_t key, int64_t draws, PlaneRange part) {
  TORCH_CHECK_NOT_IMPLEMENTED(draws < INT32_MAX, "the positions of the elements need 64 bits");
  auto low = [](uint64_t bits) { return static_cast<int32_t>(bits); };
  auto shifted = [](const Tensor& z, int by) { return z.bitwise_right_shift(by).bitwise_and_((1 << (32 - by)) - 1); };
  auto mix = [&](const Tensor& z) {
    z.bitwise_xor_(shifted(z, 16)).mul_(low(0x85EBCA6B));
    z.bitwise_xor_(shifted(z, 13)).mul_(low(0xC2B2AE35));
    return z.bitwise_xor_(shifted(z, 16));
  };
  at::TensorOptions integers = x.options().dtype(at::kInt);
  Tensor state = at::arange(part.first + 1, part.first + part.count + 1, integers);
  if (draws > part.plane) state = state.add(at::arange(0, draws, part.plane, integers).unsqueeze(1));
  state.mul_(low(lowering::kRandomIncrement)).add_(low(key));
  Tensor bits = mix(mix(state).bitwise_xor_(low(key >> 32)));
  return shifted(bits, 8).ge(static_cast<int64_t>(std::ceil(p * 0x1p24F))).view(x.sizes());
}

bool draws_in_32_bits(int64_t elements) { return runtime::target().is_accelerator && elements <= UINT32_MAX; }

// On the CPU platform, float64 draws more bits, and is left to the lowering.
bool is_computed_in_float(const Tensor& x) { return x.is_floating_point() && x.dtype() != at::kDouble; }

Tensors dropout(const graph::Signature& signature, Stack& arguments, const Tensors& operands) {
  if (!signature.draws()) return call_op(*signature.aten->op, std::move(arguments));
  if (draws_in_32_bits(operands[0].numel())) {
    const double p = arguments[1].toDouble();
    const int64_t all = operands[0].numel();
    const Tensor mask = dropout_mask(operands[0], p, operands.back().item<int64_t>(), {all, 0, all});
    const Tensor x = operands[0].to(at::toOpMathType(operands[0].scalar_type()));
    return {x.mul(mask.to(x.scalar_type()).mul_(p < 1 ? 1 / (1 - p) : 0)), mask};
  }
  if (!operands[0].is_cpu() || !is_computed_in_float(operands[0])) return {};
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
  if (!mask.is_cpu() || !is_computed_in_float(operands[0]) || mask.dtype() != at::kBool ||
      mask.sizes() != operands[0].sizes())
    return call_op(*signature.aten->op, std::move(arguments));
  const Tensor grad = operands[0].to(at::kFloat).contiguous();
  const Tensor out = at::empty(grad.sizes(), at::kFloat);
  const auto scale = static_cast<float>(arguments[2].toDouble());
  for_each_block(grad.numel(), [&](int64_t first, int64_t count) {
    const float* __restrict input = grad.const_data_ptr<float>() + first;
    const auto* __restrict kept = static_cast<const uint8_t*>(mask.const_data_ptr()) + first;
    float* __restrict output = out.data_ptr<float>() + first;
    for (int64_t i = 0; i < count; ++i) output[i] = input[i] * static_cast<float>(kept[i]) * scale;
  });
  return {out};
}

[[maybe_unused]] const bool kDropoutRegistered =
    graph::register_override("aten::native_dropout", {.run = dropout}) &&
    graph::register_override("aten::native_dropout_backward", {.run = dropout_backward});

}  // namespace

Tensor dropout_mask(const Tensor& x, double p, int64_t key, PlaneRange part) {
  const int64_t draws = x.numel() / part.count * part.plane;
  if (!x.is_cpu()) return mask_on_device(x, static_cast<float>(p), key, draws, part);
  Tensor scales = at::empty(x.sizes(), at::kFloat);
  const auto draw = draws_in_32_bits(draws) ? draw_in_32_bits : simd().dropout;
  for_each_block(scales.numel(), [&](int64_t first, int64_t count) {
    for (int64_t i = first, run = 0; i < first + count; i += run) {
      run = std::min(first + count - i, part.count - i % part.count);
      draw(key, i / part.count * part.plane + part.first + i % part.count, static_cast<float>(p),
           scales.data_ptr<float>() + i, run);
    }
  });
  return scales.ne(0);
}

}  // namespace lazuli::kernels
