// Emits the instructions of a graph into the current function, whose arguments and results module.cpp declares.
#pragma once

#include "graph/emit/module.h"

namespace lazuli::graph {

/// An SSA value, with what the emitter knows about it.
struct Slot {
  /// The storage and strides of a view. A kernel can read its elements there, without a copy.
  struct Origin {
    hlo::Value storage;
    Geometry layout, view;
    int64_t offset;
  };

  hlo::Value value;
  /// In a portable module, a number's value.
  std::optional<Number> number{};
  std::optional<Origin> origin{};
  /// The sharding that it was given, if any.
  const hlo::Sharding* sharding = nullptr;

  /// The op whose lowering made it, where the program is not partitioned.
  const Signature* producer = nullptr;
  /// Equal for values that the same ops compute from the same inputs; 0 until the emitter has assigned one.
  uint64_t value_number = 0;
  /// A kernel has written it in place, and leaves it as it was after a failed check.
  bool is_guarded = false;

  bool is_manual() const { return sharding == hlo::Sharding::manual(); }
};
using Slots = std::vector<Slot>;

/// Where an instruction is: its position in the outermost graph, then in each body on the way to it.
using Path = std::vector<size_t>;

/// The shardings that Shardy propagated through a probe module.
struct Propagated {
  /// One of the program's meshes, for what needs a mesh and splits nothing.
  const hlo::Mesh* mesh = nullptr;
  /// For the instructions that were probed: the visible operands, then the results that are not None.
  std::map<Path, hlo::Shardings> instructions;
  hlo::Shardings outputs;
};

class Emitter {
 public:
  /// `propagated` is for a partitioned program that is to be run.
  Emitter(const Settings& settings, Purpose purpose, const Propagated* propagated = nullptr);

  /// Returns the graph's outputs. `offset_of` gives the offset of each instruction, by default its constant one.
  Slots emit_graph(const Graph& graph, Slots inputs,
                   const std::function<lowering::Offset(size_t instruction)>& offset_of = {});
  /// The result that reports the checks, if there are any.
  std::optional<hlo::Value> check_flags() const;
  /// Counts the checks of an earlier run, given whether they passed, as the first ones of the graph.
  void follow(const hlo::Value& passed);
  /// Whether all the checks so far of the current instruction's thread have passed. Undefined if there are none.
  hlo::Value passed();
  /// Known once all the collectives so far have ended; undefined if there are none.
  const hlo::Value& token() const { return token_; }
  /// Ends `main`, and hands the module over.
  hlo::Module finish(const hlo::Values& results, std::vector<std::string> result_attributes = {});

  /// The outermost function, into which it emits from the start.
  hlo::Function main;
  Interface interface;
  /// In a probe, the values whose shardings must be known.
  std::map<Path, hlo::Values> probes;

 private:
  uint64_t number_instruction(const Graph::Instruction& instruction, const Slots& operands,
                              const lowering::Offset& offset);
  /// `used` says of each result whether anything reads it.
  Slots emit_instruction(const Signature& signature, const Slots& operands, std::span<const char> used);
  /// As a kernel, a composite or its inlined definition.
  Slots emit_op(const Signature& signature, const Slots& operands, std::span<const char> used);
  Slots emit_definition(const Signature& signature, const Slots& operands);
  Slots emit_composite(const Signature& signature, const Slots& operands);
  std::string_view precision_of(const Signature& signature) const;
  bool reports_checks() const { return (purpose_ == Purpose::Run || purpose_ == Purpose::Checks) && !in_composite_; }

  // In guards.cpp.
  struct Passed {
    hlo::Value value;
    bool is_stored = false;
  };
  void add_check(Interface::Check check, const hlo::Value& failed, const hlo::Value& offending_value);
  void note_checks();
  void apply_guards(const Signature& signature, const Slots& operands, Slots& results, size_t earlier_ops);

  // In collectives.cpp.
  hlo::Values run_collective(const lowering::Lowering& lowering, lowering::LoweringCall& call);
  /// Otherwise XLA would pack a block's shards once for both its all-gathers, and keep that copy in between.
  void read_after_collectives(Slot& input) const;

  // In kernel_call.cpp.
  std::optional<Slots> emit_kernel(const Kernel& kernel, const Signature& signature, const Slots& operands);
  static std::vector<Geometry> offer(const Signature& signature, const Slots& operands);
  Slots emit_replacement(const Kernel& kernel, const Signature& signature, const Slots& operands,
                         Replacement replacement);
  static Slots emit_named_call(const std::string& target, const Signature& signature, const Slots& operands);
  static Slots emit_custom_call(const std::string& target, const std::string& attributes, const hlo::Values& operands,
                                const std::vector<std::optional<Geometry>>& results,
                                const std::vector<std::pair<size_t, size_t>>& overwrites = {});
  void verify(const Signature& signature, size_t index, const hlo::Value& actual, const hlo::Value& expected);

  // In control_flow.cpp.
  class CarriedChecks;
  Slots emit_control_flow(const Signature& signature, const Slots& operands);

  // In partitioning.cpp.
  Slot emit_resharding(const Signature& signature, const Slot& operand) const;
  /// For an instruction that has an operand in manual sharding.
  Slots emit_manually(Slots operands, const std::function<Slots(const Slots&)>& emit);
  std::optional<Slots> emit_kernel_on_shards(const Kernel& kernel, const Signature& signature, const Slots& operands);
  void probe(const Signature& signature, const Slots& operands, const Slots& results);
  void constrain_as_probed(const Signature& signature, Slots& results) const;

  hlo::Module module_;
  const Settings& settings_;
  Purpose purpose_;
  const Propagated* propagated_;
  Path path_;                  // Of the instruction that is being emitted.
  bool in_composite_ = false;  // A composite cannot return check flags, so its caller emits the checks again.
  bool in_kernel_ = false;     // In what a kernel emits, where no kernel applies: it may use the op that it replaces.
  bool in_region_ = false;     // In a branch or a loop, whose values no probe can return.
  bool repeating_ = false;
  hlo::Value token_;
  /// The result of the latest matrix product, and that of the last one before the latest collective.
  hlo::Value product_, earlier_product_;
  hlo::Values flags_;
  size_t noted_flags_ = 0;
  std::map<int, Passed> passed_;  // By thread, for the flags that have been noted.
  int thread_ = 0;                // These two are of the instruction that is being emitted.
  std::span<const Graph::Guard> guards_;
  std::map<std::string, size_t> sites_;
  std::map<std::string, uint64_t> value_numbers_;
  uint64_t next_value_number_ = 1;
  uint64_t instruction_number_ = 0;  // The value number of the first result of the instruction that is being emitted.
};

/// For each instruction, whether it only prepares the graph's inputs for a collective, as by casting and joining them.
std::vector<bool> packs_inputs_for_a_collective(const Graph& graph);

hlo::Values values_of(const Slots& slots);
/// Spreads values over a signature's results, some of which may be None.
Slots spread(const Signature& signature, const hlo::Values& defined);
/// A number as a constant of the current function.
Slot as_constant(const Number& number);

}  // namespace lazuli::graph
