// Estimates of what compiling a graph costs and saves. They depend on the graph alone, never on a clock, so that a
// program changes tier at the same step in every run, and a seed always gives the same bits.
#pragma once

#include <map>

#include "config/settings.h"
#include "graph/ir/graph.h"

namespace lazuli::graph {

/// Whether graphs are interpreted on a device other than the host, such as a GPU.
bool has_own_cores();

struct Estimate {
  /// Needs the launch lock.
  Estimate(const Graph& graph, const std::shared_ptr<const Settings>& settings);

  /// After how many interpreted runs a compile would have paid for itself. Nothing if it never would.
  std::optional<int64_t> runs_to_repay() const;

  /// The first instruction at which the interpreter would hold this share of its peak.
  size_t first_to_reach(double share) const;

  double compile_seconds, seconds_saved_per_run;
  /// The most that the interpreter allocates beyond the inputs.
  int64_t peak_bytes = 0;
  /// Whether any instruction is large enough for several threads.
  bool parallel = false;
  /// Whether it has a function under `torch.compile`, and whether a replayed step.
  bool requested = false, replayed = false;
  /// Why it cannot be interpreted; empty if it can.
  std::string_view needs_xla;

 private:
  /// Returns the peak.
  int64_t add(const Graph& graph, const std::shared_ptr<const Settings>& settings, bool is_outermost = false);

  /// Each peak so far, and the instruction that sets it.
  std::map<int64_t, size_t> peaks_;
};

}  // namespace lazuli::graph
