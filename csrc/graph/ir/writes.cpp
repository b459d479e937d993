#include "graph/ir/writes.h"

#include <algorithm>
#include <atomic>
#include <ranges>
#include <set>

#include "graph/ir/kernel.h"

namespace lazuli::graph {
namespace {

std::atomic<bool> checks_in_flight = false;

std::set<uint64_t>& stopped_threads() {
  static auto* instance = new std::set<uint64_t>;
  return *instance;
}

const lowering::Lowering* assignment() {
  static const lowering::Lowering* const kLowering = lowering::find("lazuli::assign");
  return kLowering;
}

// Returns whether the node had a write to take back.
bool undo(const Node& node, uint64_t sequence) {
  bool any = false;
  for (const Write& write : node.writes) {
    std::shared_ptr<Storage> storage = write.storage.lock();
    ArrayPtr result = node.results[write.result].lock();
    if (!storage || storage->created_at > sequence || !result || !result->node) continue;
    if (storage->content.array == result) storage->content.array = node.operands[write.operand];
    any = true;
  }
  return any;
}

}  // namespace

bool may_be_undone(const Storage& storage, const ArrayPtr& old, const ArrayPtr& value) {
  if (!old) return false;
  const ScopePtr& scope = ActiveScope::current() ? ActiveScope::current() : value->scope;
  if (scope && (scope->writes != Scope::Writes::Anything || storage.created_at > scope->start)) return false;
  std::unique_lock lock(state_mutex());
  if (old->poison || (old->scope && !scope)) return false;
  if (scope || value->node || checks_in_flight || is_stopped(user_thread())) return true;
  if (value->poison) std::rethrow_exception(value->poison);
  lock.unlock();
  return anything_pending();
}

bool mark_write(const Storage& storage, const ArrayPtr& old, const ArrayPtr& value) {
  std::lock_guard lock(state_mutex());
  if (!value->node) return false;
  // An op that writes many tensors has them in the order of its results.
  const Arrays& operands = value->node->operands;
  int result = value->result_index;
  const auto* operand =
      result < std::ssize(operands) && operands[result] == old ? &operands[result] : std::ranges::find(operands, old);
  if (operand == operands.end()) return false;
  value->node->writes.push_back(
      {result, static_cast<int>(operand - operands.begin()), storage.created_at, storage.self});
  return true;
}

bool is_assignment(const Signature& signature) {
  const auto* const* lowering = signature.get<const lowering::Lowering*>();
  return lowering != nullptr && *lowering == assignment();
}

const ArrayPtr& assigned_value(const ArrayPtr& array) {
  const ArrayPtr* value = &array;
  while ((*value)->node && is_assignment(*(*value)->node->signature)) value = &(*value)->node->operands[1];
  return *value;
}

void guard_writes(Trace& trace) {
  if (trace.writes.empty()) return;
  Graph& graph = trace.graph;
  std::shared_ptr<const Settings> current = settings();
  graph.follows_checks = !trace.checks.empty() && trace.thread_count == 1 && runtime::device_type() != "CPU";
  std::vector<uint64_t> latest_risk(trace.thread_count);
  std::vector<bool> guarded(graph.result_count);
  auto write = trace.writes.begin();
  for (int i = 0; write != trace.writes.end(); ++i) {
    const Graph::Instruction& instruction = graph.instructions[i];
    const Signature& signature = *instruction.signature;
    uint64_t& risk = latest_risk[instruction.thread];
    if (signature.may_fail || current->verify_kernels || (!current->kernels.empty() && calls_out(*current, signature)))
      risk = trace.nodes[i]->sequence;
    for (; write != trace.writes.end() && write->instruction == i; ++write) {
      int old = graph.operands_of(instruction)[write->operand];
      write->guarded =
          write->created_at <= risk || (graph.follows_checks && (old < 0 || guarded[old])) || guards_itself(signature);
      guarded[instruction.first_result + write->result] = write->guarded;
      if (write->guarded) graph.guards.push_back(static_cast<const Graph::Guard&>(*write));
    }
  }
  graph.follows_checks = graph.follows_checks && !graph.guards.empty();
}

void set_checks_in_flight(bool any) { checks_in_flight = any; }
void stop_thread(uint64_t thread) { stopped_threads().insert(thread); }
void resume_thread(uint64_t thread) { stopped_threads().erase(thread); }
bool is_stopped(uint64_t thread) { return stopped_threads().contains(thread); }

bool undo_since(uint64_t thread, uint64_t sequence, const std::exception_ptr& poison) {
  std::vector<NodePtr> nodes = nodes_not_run();
  bool any = false;
  for (const NodePtr& node : std::views::reverse(nodes)) {
    if (node->thread != thread || node->sequence < sequence) continue;
    bool undone = undo(*node, sequence);
    if (undone || node->awaits_check || node->differentiates) node->lose(poison);
    any = any || undone;
  }
  for (const NodePtr& node : nodes) {
    if (std::exception_ptr cause = node->poisoned_operand()) node->lose(cause);
  }
  settle_checks();
  return any;
}

}  // namespace lazuli::graph
