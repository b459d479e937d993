// Updates of a small part of a large array, as in a replay buffer or a cache of keys. They cost only that part if they
// are made in place, which they are unless something still needs the old array.
#pragma once

#include <map>

#include "graph/ir/graph.h"

namespace lazuli::graph {

inline bool reads_a_view(const Signature& signature) {
  return signature.get<View>() != nullptr && signature.operands.size() == 1;
}

/// Whether the op returns its first operand with the elements changed that its indices or its mask choose.
bool is_indexed_update(std::string_view op);
/// Whether it is one of those or a write through a view, and changes a small part of its first operand.
bool updates_a_small_part(const Signature& signature);
/// Whether its results are a small part of its first operand.
bool reads_a_small_part(const Signature& signature);

class LaterUpdates {
 public:
  explicit LaterUpdates(const Graph& graph) : graph_(graph) {}

  /// If the instruction reads a small part of an array that a later one updates, directly or through a view: the
  /// array's id. Its results must then be computed, and hold none of the array's memory, before that update.
  std::optional<int> array_read_by(size_t instruction);
  /// Whether the instruction changes a view, which was read just for it, and which the next one writes back.
  bool is_written_back(size_t instruction) const;

 private:
  const Graph& graph_;
  /// By id, the last instruction that writes a part of it. It is filled at the first need.
  std::optional<std::map<int, size_t>> updates_;
};

}  // namespace lazuli::graph
