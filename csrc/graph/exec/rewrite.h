// The pass stage. A pass finds a pattern in a graph and replaces it. Passes run on each trace before it is looked up
// in the cache, so both tiers, the cost model and the segments see only the result. A new instruction keeps the node of
// the one that it replaces, which is the way back for errors.
#pragma once

#include <map>
#include <set>

#include "config/settings.h"
#include "graph/ir/graph.h"

namespace lazuli::graph {

/// One graph's edits. All questions are about the graph as it was given.
class Rewrite {
 public:
  /// With `may_defer`, an output may stay pending, to be computed if somebody reads it.
  Rewrite(const Trace& trace, bool may_defer);

  const Graph& graph() const { return trace_.graph; }
  const Signature& signature(size_t instruction) const { return *graph().instructions[instruction].signature; }
  /// The operand for one of the op's tensor arguments; nothing for None.
  std::optional<int> operand(size_t instruction, std::string_view argument) const;
  int result(size_t instruction, int index = 0) const { return graph().instructions[instruction].first_result + index; }
  /// Also of a new value, once an instruction gives it.
  hlo::Type type_of(int id) const;
  /// Nothing for an input, and for a write, which may have to give its old value.
  std::optional<size_t> producer(int id) const;
  /// The instructions that read a value.
  std::vector<size_t> readers(int id) const;
  bool is_output(int id) const { return std::ranges::count(graph().outputs, id) != 0; }
  /// Whether the two are one value, or the same view or conversion of one.
  bool are_equal(std::optional<int> a, std::optional<int> b) const;
  bool may_defer() const { return may_defer_; }

  /// Has the value computed before this instruction. False, with no effect, if that could change anything.
  bool move_before(int id, size_t instruction);
  /// An id for a result that the graph did not have.
  int new_value() { return next_id_++; }
  void replace(size_t instruction, SignaturePtr signature, std::vector<int> operands, std::vector<int> results);
  /// Leaves the instructions pending, which must be all that lie between their operands and their results.
  void defer(std::span<const size_t> instructions);

  /// Nothing if there are no edits. Instructions that have lost their readers are left out.
  std::optional<Trace> finish() const;

 private:
  struct Edit {
    SignaturePtr signature;
    std::vector<int> operands, results;
  };

  Edit edited(size_t instruction) const;
  bool writes(size_t instruction) const;
  void set_outputs(Trace& trace) const;

  const Trace& trace_;
  bool may_defer_;
  int next_id_;
  mutable std::vector<hlo::Type> input_types_;
  std::map<size_t, Edit> edits_;
  /// Each instruction that has moved, and the one that it now comes before.
  std::map<size_t, size_t> moved_;
  std::set<size_t> deferred_;
};

struct Pass {
  /// Whether a pattern may end in such an instruction. It is asked of each one, at each launch.
  bool (*is_root)(const Signature& signature);
  void (*run)(Rewrite& rewrite, const Settings& settings);
};

/// Call it only while the library loads. Returns true.
bool register_pass(Pass pass);
/// Also on the bodies of replayed steps and compiled functions. The caller must hold the launch lock.
void run_passes(Trace& trace, bool may_defer);

}  // namespace lazuli::graph
