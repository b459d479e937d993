#include "graph/exec/rewrite.h"

#include <algorithm>
#include <ranges>

#include "graph/aten/memo.h"
#include "stablehlo/movement.h"

namespace lazuli::graph {
namespace {

std::vector<Pass>& passes() {
  static auto* instance = new std::vector<Pass>;
  return *instance;
}

SignaturePtr with_rewritten_body(const SignaturePtr& signature, const Settings& settings) {
  static auto& memo = *new Memo<SignaturePtr>(64);
  Key key;
  key.add({static_cast<int64_t>(signature->id), static_cast<int64_t>(settings.generation)});
  const SignaturePtr& rewritten = *memo.get(key, [&] {
    const Graph& graph = **signature->get<GraphPtr>();
    Trace body;
    body.graph = graph;
    run_passes(body, false);
    if (body.graph.key() == graph.key()) return std::make_shared<SignaturePtr>();
    auto copy = std::make_shared<Signature>(*signature);
    Key identity;
    identity.add({kBody, static_cast<int64_t>(signature->id)});
    identity.add_text(body.graph.key_with_offsets());
    share_id(*copy, identity);
    copy->definition = std::make_shared<const Graph>(std::move(body.graph));
    return std::make_shared<SignaturePtr>(std::move(copy));
  });
  return rewritten ? rewritten : signature;
}

}  // namespace

Rewrite::Rewrite(const Trace& trace, bool may_defer)
    : trace_(trace), may_defer_(may_defer), next_id_(trace.graph.result_count) {}

std::optional<int> Rewrite::operand(size_t instruction, std::string_view argument) const {
  int position = std::ranges::find(signature(instruction).arguments, argument, &Argument::name)->operands.at(0);
  return position < 0 ? std::nullopt : std::optional(graph().operands_of(graph().instructions[instruction])[position]);
}

hlo::Type Rewrite::type_of(int id) const {
  if (id < 0 && input_types_.empty()) input_types_ = graph().input_types();
  if (id < graph().result_count) return id < 0 ? input_types_[~id] : graph().type_of(id);
  auto gives_it = [&](const auto& entry) { return std::ranges::count(entry.second.results, id) != 0; };
  const Edit& edit = std::ranges::find_if(edits_, gives_it)->second;
  return edit.signature->results[std::ranges::find(edit.results, id) - edit.results.begin()]->type;
}

bool Rewrite::writes(size_t instruction) const {
  return !graph().guards_of(instruction).empty() ||
         std::ranges::binary_search(trace_.writes, static_cast<int>(instruction), {}, &Trace::Write::instruction);
}

std::optional<size_t> Rewrite::producer(int id) const {
  return id < 0 || writes(graph().producer(id)) ? std::nullopt : std::optional(graph().producer(id));
}

std::vector<size_t> Rewrite::readers(int id) const {
  std::vector<size_t> found;
  for (size_t i = id < 0 ? 0 : graph().producer(id); i < graph().instructions.size(); ++i) {
    if (std::ranges::count(graph().operands_of(graph().instructions[i]), id) != 0) found.push_back(i);
  }
  return found;
}

bool Rewrite::are_equal(std::optional<int> a, std::optional<int> b) const {
  if (a == b) return true;
  std::optional<size_t> i = a ? producer(*a) : std::nullopt;
  std::optional<size_t> j = b ? producer(*b) : std::nullopt;
  if (!i || !j) return false;
  const Graph::Instruction& first = graph().instructions[*i];
  const Graph::Instruction& second = graph().instructions[*j];
  return first.signature->id == second.signature->id && first.offset == second.offset && !first.signature->aten &&
         first.signature->bodies().empty() && first.signature->operands.size() == 1 &&
         are_equal(graph().operands_of(first)[0], graph().operands_of(second)[0]);
}

bool Rewrite::move_before(int id, size_t instruction) {
  constexpr size_t kMostMoved = 64;
  std::set<size_t> needed;
  for (std::vector<int> waiting{id}; !waiting.empty();) {
    int next = waiting.back();
    waiting.pop_back();
    if (next < 0) continue;
    size_t maker = graph().producer(next);
    bool is_early = moved_.contains(maker) ? moved_[maker] <= instruction : maker < instruction;
    if (is_early || !needed.insert(maker).second) continue;
    if (maker == instruction || writes(maker) || signature(maker).may_fail || edits_.contains(maker) ||
        needed.size() > kMostMoved)
      return false;
    std::ranges::copy(graph().operands_of(graph().instructions[maker]), std::back_inserter(waiting));
  }
  for (size_t each : needed) moved_[each] = instruction;
  return true;
}

void Rewrite::replace(size_t instruction, SignaturePtr signature, std::vector<int> operands, std::vector<int> results) {
  edits_[instruction] = {std::move(signature), std::move(operands), std::move(results)};
}

void Rewrite::defer(std::span<const size_t> instructions) {
  deferred_.insert(instructions.begin(), instructions.end());
}

Rewrite::Edit Rewrite::edited(size_t instruction) const {
  if (auto edit = edits_.find(instruction); edit != edits_.end()) return edit->second;
  const Graph::Instruction& old = graph().instructions[instruction];
  std::span<const int> operands = graph().operands_of(old);
  auto results =
      std::views::iota(old.first_result, result(instruction, static_cast<int>(old.signature->results.size())));
  return {old.signature, {operands.begin(), operands.end()}, {results.begin(), results.end()}};
}

// With their old ids. What a deferred instruction reads must outlast the run.
void Rewrite::set_outputs(Trace& trace) const {
  auto is_deferred = [&](int id) { return id >= 0 && deferred_.contains(graph().producer(id)); };
  for (size_t i = 0; i < graph().outputs.size(); ++i) {
    if (is_deferred(graph().outputs[i])) continue;
    trace.graph.outputs.push_back(graph().outputs[i]);
    if (!trace_.outputs.empty()) trace.outputs.push_back(trace_.outputs[i]);
  }
  for (size_t instruction : deferred_) {
    for (size_t k = 0; int id : graph().operands_of(graph().instructions[instruction])) {
      const ArrayPtr& array = trace_.nodes[instruction]->operands[k++];
      if (id < 0) trace.graph.inputs[~id].donatable = false;
      if (id < 0 || is_deferred(id) || std::ranges::count(trace.graph.outputs, id) != 0) continue;
      trace.graph.outputs.push_back(id);
      trace.outputs.push_back(array);
    }
  }
}

std::optional<Trace> Rewrite::finish() const {
  if (edits_.empty()) return std::nullopt;
  Trace trace;
  trace.graph.inputs = graph().inputs;
  trace.graph.follows_checks = graph().follows_checks;
  trace.inputs = trace_.inputs;
  trace.checks = trace_.checks;
  trace.thread_count = trace_.thread_count;
  set_outputs(trace);
  auto place = [&](size_t i) { return moved_.contains(i) ? moved_.at(i) : i; };
  hlo::Ints order = hlo::range(0, std::ssize(graph().instructions));
  std::ranges::stable_sort(order, {}, [&](size_t i) { return std::pair(place(i), !moved_.contains(i)); });

  std::vector<bool> is_read(next_id_);
  std::vector<std::pair<size_t, Edit>> kept;
  auto read = [&](const std::vector<int>& ids) {
    for (int id : ids) {
      if (id >= 0) is_read[id] = true;
    }
  };
  read(trace.graph.outputs);
  for (size_t i : std::views::reverse(order)) {
    Edit edit = edited(i);
    if (!signature(i).may_fail && !writes(i) && std::ranges::none_of(edit.results, [&](int id) { return is_read[id]; }))
      continue;
    read(edit.operands);
    kept.emplace_back(i, std::move(edit));
  }

  Graph& made = trace.graph;
  std::vector<int> new_ids(next_id_);
  std::vector<int> positions(order.size());
  auto renamed = [&](int id) { return id < 0 ? id : new_ids[id]; };
  for (auto& [i, edit] : std::views::reverse(kept)) {
    const Graph::Instruction& old = graph().instructions[i];
    positions[i] = static_cast<int>(made.instructions.size());
    made.instructions.push_back({std::move(edit.signature), static_cast<int>(made.operands.size()), made.result_count,
                                 old.offset, old.source, graph().instructions[place(i)].thread});
    std::ranges::transform(edit.operands, std::back_inserter(made.operands), renamed);
    for (int id : edit.results) new_ids[id] = made.result_count++;
    if (!trace_.nodes.empty()) trace.nodes.push_back(trace_.nodes[place(i)]);
  }
  std::ranges::transform(made.outputs, made.outputs.begin(), renamed);
  for (Graph::Guard& guard : made.guards = graph().guards) guard.instruction = positions[guard.instruction];
  for (Trace::Write& write : trace.writes = trace_.writes) write.instruction = positions[write.instruction];
  return trace;
}

bool register_pass(Pass pass) {
  passes().push_back(pass);
  return true;
}

void run_passes(Trace& trace, bool may_defer) {
  std::shared_ptr<const Settings> current = settings();
  if (current->spmd) return;  // Shardings would not propagate through the chunks of a fused op.
  for (Graph::Instruction& instruction : trace.graph.instructions) {
    const Signature& signature = *instruction.signature;
    if ((signature.replayed || signature.compile_requested) && signature.get<GraphPtr>() != nullptr)
      instruction.signature = with_rewritten_body(instruction.signature, *current);
  }
  for (const Pass& pass : passes()) {
    auto is_root = [&](const Graph::Instruction& instruction) { return pass.is_root(*instruction.signature); };
    if (std::ranges::none_of(trace.graph.instructions, is_root)) continue;
    Rewrite rewrite(trace, may_defer);
    pass.run(rewrite, *current);
    if (std::optional<Trace> rewritten = rewrite.finish()) trace = std::move(*rewritten);
  }
}

}  // namespace lazuli::graph
