#include "graph/ir/repeats.h"

#include <algorithm>
#include <map>
#include <unordered_map>

namespace lazuli::graph {
namespace {

constexpr size_t kWindow = 4;
constexpr size_t kMostPeriods = 24;

// `count` pieces of one length, the first of which begins at `start`.
struct Repeats {
  size_t start = 0, length = 0, count = 0;
  int64_t saved = 0;  // The weight of all but one of the periods that they cover.
};

// The most common distances from a short window to its previous occurrence. Some window comes only once in a layer.
std::vector<size_t> likely_periods(std::span<const Token> tokens) {
  std::map<size_t, size_t> votes;
  for (size_t window : {size_t{1}, kWindow, 4 * kWindow}) {
    std::unordered_map<uint64_t, size_t> last_seen;
    for (size_t i = 0; i + window <= tokens.size(); ++i) {
      uint64_t hash = 0;
      for (const Token& token : tokens.subspan(i, window)) hash = hash * 0x9E3779B97F4A7C15 + token.kind;
      if (auto [entry, is_new] = last_seen.try_emplace(hash, i); !is_new) ++votes[i - std::exchange(entry->second, i)];
    }
  }
  std::vector<size_t> periods;
  periods.reserve(votes.size());
  for (auto [period, count] : votes) periods.push_back(period);
  std::ranges::stable_sort(periods, std::greater(), [&](size_t period) { return votes[period]; });
  periods.resize(std::min(periods.size(), kMostPeriods));
  return periods;
}

Repeats best_repeats(std::span<const Token> tokens, int64_t least_weight) {
  Repeats best;
  for (size_t period : likely_periods(tokens)) {
    for (size_t start = 0, end = 0; start + period < tokens.size(); start = end + 1) {
      for (end = start; end + period < tokens.size() && tokens[end].kind == tokens[end + period].kind;) ++end;
      if (end - start < period) continue;
      int64_t weight = 0;
      for (const Token& token : tokens.subspan(start, period)) weight += token.weight;
      auto joined = static_cast<size_t>((least_weight + weight - 1) / weight);
      size_t count = (end - start + period) / (joined * period);
      int64_t saved = static_cast<int64_t>(count * joined - 1) * weight;
      if (count > 1 && saved > best.saved) best = {start, joined * period, count, saved};
    }
  }
  return best;
}

void cut(std::span<const Token> tokens, int64_t least_weight, std::vector<size_t>& lengths) {
  Repeats best = best_repeats(tokens, least_weight);
  if (best.count == 0) {
    if (!tokens.empty()) lengths.push_back(tokens.size());
    return;
  }
  cut(tokens.first(best.start), least_weight, lengths);
  lengths.insert(lengths.end(), best.count, best.length);
  cut(tokens.subspan(best.start + best.count * best.length), least_weight, lengths);
}

}  // namespace

std::vector<size_t> cut_at_repeats(std::span<const Token> tokens, int64_t least_weight) {
  std::vector<size_t> lengths;
  cut(tokens, least_weight, lengths);
  return lengths;
}

}  // namespace lazuli::graph
