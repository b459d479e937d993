// At a host read, small integer and boolean ops are interpreted apart from the rest, on any platform and under any
// policy. Token ids and masks grow at each step of text generation. Their slice runs before the graph and their
// concatenation after it, so the graph does not see their length, and recurs. A model that reads its mask does not wait
// for the previous step either.
#pragma once

#include <span>

#include "config/settings.h"
#include "graph/ir/node.h"

namespace lazuli::graph {

/// Whether the operands and results of a small op may be of this type.
bool is_small(const Type& type);

/// The nodes that some arrays need, oldest first. Small ones that wait for a large one are in neither list.
struct NeededNodes {
  std::vector<NodePtr> small_and_ready, large;
};

/// Needs the launch lock and `state_mutex`.
NeededNodes split_by_size(std::span<const ArrayPtr> arrays, const Settings& settings);

}  // namespace lazuli::graph
