#include "graph/exec/segments.h"

#include <algorithm>
#include <unordered_map>

#include "graph/ir/repeats.h"
#include "graph/ir/writes.h"

namespace lazuli::graph {
namespace {

constexpr size_t kMostTinyOps = 128;
constexpr int64_t kMostTinyBytes = int64_t{16} << 20;  // Of any value: the logits of a batch of 16 to 32.
constexpr int64_t kMostTinyFactor = 1 << 16;           // The elements of an operand of a matrix product.
constexpr int64_t kLeastSegmentWeight = 12;  // In ops. A program of fewer costs more to launch than to compile.

bool is_light(const Graph::Instruction& instruction) {
  const Signature& signature = *instruction.signature;
  auto fits = [&](const Geometry& operand) {
    return operand.type.bytes() <= kMostTinyBytes &&
           (!signature.has_products || operand.type.numel() <= kMostTinyFactor);
  };
  auto result_fits = [](const auto& result) { return !result || result->type.bytes() <= kMostTinyBytes; };
  // The host draws from 64-bit keys. A body may hold a whole model, and an optimizer's weights should stay where they
  // are.
  return std::ranges::all_of(signature.operands, fits) && std::ranges::all_of(signature.results, result_fits) &&
         signature.bodies().empty() && !signature.op.starts_with("aten::_fused_") &&
         (runtime::has_64_bit_types() || !signature.draws());
}

// As `trace_to_run` would give it, but for its arrays. `last_use` is the last instruction that reads each value.
Trace part_of(const Trace& whole, size_t first, size_t end, const std::unordered_map<int, size_t>& last_use) {
  const Graph& all = whole.graph;
  auto is_read_later = [&](int id) { return last_use.contains(id) && last_use.at(id) >= end; };
  Trace part;
  Graph& graph = part.graph;
  const int base = all.instructions[first].first_result;
  std::unordered_map<int, int> input_ids;
  for (size_t i = first; i < end; ++i) {
    Graph::Instruction& instruction = graph.instructions.emplace_back(all.instructions[i]);
    instruction.first_operand = static_cast<int>(graph.operands.size());
    instruction.first_result -= base;
    for (int id : all.operands_of(all.instructions[i])) {
      if (id < base && input_ids.try_emplace(id, ~static_cast<int>(graph.inputs.size())).second) {
        Graph::Input& input = graph.inputs.emplace_back(id < 0 ? all.inputs[~id] : Graph::Input{.donatable = true});
        input.donatable = input.donatable && !is_read_later(id);
      }
      graph.operands.push_back(id < base ? input_ids[id] : id - base);
    }
    for (size_t k = 0; k < instruction.signature->results.size(); ++k, ++graph.result_count) {
      if (is_read_later(base + graph.result_count)) graph.outputs.push_back(graph.result_count);
    }
    if (part.nodes.emplace_back(whole.nodes[i])->awaits_check) part.checks.push_back(whole.nodes[i]);
  }
  for (Trace::Write write : whole.writes) {
    write.instruction -= static_cast<int>(first);
    if (write.instruction >= 0 && write.instruction < std::ssize(part.nodes)) part.writes.push_back(write);
  }
  part.thread_count = whole.thread_count;
  return part;
}

}  // namespace

bool is_tiny(const Graph& graph, size_t first) {
  auto instructions = std::span(graph.instructions).subspan(first);
  return instructions.size() <= kMostTinyOps && std::ranges::all_of(instructions, is_light);
}

std::vector<size_t> segments_of(const Graph& graph) {
  size_t end = graph.instructions.size();
  while (end > 0 && is_light(graph.instructions[end - 1]) && !graph.instructions[end - 1].signature->has_products)
    --end;
  if (!is_tiny(graph, end)) end = graph.instructions.size();
  std::vector<Token> tokens;
  tokens.reserve(end);
  for (const Graph::Instruction& instruction : std::span(graph.instructions).first(end))
    tokens.push_back({instruction.signature->id, 1 + std::ssize(instruction.signature->operands) / 4});
  std::vector<size_t> lengths = cut_at_repeats(tokens, kLeastSegmentWeight);
  if (end < graph.instructions.size()) lengths.push_back(graph.instructions.size() - end);
  return lengths;
}

void donate_only_written(Trace& segment) {
  Graph& graph = segment.graph;
  std::vector<bool> written(graph.inputs.size());
  for (const Trace::Write& write : segment.writes) {
    if (int id = graph.operands_of(graph.instructions[write.instruction])[write.operand]; id < 0) written[~id] = true;
  }
  for (size_t i = 0; i < written.size(); ++i) graph.inputs[i].donatable = graph.inputs[i].donatable && written[i];
}

std::vector<Graph> foresee_segments(const Trace& whole, std::span<const size_t> lengths) {
  const Graph& all = whole.graph;
  std::unordered_map<int, size_t> last_use;
  for (size_t i = 0; i < all.instructions.size(); ++i) {
    for (int id : all.operands_of(all.instructions[i])) last_use[id] = i;
  }
  for (int id : all.outputs) last_use[id] = all.instructions.size();
  std::vector<Graph> graphs;
  for (size_t first = 0; size_t length : lengths) {
    Trace part = part_of(whole, first, first + length, last_use);
    guard_writes(part);
    donate_only_written(part);
    graphs.push_back(std::move(part.graph));
    first += length;
  }
  return graphs;
}

}  // namespace lazuli::graph
