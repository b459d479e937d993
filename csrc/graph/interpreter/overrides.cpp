// The ops for which a plain call of ATen's kernel would not match the lowering.
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "graph/interpreter/aten_op.h"
#include "graph/ir/updates.h"

namespace lazuli::graph {
namespace {

using at::Tensor;

// The sizes of the results that only the backward op reads depend on which of its paths the kernel takes.
Tensors embedding_bag(const Signature& signature, Stack& arguments, const Tensors& /*operands*/) {
  Tensors results = call_op(*signature.aten->op, std::move(arguments));
  for (size_t i = 1; i < results.size(); ++i) {
    const Type& type = signature.results[i]->type;
    if (results[i].sizes().equals(type.shape)) continue;
    Tensor resized = at::zeros(type.shape, results[i].options());
    int64_t count = std::min(resized.numel(), results[i].numel());
    resized.view(-1).narrow(0, 0, count).copy_(results[i].reshape(-1).narrow(0, 0, count));
    results[i] = resized;
  }
  return results;
}

// So the backward ops get no `offset2bag`, and work it out again.
Tensors embedding_bag_backward(const Signature& signature, Stack& arguments, const Tensors& /*operands*/) {
  c10::IValue& bags = arguments[signature.aten->schema->argumentIndexWithName("offset2bag").value()];
  bags = at::empty({0}, bags.toTensor().options());
  return call_op(*signature.aten->op, std::move(arguments));
}

// Compiling the sort for each length would take longer than any use of it.
Tensors randperm(const Signature& signature, Stack& /*arguments*/, const Tensors& operands) {
  auto key = static_cast<uint64_t>(operands.back().item<int64_t>());
  std::vector<std::pair<uint64_t, int64_t>> draws(signature.results[0]->type.numel());
  for (int64_t i = 0; i < std::ssize(draws); ++i) draws[i] = {lowering::random_bits_at(key, i), i};
  std::ranges::sort(draws);
  Tensor order = at::empty({std::ssize(draws)}, at::kLong);
  std::ranges::transform(draws, order.data_ptr<int64_t>(), &std::pair<uint64_t, int64_t>::second);
  return {order.to(scalar_type_of(signature.results[0]->type.dtype))};
}

// ATen's kernel asserts that the repeats add up.
Tensors repeat_interleave(const Signature& signature, Stack& /*arguments*/, const Tensors& operands) {
  Tensor ends = operands[0].cumsum(0);
  return {at::searchsorted(ends, at::arange(signature.results[0]->type.numel(), ends.options()), false, true)};
}

// ATen leaves what lies beyond the last group uninitialised.
Tensors by_lowering(const Signature& /*signature*/, Stack& /*arguments*/, const Tensors& /*operands*/) { return {}; }

bool always(const Signature& /*signature*/) { return true; }

bool is_no_small_part(const Signature& signature) { return !updates_a_small_part(signature); }

bool asks_to_accumulate(const Signature& signature) {
  const c10::FunctionSchema& schema = *signature.aten->schema;
  std::optional<int> flag = schema.argumentIndexWithName("accumulate");
  return (flag ? signature.aten->prototype[*flag].toBool() : schema.argumentIndexWithName("reduce").has_value()) &&
         is_no_small_part(signature);
}

[[maybe_unused]] const bool kRegistered =
    register_override("aten::embedding_dense_backward", {.accumulates = always}) &&
    register_override("aten::index_add aten::index_reduce aten::scatter_add aten::scatter_reduce",
                      {.accumulates = is_no_small_part}) &&
    register_override(
        "aten::index_copy aten::scatter aten::index_put aten::_unsafe_index_put aten::_index_put_impl aten::put",
        {.accumulates = asks_to_accumulate}) &&
    register_override("aten::_embedding_bag aten::_embedding_bag_forward_only", {embedding_bag, always}) &&
    register_override("aten::_embedding_bag_backward aten::_embedding_bag_per_sample_weights_backward",
                      {embedding_bag_backward, always}) &&
    register_override("aten::repeat_interleave", {repeat_interleave}) &&
    register_override("aten::_grouped_mm", {by_lowering}) && register_override("aten::randperm", {randperm});

}  // namespace
}  // namespace lazuli::graph
