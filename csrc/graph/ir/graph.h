// A Graph is the structure of some recorded nodes, without their data: what is compiled, printed, or kept as a body.
#pragma once

#include <span>

#include "graph/ir/node.h"

namespace lazuli::graph {

struct Graph {
  struct Input {
    enum class Kind : uint8_t { Array, Number, RandomKey };
    Kind kind = Kind::Array;
    /// Nothing outside the graph can reach this array, so its buffer may be donated.
    bool donatable = false;
    const hlo::Sharding* sharding = hlo::Sharding::unmarked();
    /// A number's value, under `Settings::constant_numbers`.
    std::shared_ptr<const Number> constant{};
    /// As its buffer is stored.
    bool channels_last = false;
  };
  struct Instruction {
    SignaturePtr signature;
    int first_operand, first_result;
    int64_t offset;
    SourcePtr source;
    /// Which of the graph's threads recorded it, in the order of their first instructions.
    int thread = 0;
  };
  /// The instruction's result is this operand instead, if it or an earlier one of its thread has failed.
  struct Guard {
    int instruction, result, operand;
  };

  /// A value's id is `~i` for input i, and `first_result + i` for result i of an instruction.
  std::span<const int> operands_of(const Instruction& instruction) const {
    return std::span(operands).subspan(instruction.first_operand, instruction.signature->operands.size());
  }
  /// The instruction that makes a value.
  size_t producer(int id) const;
  /// The type of an instruction's result.
  const Type& type_of(int id) const;
  /// As the instructions expect them. An input that is only an output gets its type from `output_types`, if given.
  std::vector<Type> input_types(std::span<const Type> output_types = {}) const;
  /// Equal for graphs that differ at most in their instructions' offsets and sources.
  std::string key() const;
  /// Equal for bodies that differ at most in their instructions' sources.
  std::string key_with_offsets() const;
  std::span<const Guard> guards_of(size_t instruction) const;

  std::vector<Input> inputs;
  std::vector<Instruction> instructions;
  std::vector<int> operands;
  std::vector<int> outputs;
  /// In the order of their instructions.
  std::vector<Guard> guards;
  /// Whether the guards also heed a failure of the run before, which is the program's last argument.
  bool follows_checks = false;
  int result_count = 0;
};

/// Whether it is a replayed step, whose body has the guards of its writes.
inline bool guards_itself(const Signature& signature) {
  const auto* body = signature.get<GraphPtr>();
  return body != nullptr && !(*body)->guards.empty();
}

/// The inputs of one of the bodies of a branch or a loop: `arguments`, then its trailing operands, of which the random
/// keys go through `fold`.
template <typename Items>
Items inputs_of_body(const Signature& signature, size_t body, Items arguments, const Items& operands, auto fold) {
  size_t next = signature.visible_operands;
  for (const GraphPtr& earlier : signature.bodies().first(body)) next += earlier->inputs.size() - arguments.size();
  for (const Graph::Input& input : std::span(signature.bodies()[body]->inputs).subspan(arguments.size())) {
    arguments.push_back(input.kind == Graph::Input::Kind::RandomKey ? fold(operands[next]) : operands[next]);
    ++next;
  }
  return arguments;
}

/// A graph with the data that it stands for.
struct Trace {
  /// A write to a storage that is still alive.
  struct Write : Graph::Guard {
    uint64_t created_at;
    bool guarded = false;
  };

  bool is_empty() const { return outputs.empty() && checks.empty(); }

  Graph graph;
  std::vector<ArrayPtr> inputs, outputs;
  /// One for each instruction, and those of them that await their checks.
  std::vector<NodePtr> nodes, checks;
  std::vector<Write> writes;
  size_t thread_count = 0;
  /// It is all that was pending at the end of a step, and not just what a host read needs.
  bool ends_a_step = false;
};

struct Failure {
  std::exception_ptr error;
  std::vector<size_t> instructions;  // Empty if the whole run failed.
  /// Whether the guards saw it. They don't see one of our own kernels run out of memory.
  bool stops_writes = true;
};

// These four need `state_mutex`.

/// The pending nodes that `arrays` depend on, oldest first.
std::vector<NodePtr> nodes_needed_by(std::span<const ArrayPtr> arrays);
/// All that `roots` need. The outputs are the arrays that something outside the graph still refers to, so that nothing
/// is computed twice. Nodes that depend on a poisoned array are left out, and their results are poisoned too.
Trace trace_to_run(std::vector<NodePtr> roots);
/// All that `outputs` need, with just those outputs.
Trace trace_to_print(std::span<const ArrayPtr> outputs);
/// The part of a scope between `arguments` and `outputs`. The inputs are the arguments, then whatever else it uses.
/// An argument may be a result of one of its nodes. It has the `checks`, and a guard for each write to the outside.
Trace trace_scope(const Scope& scope, std::span<const ArrayPtr> arguments, std::span<const ArrayPtr> outputs,
                  std::span<const NodePtr> checks);

/// Records the graph's instructions again, on other inputs, and returns its outputs.
Arrays replay(const Graph& graph, const Arrays& inputs);

}  // namespace lazuli::graph
