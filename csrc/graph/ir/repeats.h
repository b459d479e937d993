// Finds what a model's layers leave in a sequence of ops or of parameters: stretches that come again and again.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace lazuli::graph {

struct Token {
  uint64_t kind;
  int64_t weight = 1;
};

/// The lengths of the pieces that the sequence is cut into. Each repeat that weighs at least `least_weight` is a piece,
/// as are several lighter ones together, and what lies between two runs of repeats.
std::vector<size_t> cut_at_repeats(std::span<const Token> tokens, int64_t least_weight);

}  // namespace lazuli::graph
