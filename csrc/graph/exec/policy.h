// Chooses a graph's tier. Where PyTorch has a device for the platform's memory, a graph is interpreted until the time
// that a compiled program would have saved so far equals the time to compile it. Whenever the job ends, that has cost
// at most twice the better choice. On other platforms it runs in segments, until the whole has been compiled behind
// them.
#pragma once

#include "graph/exec/program.h"

namespace lazuli::graph {

/// Whether graphs may be interpreted, under the current settings. It starts the runtime.
bool may_interpret();

/// What a trace is of the graph that was launched.
enum class Portion : uint8_t { Whole, Segment, LastSegment };

/// With none of these, the graph is to be interpreted.
struct Choice {
  std::shared_ptr<const Program> program{};
  /// To be finished before choosing again.
  std::shared_ptr<Compilation> compilation{};
  /// The number of instructions in each.
  std::vector<size_t> segments{};
};

/// Thrown for a graph that would not fit in memory, with the instruction at which it would run out.
struct TooLarge : std::exception {
  TooLarge(size_t instruction, std::exception_ptr error) : instruction(instruction), error(std::move(error)) {}

  size_t instruction;
  std::exception_ptr error;
};

// These need the launch lock.

/// Counts a run of the graph.
Choice choose_tier(Trace& trace, std::string_view cause, Portion portion);
/// Adds the program to the cache. If the compile has failed and was not needed, the graph stays interpreted.
void finish_compilation(Compilation& compilation, const Trace& trace, std::string_view cause);

}  // namespace lazuli::graph
