// Says in words how one graph differs from another, for a user who wants to know why it had to be compiled.
#pragma once

#include "graph/graph.h"

namespace lazuli::graph {

/// From 0, for graphs with no op in common, to 1, for the same ops on the same types.
double similarity(const Graph& a, const Graph& b);

/// One sentence for each difference, causes before their effects. Empty if the graphs are equal.
std::vector<std::string> differences(const Graph& earlier, const Graph& now);

}  // namespace lazuli::graph
