#include "graph/exec/small_ops.h"

#include <algorithm>
#include <unordered_set>

#include "graph/ir/graph.h"
#include "graph/ir/kernel.h"

namespace lazuli::graph {
namespace {

constexpr int64_t kMaxElements = 1 << 17;  // The token ids or the padding mask of a large batch.

bool is_small_op(const Node& node, const Settings& settings) {
  const Signature& signature = *node.signature;
  if (!std::ranges::all_of(signature.results, [](auto& result) { return !result || is_small(result->type); })) {
    return false;
  }
  for (size_t i = 0; i < node.operands.size(); ++i) {
    const LazyArray& operand = *node.operands[i];
    if (operand.is_random_key || !(operand.number || is_small(signature.operands[i].type))) return false;
  }
  // A user's kernel may be for the device. The built-in ones take no integers.
  return signature.op.starts_with("aten::") && !is_composite(settings, signature) &&
         std::ranges::count(settings.kernels, signature.composite, &UserKernel::composite) == 0;
}

}  // namespace

bool is_small(const Type& type) {
  return (type.dtype == DType::Bool || hlo::is_integer(type.dtype)) && type.numel() <= kMaxElements;
}

NeededNodes split_by_size(std::span<const ArrayPtr> arrays, const Settings& settings) {
  NeededNodes needed;
  std::unordered_set<const Node*> ready;
  auto is_ready = [&](const ArrayPtr& array) {
    if (array->buffer) return !runtime::sharding_of(*array->buffer)->varies();
    return array->number || ready.contains(array->node.get());
  };
  // A write must wait for the checks that could stop it.
  auto add_checks_before = [&](const Node& node) {
    size_t before = needed.large.size();
    for (const Write& write : node.writes) {
      std::ranges::copy_if(pending_checks(), std::back_inserter(needed.large), [&](const NodePtr& check) {
        return write.created_at <= check->sequence && check->sequence < node.sequence && !write.storage.expired() &&
               !ready.contains(check.get());
      });
    }
    return needed.large.size() > before;
  };
  for (NodePtr& node : nodes_needed_by(arrays)) {
    if (!is_small_op(*node, settings)) {
      needed.large.push_back(std::move(node));
    } else if (std::ranges::all_of(node->operands, is_ready) && !add_checks_before(*node)) {
      ready.insert(node.get());
      needed.small_and_ready.push_back(std::move(node));
    }
  }
  return needed;
}

}  // namespace lazuli::graph
