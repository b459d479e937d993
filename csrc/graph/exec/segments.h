// Where an accelerator must run a new graph, that is a sequence of programs, so that equal layers are compiled once.
#pragma once

#include "graph/ir/graph.h"

namespace lazuli::graph {

/// Whether these instructions are so little work, on so little data, that the host should do it for an accelerator.
bool is_tiny(const Graph& graph, size_t first = 0);

/// The number of instructions in each segment. They depend on the graph's structure alone. What follows the last heavy
/// op is a segment if it is tiny: a sampler's shapes change at each token, and the model's need not.
std::vector<size_t> segments_of(const Graph& graph);

/// Lets a segment reuse only the memory of what it writes. Whether it is the last to read another input depends on its
/// place in the graph, and would give equal layers different programs.
void donate_only_written(Trace& segment);

/// The graphs that the segments will have when their turns come, so that they can be compiled side by side.
std::vector<Graph> foresee_segments(const Trace& whole, std::span<const size_t> lengths);

}  // namespace lazuli::graph
