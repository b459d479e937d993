// A backward pass reads many values that are one multiplication, addition or cast away from others that it reads, as in
// a norm or an activation that is written in several ops. XLA fuses those into their readers. The interpreter drops
// them before the graph's peak of memory, and computes them again for their next reader.
#pragma once

#include <map>

#include "graph/ir/graph.h"

namespace lazuli::graph {

/// Whether the instruction reads a view, or is one cheap pass that gives the same large result each time.
bool is_repeatable(const Graph& graph, size_t instruction);

/// What to drop. The operands that computing it again takes are kept anyway, but for the graph's numbers.
class Rematerialization {
 public:
  explicit Rematerialization(const Graph& graph);

  bool empty() const { return drops_.empty(); }
  /// Whether values may be dropped until this instruction, and computed again after it.
  bool is_peak(size_t instruction) const { return !empty() && instruction == peak_; }
  /// The values to drop once this instruction has run.
  std::span<const int> dropped_after(size_t instruction) const {
    auto found = drops_.find(instruction);
    return found == drops_.end() ? std::span<const int>() : found->second;
  }

 private:
  std::map<size_t, std::vector<int>> drops_;
  size_t peak_ = 0;
};

}  // namespace lazuli::graph
