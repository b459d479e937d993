#include "graph/ir/updates.h"

#include <algorithm>
#include <set>

namespace lazuli::graph {
namespace {

using hlo::is_small_part;

bool writes_a_view(const Signature& signature) {
  return signature.get<View>() != nullptr && signature.operands.size() == 2;
}

}  // namespace

bool is_indexed_update(std::string_view op) {
  static const std::set<std::string_view> kUpdates{"aten::index_add",      "aten::index_copy",     "aten::index_fill",
                                                   "aten::index_put",      "aten::index_reduce",   "aten::put",
                                                   "aten::masked_scatter", "aten::scatter",        "aten::scatter_add",
                                                   "aten::scatter_reduce", "aten::_index_put_impl"};
  return kUpdates.contains(op);
}

bool updates_a_small_part(const Signature& signature) {
  if (signature.operands.size() < 2) return false;
  int64_t whole = signature.operands[0].type.numel();
  auto is_small = [&](const Geometry& operand) { return is_small_part(operand.type.numel(), whole); };
  return std::ranges::all_of(std::span(signature.operands).subspan(1), is_small) &&
         (writes_a_view(signature) || is_indexed_update(signature.op));
}

bool reads_a_small_part(const Signature& signature) {
  return !signature.operands.empty() && std::ranges::all_of(signature.results, [&](const auto& result) {
    return !result || is_small_part(result->type.numel(), signature.operands[0].type.numel());
  });
}

std::optional<int> LaterUpdates::array_read_by(size_t instruction) {
  const Graph::Instruction& reader = graph_.instructions[instruction];
  if (!reads_a_small_part(*reader.signature)) return std::nullopt;
  if (!updates_) {
    updates_.emplace();
    for (size_t i = 0; i < graph_.instructions.size(); ++i) {
      const Graph::Instruction& each = graph_.instructions[i];
      if (writes_a_view(*each.signature) || updates_a_small_part(*each.signature))
        (*updates_)[graph_.operands_of(each)[0]] = i;
    }
  }
  int id = graph_.operands_of(reader)[0];
  if (const Graph::Instruction* view =
          id < 0 || updates_->empty() ? nullptr : &graph_.instructions[graph_.producer(id)];
      view != nullptr && reads_a_view(*view->signature))
    id = graph_.operands_of(*view)[0];
  auto update = updates_->find(id);
  return update != updates_->end() && update->second > instruction ? std::optional(id) : std::nullopt;
}

bool LaterUpdates::is_written_back(size_t instruction) const {
  if (instruction + 1 == graph_.instructions.size()) return false;
  const Graph::Instruction& update = graph_.instructions[instruction];
  const Graph::Instruction& write = graph_.instructions[instruction + 1];
  if (!writes_a_view(*write.signature) || graph_.operands_of(write)[1] != update.first_result ||
      !updates_a_small_part(*update.signature) || graph_.operands_of(update)[0] < 0)
    return false;
  const Graph::Instruction& read = graph_.instructions[graph_.producer(graph_.operands_of(update)[0])];
  return reads_a_view(*read.signature) && graph_.operands_of(read)[0] == graph_.operands_of(write)[0] &&
         read.offset == write.offset && *read.signature->get<View>() == *write.signature->get<View>();
}

}  // namespace lazuli::graph
