// Compiled graphs, and the cache that finds them again by their exact structure.
#pragma once

#include "graph/emit.h"
#include "runtime/executable.h"

namespace lazuli::graph {

struct Program {
  Program(const Trace& trace, std::vector<bool> moving, Module module);

  /// Uploads the trace's numbers, and lists all that the executable takes.
  std::vector<runtime::BufferPtr> arguments(const Trace& trace) const;

  Graph graph;
  /// For each step, whether its offset is an input. An offset is a constant until it has been seen to move.
  std::vector<bool> moving;
  Interface interface;
  runtime::Executable executable;
};

/// From the cache, or newly compiled. Callers take turns.
std::shared_ptr<const Program> program_for(const Trace& trace);

}  // namespace lazuli::graph
