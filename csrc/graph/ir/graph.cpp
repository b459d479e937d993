#include "graph/ir/graph.h"

#include <algorithm>

#include "config/settings.h"

namespace lazuli::graph {
namespace {

uint64_t walks = 0;

// Turns nodes into a Trace. Nodes older than `first_sequence` count as inputs.
class Tracer {
 public:
  explicit Tracer(uint64_t first_sequence = 0) : walk_(++walks), first_sequence_(first_sequence) {}

  void add_input(const ArrayPtr& array) {
    using Kind = Graph::Input::Kind;
    array->visit = {walk_, ~static_cast<int>(trace_.inputs.size()), 0};
    trace_.inputs.push_back(array);
    Kind scalar = array->is_random_key ? Kind::RandomKey : Kind::Number;
    trace_.graph.inputs.push_back({array->number ? scalar : Kind::Array});
  }

  void reach(const NodePtr& node) {
    if (node == nullptr || node->sequence < first_sequence_ || node->visit.walk == walk_) return;
    node->visit.walk = walk_;
    nodes_.push_back(node);
  }

  // What is already an input ends the walk, even if a node makes it.
  void reach(const ArrayPtr& array) {
    if (array->visit.walk != walk_) reach(array->node);
  }

  // Returns all that the nodes reached so far need, in the order of recording, which is a topological one.
  const std::vector<NodePtr>& reach_operands() {
    for (size_t i = 0; i < nodes_.size(); ++i) {  // NOLINT(modernize-loop-convert): it grows.
      for (const ArrayPtr& operand : nodes_[i]->operands) reach(operand);
    }
    if (!std::ranges::is_sorted(nodes_, {}, &Node::sequence)) std::ranges::sort(nodes_, {}, &Node::sequence);
    return nodes_;
  }

  void add_instructions() {
    reach_operands();
    Graph& graph = trace_.graph;
    graph.instructions.reserve(nodes_.size());
    c10::SmallVector<uint64_t, 2> threads;
    for (const NodePtr& node : nodes_) {
      node->visit.id = graph.result_count;
      auto thread = static_cast<int>(std::ranges::find(threads, node->thread) - threads.begin());
      if (thread == std::ssize(threads)) threads.push_back(node->thread);
      for (const Write& write : node->writes) {
        if (write.storage.expired()) continue;
        trace_.writes.push_back(
            {{static_cast<int>(graph.instructions.size()), write.result, write.operand}, write.created_at});
      }
      if (node->awaits_check) trace_.checks.push_back(node);
      graph.instructions.push_back({node->signature, static_cast<int>(graph.operands.size()), graph.result_count,
                                    node->offset, node->source, thread});
      graph.result_count += static_cast<int>(node->results.size());
      for (const ArrayPtr& operand : node->operands) {
        graph.operands.push_back(id_of(operand));
        ++operand->visit.uses;
      }
    }
    trace_.thread_count = threads.size();
  }

  void add_output(ArrayPtr array) {
    trace_.graph.outputs.push_back(id_of(array));
    trace_.outputs.push_back(std::move(array));
  }

  void add_live_outputs() {
    for (const NodePtr& node : nodes_) {
      for (const auto& weak : node->results) {
        ArrayPtr result = weak.lock();
        if (result && result->node && used_outside(result)) add_output(std::move(result));
      }
    }
    for (size_t i = 0; i < trace_.inputs.size(); ++i) {
      trace_.graph.inputs[i].donatable = trace_.inputs[i]->buffer && !used_outside(trace_.inputs[i]);
    }
  }

  // Poisons all that depends on a poisoned input. Returns the other nodes, or nothing if no input is poisoned.
  std::optional<std::vector<NodePtr>> propagate_poison() {
    auto lost = [](const ArrayPtr& array) { return array->poison != nullptr; };
    if (std::ranges::none_of(trace_.inputs, lost)) return std::nullopt;
    std::vector<NodePtr> survivors;
    for (const NodePtr& node : nodes_) {
      if (std::exception_ptr cause = node->poisoned_operand()) node->lose(cause);
      if (node->must_run()) survivors.push_back(node);
    }
    settle_checks();
    return survivors;
  }

  Trace finish(std::span<const ArrayPtr> outputs) {
    for (const ArrayPtr& output : outputs) reach(output);
    add_instructions();
    for (const ArrayPtr& output : outputs) add_output(output);
    return take();
  }

  // A body's inputs differ from call to call, so only a top-level graph knows their shardings.
  Trace take() {
    bool constant_numbers = settings()->constant_numbers;
    for (size_t i = 0; first_sequence_ == 0 && i < trace_.inputs.size(); ++i) {
      const runtime::BufferPtr& buffer = trace_.inputs[i]->buffer;
      Graph::Input& input = trace_.graph.inputs[i];
      if (buffer) input.sharding = runtime::sharding_of(*buffer);
      if (buffer) input.channels_last = runtime::is_channels_last(*buffer);
      if (constant_numbers && input.kind == Graph::Input::Kind::Number)
        input.constant = std::make_shared<Number>(*trace_.inputs[i]->number);
    }
    trace_.nodes = std::move(nodes_);
    return std::move(trace_);
  }

 private:
  int id_of(const ArrayPtr& array) {
    if (array->visit.walk == walk_) return array->visit.id;
    if (array->node && array->node->visit.walk == walk_) {
      array->visit = {walk_, array->node->visit.id + array->result_index, 0};
    } else {
      add_input(array);
    }
    return array->visit.id;
  }

  // Whether the array has references besides the graph's and `array` itself. A race can only err towards true.
  bool used_outside(const ArrayPtr& array) const {
    return array.use_count() - 1 > (array->visit.walk == walk_ ? array->visit.uses : 0);
  }

  uint64_t walk_;
  uint64_t first_sequence_;
  std::vector<NodePtr> nodes_;
  Trace trace_;
};

}  // namespace

size_t Graph::producer(int id) const {
  return std::ranges::upper_bound(instructions, id, {}, &Instruction::first_result) - instructions.begin() - 1;
}

const Type& Graph::type_of(int id) const {
  const Instruction& instruction = instructions[producer(id)];
  return instruction.signature->results[id - instruction.first_result]->type;
}

std::vector<Type> Graph::input_types(std::span<const Type> output_types) const {
  std::vector<Type> types(inputs.size());
  for (const Instruction& instruction : instructions) {
    std::span<const int> ids = operands_of(instruction);
    for (size_t i = 0; i < ids.size(); ++i) {
      if (ids[i] < 0) types[~ids[i]] = instruction.signature->operands[i].type;
    }
  }
  for (size_t i = 0; i < output_types.size(); ++i) {
    if (outputs[i] < 0) types[~outputs[i]] = output_types[i];
  }
  return types;
}

std::string Graph::key() const {
  std::string key;
  for (size_t count : {inputs.size(), instructions.size(), outputs.size()}) append(key, count);
  for (const Input& input : inputs) {
    append(key, input.kind);
    append(key, input.donatable);
    append(key, input.channels_last);
    append(key, reinterpret_cast<uintptr_t>(input.sharding));
    if (input.constant) input.constant->append_to(key += 'c');
  }
  for (const Instruction& instruction : instructions) append(key, instruction.signature->id);
  append(key, guards.size());
  append(key, follows_checks);
  key.append(reinterpret_cast<const char*>(guards.data()), guards.size() * sizeof(Guard));
  for (const auto* ids : {&operands, &outputs}) {
    key.append(reinterpret_cast<const char*>(ids->data()), ids->size() * sizeof(int));
  }
  if (!guards.empty() && std::ranges::any_of(instructions, &Instruction::thread)) {
    for (const Instruction& instruction : instructions) append(key, instruction.thread);
  }
  return key;
}

std::string Graph::key_with_offsets() const {
  std::string whole = key();
  for (const Instruction& instruction : instructions) append(whole, instruction.offset);
  return whole;
}

std::span<const Graph::Guard> Graph::guards_of(size_t instruction) const {
  return std::ranges::equal_range(guards, static_cast<int>(instruction), {}, &Guard::instruction);
}

Trace trace_to_run(std::vector<NodePtr> roots) {
  while (true) {
    Tracer tracer;
    for (const NodePtr& root : roots) tracer.reach(root);
    tracer.add_instructions();
    if (auto survivors = tracer.propagate_poison()) {
      roots = std::move(*survivors);
      continue;
    }
    tracer.add_live_outputs();
    return tracer.take();
  }
}

std::vector<NodePtr> nodes_needed_by(std::span<const ArrayPtr> arrays) {
  Tracer tracer;
  for (const ArrayPtr& array : arrays) tracer.reach(array->node);
  return tracer.reach_operands();
}

Trace trace_to_print(std::span<const ArrayPtr> outputs) { return Tracer().finish(outputs); }

Trace trace_scope(const Scope& scope, std::span<const ArrayPtr> arguments, std::span<const ArrayPtr> outputs,
                  std::span<const NodePtr> checks) {
  Tracer tracer(scope.start);
  for (const ArrayPtr& argument : arguments) tracer.add_input(argument);
  for (const NodePtr& check : checks) tracer.reach(check);
  Trace trace = tracer.finish(outputs);
  trace.graph.guards.assign(trace.writes.begin(), trace.writes.end());
  return trace;
}

Arrays replay(const Graph& graph, const Arrays& inputs) {
  Arrays results;
  auto gather = [&](std::span<const int> ids) {
    Arrays data;
    for (int id : ids) data.push_back(id < 0 ? inputs[~id] : results[id]);
    return data;
  };
  for (const Graph::Instruction& instruction : graph.instructions) {
    results.append(record(instruction.signature, gather(graph.operands_of(instruction)), instruction.offset));
  }
  return gather(graph.outputs);
}

}  // namespace lazuli::graph
