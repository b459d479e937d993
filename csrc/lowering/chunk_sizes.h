// How many rows the ops that work in chunks take at a time, in either tier. Fewer would make a product wait for memory.
#pragma once

#include <algorithm>
#include <cstdint>

namespace lazuli::lowering {

inline constexpr int64_t kChunkElements = 1 << 22;

/// Each chunk of logits reads the weight three times, and its gradient once.
constexpr int64_t logit_rows_per_chunk(int64_t classes, int64_t features) {
  return std::max({int64_t{256}, features / 2, kChunkElements / classes});
}

/// `scores_per_query` covers the batch and the heads. Small scores stay whole. A chunk holds several arrays of its
/// size.
constexpr int64_t queries_per_chunk(int64_t queries, int64_t scores_per_query) {
  if (queries * scores_per_query <= 4 * kChunkElements) return queries;
  return std::max(int64_t{128}, kChunkElements / 2 / scores_per_query);
}

}  // namespace lazuli::lowering
