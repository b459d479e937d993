// Chooses a graph's tier. On the CPU platform a graph is interpreted until the time that a compiled program would have
// saved so far equals the time to compile it. Whenever the job ends, that has cost at most twice the better choice.
#pragma once

#include "graph/exec/program.h"

namespace lazuli::graph {

/// Whether graphs may be interpreted, under the current settings. It starts the runtime.
bool may_interpret();

/// With neither a program nor a compilation, the graph is to be interpreted.
struct Choice {
  std::shared_ptr<const Program> program{};
  /// To be finished before choosing again.
  std::shared_ptr<Compilation> compilation{};
};

/// Thrown for a graph that would not fit in memory, with the instruction at which it would run out.
struct TooLarge : std::exception {
  TooLarge(size_t instruction, std::exception_ptr error) : instruction(instruction), error(std::move(error)) {}

  size_t instruction;
  std::exception_ptr error;
};

// These need the launch lock.

/// Counts a run of the graph.
Choice choose_tier(Trace& trace, std::string_view cause);
/// Adds the program to the cache. If the compile has failed and was not needed, the graph stays interpreted.
void finish_compilation(Compilation& compilation, const Trace& trace, std::string_view cause);

}  // namespace lazuli::graph
