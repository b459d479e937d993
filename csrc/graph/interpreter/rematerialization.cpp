#include "graph/interpreter/rematerialization.h"

#include <algorithm>
#include <numeric>

#include "graph/ir/updates.h"

namespace lazuli::graph {
namespace {

// Each value costs one more pass over its memory, which only a large saving repays.
constexpr int64_t kLeastBytes = int64_t{1} << 20;
constexpr int64_t kLeastSaving = int64_t{64} << 20;

bool is_large_and_cheap(const Signature& signature) {
  constexpr std::array kCheap{"aten::mul", "aten::add", "aten::sub", "aten::_to_copy"};
  return signature.results.size() == 1 && signature.results[0] && signature.results[0]->type.bytes() >= kLeastBytes &&
         !signature.may_fail && std::ranges::count(kCheap, signature.op) != 0;
}

// When each value is used, by the positions of instructions. An output is used after the last.
class Lifetimes {
 public:
  explicit Lifetimes(const Graph& graph) : graph_(graph), uses_(graph.inputs.size() + graph.result_count) {
    for (size_t i = 0; i < graph.instructions.size(); ++i) {
      for (int id : graph.operands_of(graph.instructions[i])) uses_[index(id)].push_back(i);
    }
    for (int id : graph.outputs) uses_[index(id)].push_back(graph.instructions.size());
  }

  const std::vector<size_t>& uses(int id) const { return uses_[index(id)]; }

  /// Whether the value is still there, and unchanged, for this instruction. A write's storage changes before the write.
  bool lasts_until(int id, size_t position) const {
    size_t last = uses(id).back();
    if (last == graph_.instructions.size()) return true;
    const Signature& reader = *graph_.instructions[last].signature;
    return last >= position && (reader.get<View>() == nullptr || reads_a_view(reader));
  }

  /// The instruction after which the most bytes are in use.
  size_t peak() const {
    std::vector<size_t> ends = hlo::map_vector(uses_, [](const auto& each) { return each.empty() ? 0 : each.back(); });
    std::vector<int64_t> changes(graph_.instructions.size() + 1);
    for (size_t i = graph_.instructions.size(); i-- > 0;) {
      const Graph::Instruction& instruction = graph_.instructions[i];
      if (reads_a_view(*instruction.signature)) {
        size_t& end = ends[index(graph_.operands_of(instruction)[0])];
        end = std::max(end, ends[index(instruction.first_result)]);
        continue;
      }
      for (int id = instruction.first_result; const auto& result : instruction.signature->results) {
        int64_t bytes = result ? result->type.bytes() : 0;
        changes[i] += bytes;
        changes[std::max(i, ends[index(id++)])] -= bytes;
      }
    }
    // An input's memory goes to its new value, as a weight's does.
    for (size_t i = 0; const Type& type : graph_.input_types()) changes[ends[i++]] -= type.bytes();
    std::partial_sum(changes.begin(), changes.end(), changes.begin());
    return std::ranges::max_element(changes) - changes.begin();
  }

 private:
  size_t index(int id) const { return id < 0 ? ~id : graph_.inputs.size() + id; }

  const Graph& graph_;
  std::vector<std::vector<size_t>> uses_;
};

}  // namespace

bool is_repeatable(const Graph& graph, size_t instruction) {
  const Signature& signature = *graph.instructions[instruction].signature;
  return (reads_a_view(signature) || is_large_and_cheap(signature)) && graph.guards_of(instruction).empty();
}

Rematerialization::Rematerialization(const Graph& graph) {
  int64_t saving = 0;
  for (const Graph::Instruction& each : graph.instructions)
    saving += is_large_and_cheap(*each.signature) ? each.signature->results[0]->type.bytes() : 0;
  if (saving < kLeastSaving) return;

  const Lifetimes lifetimes(graph);
  const size_t peak = peak_ = lifetimes.peak();
  auto is_view = [&](int id) { return id >= 0 && reads_a_view(*graph.instructions[graph.producer(id)].signature); };
  auto operands_for = [&](int id) { return graph.operands_of(graph.instructions[graph.producer(id)]); };
  auto can_compute_again = [&](int id, size_t position) {
    while (is_view(id)) id = operands_for(id)[0];
    return id >= 0 && is_repeatable(graph, graph.producer(id)) &&
           std::ranges::all_of(operands_for(id), [&](int operand) {
             while (!lifetimes.lasts_until(operand, position) && is_view(operand)) operand = operands_for(operand)[0];
             return lifetimes.lasts_until(operand, position) ||
                    (operand < 0 && graph.inputs[~operand].kind == Graph::Input::Kind::Number);
           });
  };
  saving = 0;
  for (size_t i = 0; i <= peak && i < graph.instructions.size(); ++i) {
    if (!is_repeatable(graph, i)) continue;
    const int id = graph.instructions[i].first_result;
    const std::vector<size_t>& uses = lifetimes.uses(id);
    auto next = std::ranges::upper_bound(uses, peak);
    if (next == uses.end() || uses.back() == graph.instructions.size()) continue;
    if (!lifetimes.lasts_until(id, *next) || !can_compute_again(id, *next)) continue;
    drops_[next == uses.begin() ? i : *std::prev(next)].push_back(id);
    saving += graph.type_of(id).bytes();
  }
  if (saving < kLeastSaving) drops_.clear();
}

}  // namespace lazuli::graph
