#include "graph/exec/segments.h"

#include <algorithm>

#include "graph/ir/repeats.h"

namespace lazuli::graph {
namespace {

constexpr size_t kMostTinyOps = 128;
constexpr int64_t kMostTinyBytes = int64_t{16} << 20;  // Of any value: the logits of a batch of 16 to 32.
constexpr int64_t kMostTinyFactor = 1 << 16;           // The elements of an operand of a matrix product.
constexpr int64_t kLeastSegmentWeight = 32;  // In ops. A program of fewer costs more to launch than to compile.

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

}  // namespace lazuli::graph
