// What a failure loses, and who gets its error. Threads share one queue of pending work, so whichever waits for a run
// finds the failures of all. Each error is kept here until the thread that recorded the failing op next waits or
// launches, or any thread reads a poisoned result. Until then, that thread's writes are taken back.
//
// The caller of these must hold the launch lock.
#pragma once

#include <map>

#include "graph/ir/graph.h"

namespace lazuli::graph {

/// What must be kept of a trace to settle its run.
class Outcome {
 public:
  /// A thread's first failure. The poison is what reading a tensor that was lost to it raises.
  struct Stop {
    uint64_t sequence;
    std::exception_ptr poison;
  };

  explicit Outcome(const Trace& trace);

  /// Poisons the outputs that depend on a failure, and keeps the errors. Returns each output's poison, or null.
  std::vector<std::exception_ptr> settle(const Graph& graph);

  std::vector<Failure> failures;
  /// By thread: the failures that its guards saw, in an earlier run and then in this one.
  std::map<uint64_t, Stop> stops;
  /// By input: those that an earlier run has lost.
  std::map<int, std::exception_ptr> lost_inputs;
  /// The interpreter needs no guard to skip a write.
  bool interpreted = false;

 private:
  struct Origin {
    uint64_t thread, sequence;
    bool differentiates;
  };

  std::vector<std::exception_ptr> keep_errors();

  std::vector<std::weak_ptr<LazyArray>> outputs_;
  std::vector<Origin> origins_;
  std::vector<Trace::Write> writes_;
  uint64_t launcher_ = user_thread();
};

/// Fails a node that will not be run, and raises the error.
[[noreturn]] void fail_before_running(Node& node, const std::exception_ptr& error);

/// Takes back what threads have written since the errors that they have yet to get, and raises this thread's.
void raise_own_error();
/// Raises the error behind `poison` if no thread has had it yet, and otherwise `poison`.
[[noreturn]] void raise_poison(const std::exception_ptr& poison);

}  // namespace lazuli::graph
