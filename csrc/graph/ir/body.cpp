#include "graph/ir/body.h"

#include <algorithm>
#include <map>
#include <utility>

namespace lazuli::graph {

using Kind = Body::Input::Kind;

Body::Body(const Scope& scope, std::span<const ArrayPtr> arguments, std::span<const ArrayPtr> outputs,
           std::span<const NodePtr> checks) {
  std::unique_lock lock(state_mutex());
  Trace trace = trace_scope(scope, arguments, outputs, checks);
  lock.unlock();
  graph = std::make_shared<const Graph>(std::move(trace.graph));
  inputs.resize(arguments.size(), {Kind::Argument, nullptr});
  for (const ArrayPtr& array : std::span(trace.inputs).subspan(arguments.size())) {
    Kind scalar = array->is_random_key ? Kind::RandomKey : Kind::Number;
    inputs.push_back({array->number ? scalar : Kind::Capture, array});
  }
}

Arrays Body::bind(Arrays arguments, const std::function<int64_t(int64_t)>& rekey) const {
  Arrays operands;
  auto* next = arguments.begin();
  for (const auto& [kind, array] : inputs) {
    if (kind == Kind::Argument) {
      operands.push_back(std::move(*next++));
    } else {
      operands.push_back(kind == Kind::RandomKey && rekey ? make_random_key(rekey(array->number->integer)) : array);
    }
  }
  return operands;
}

void Body::define(Signature& signature) const {
  std::vector<Type> results;
  for (const std::optional<Geometry>& result : signature.results) {
    if (result) results.push_back(result->type);
  }
  std::vector<Type> types = graph->input_types(results);
  for (size_t i = signature.operands.size(); i < types.size(); ++i) {
    signature.operands.push_back(Geometry::contiguous(types[i]));
  }
  const std::vector<Graph::Instruction>& all = graph->instructions;
  signature.checks = std::ranges::any_of(all, [](const Graph::Instruction& each) { return each.signature->checks; });
  signature.communicates =
      std::ranges::any_of(all, [](const Graph::Instruction& each) { return each.signature->communicates; });
  signature.may_fail =
      std::ranges::any_of(all, [](const Graph::Instruction& each) { return each.signature->may_fail; });
  signature.compound = all.size() > 1 || (all.size() == 1 && all[0].signature->compound);
  signature.definition = graph;
}

void Body::merge_equal_keys() {
  Graph merged = *graph;
  merged.inputs.clear();
  std::map<int64_t, int> keys;
  std::vector<int> new_ids;
  for (const Input& input : std::exchange(inputs, {})) {
    int next = ~static_cast<int>(inputs.size());
    int id = input.kind == Kind::RandomKey ? keys.try_emplace(input.array->number->integer, next).first->second : next;
    if (id == next) {
      inputs.push_back(input);
      merged.inputs.push_back(graph->inputs[new_ids.size()]);
    }
    new_ids.push_back(id);
  }
  for (auto* ids : {&merged.operands, &merged.outputs}) {
    for (int& id : *ids) id = id < 0 ? new_ids[~id] : id;
  }
  graph = std::make_shared<const Graph>(std::move(merged));
}

}  // namespace lazuli::graph
