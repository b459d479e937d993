// The ops for which a plain call of ATen's CPU kernel would not match the lowering.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/aminmax.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "graph/interpreter/aten_op.h"
#include "graph/ir/updates.h"

namespace lazuli::graph {
namespace {

using at::Tensor;

// Whether they are in `[0, limit)`, or if they may count from the end, in `[-limit, limit)`.
bool all_below(const Tensor& indices, int64_t limit, bool wraps = false) {
  if (indices.numel() == 0) return true;
  auto [least, greatest] = at::aminmax(indices);
  return least.item<int64_t>() >= (wraps ? -limit : 0) && greatest.item<int64_t>() < limit;
}

// An update in place must know that it will not fail after it has written a part.
template <bool kWraps>
bool are_along_dim(const Signature& /*signature*/, const Stack& a) {
  const Tensor& x = a[0].toTensor();
  return all_below(a[2].toTensor(), x.dim() == 0 ? 1 : x.size(a[1].toInt()), kWraps);
}

bool are_subscripts(const Signature& /*signature*/, const Stack& a) {
  for (int64_t dim = 0; const c10::IValue& index : a[1].toListRef()) {
    bool is_given = index.isTensor() && index.toTensor().defined();
    if (is_given && !all_below(index.toTensor(), a[0].toTensor().size(dim), true)) return false;
    ++dim;
  }
  return true;
}

bool are_elements(const Signature& /*signature*/, const Stack& a) {
  return all_below(a[1].toTensor(), a[0].toTensor().numel(), true);
}

bool has_enough_source(const Signature& /*signature*/, const Stack& a) {
  return a[1].toTensor()
             .expand(at::infer_size(a[0].toTensor().sizes(), a[1].toTensor().sizes()))
             .count_nonzero()
             .item<int64_t>() <= a[2].toTensor().numel();
}

bool are_classes(const Signature& /*signature*/, const Stack& a) {
  const Tensor& logits = a[0].toTensor();
  const Tensor& target = a[1].toTensor();
  return target.is_floating_point() ||
         all_below(target.masked_fill(target.eq(a[4].toInt()), 0), logits.size(logits.dim() == 1 ? 0 : 1));
}

bool are_rows(const Signature& /*signature*/, const Stack& a) { return all_below(a[1].toTensor(), a[2].toInt()); }

// The processor traps when the lowest integer is divided by -1, which would end the process.
bool can_divide(const Signature& signature, const Stack& a) {
  DType dtype = signature.results[0]->type.dtype;
  auto contains = [&](const c10::IValue& operand, int64_t number) {
    Tensor values = operand.isTensor() ? operand.toTensor() : at::empty({}, at::kLong).fill_(operand.toScalar());
    return values.to(scalar_type_of(dtype)).eq(number).any().item<bool>();
  };
  if (contains(a[1], 0)) return false;
  int64_t lowest = dtype == DType::I64 ? INT64_MIN : INT32_MIN;
  return (dtype != DType::I64 && dtype != DType::I32) || !contains(a[1], -1) || !contains(a[0], lowest);
}

bool are_bags(const Signature& /*signature*/, const Stack& a) {
  const Tensor& offsets = a[2].toTensor();
  return all_below(a[1].toTensor(), a[0].toTensor().size(0)) && all_below(offsets, a[1].toTensor().numel() + 1) &&
         (offsets.numel() == 0 || (offsets[0].item<int64_t>() == 0 && all_below(offsets.diff(), INT64_MAX)));
}

bool are_group_ends(const Signature& /*signature*/, const Stack& a) {
  const Tensor& ends = a[2].toTensor();
  return all_below(ends, INT64_MAX) && all_below(ends.diff(), INT64_MAX);
}

// The sizes of the results that only the backward op reads depend on which of its paths the CPU kernel takes.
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
    register_host_op("lazuli::cross_entropy_loss", {.is_valid = are_classes}) &&
    register_host_op("aten::embedding_dense_backward", {.is_valid = are_rows, .accumulates = always}) &&
    register_host_op("aten::index_add aten::index_reduce aten::scatter_add aten::scatter_reduce",
                     {.is_valid = are_along_dim<false>, .accumulates = is_no_small_part}) &&
    register_host_op("aten::index_copy aten::scatter",
                     {.is_valid = are_along_dim<false>, .accumulates = asks_to_accumulate}) &&
    register_host_op("aten::index_fill", {.is_valid = are_along_dim<true>}) &&
    register_host_op("aten::index_put aten::_unsafe_index_put aten::_index_put_impl",
                     {.is_valid = are_subscripts, .accumulates = asks_to_accumulate}) &&
    register_host_op("aten::put", {.is_valid = are_elements, .accumulates = asks_to_accumulate}) &&
    register_host_op("aten::masked_scatter", {.is_valid = has_enough_source}) &&
    register_host_op("aten::div aten::floor_divide aten::fmod aten::remainder", {.is_valid = can_divide}) &&
    register_host_op("aten::_embedding_bag aten::_embedding_bag_forward_only", {are_bags, embedding_bag, always}) &&
    register_host_op("aten::_embedding_bag_backward aten::_embedding_bag_per_sample_weights_backward",
                     {.run = embedding_bag_backward, .accumulates = always}) &&
    register_host_op("aten::_grouped_mm", {.is_valid = are_group_ends, .run = by_lowering}) &&
    register_host_op("aten::randperm", {.run = randperm});

}  // namespace
}  // namespace lazuli::graph
