#include "graph/ir/node.h"

#include <ATen/record_function.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <atomic>
#include <unordered_map>
#include <utility>

#include "config/callbacks.h"
#include "config/settings.h"
#include "graph/ir/writes.h"
#include "runtime/free_list.h"

namespace lazuli::graph {
namespace {

// Larger than the training step of any model that we know of, so that a program that syncs has no other graph breaks.
constexpr size_t kMaxPendingNodes = 32768;
constexpr int kMaxPendingDepth = 8192;
constexpr int64_t kMaxPendingBytes = int64_t{1} << 30;

std::atomic<uint64_t> next_sequence = 1;
thread_local ScopePtr active_scope;

struct Pending {
  void compact() {
    std::erase_if(nodes, std::mem_fn(&std::weak_ptr<Node>::expired));
    next_compaction = nodes.size() + std::max<size_t>(nodes.size() / 8, 1024);
  }

  // The length of the longest chain of nodes. It uses their scratch space, which no traversal is using now.
  int depth() const {
    int deepest = 0;
    for (const auto& weak : nodes) {
      NodePtr node = weak.lock();
      if (!node) continue;
      node->visit.uses = 1;
      for (const ArrayPtr& operand : node->operands) {
        if (operand->node) node->visit.uses = std::max(node->visit.uses, operand->node->visit.uses + 1);
      }
      deepest = std::max(deepest, node->visit.uses);
    }
    return deepest;
  }

  // The signature that recurs least often: in a loop, one that comes once in each iteration.
  uint64_t rarest_recurring() const {
    std::unordered_map<uint64_t, int> counts;
    for (const auto& weak : nodes) {
      if (NodePtr node = weak.lock(); node && !node->signature->composite.empty()) ++counts[node->signature->id];
    }
    std::erase_if(counts, [](const auto& entry) { return entry.second < 3; });
    auto rarest = std::ranges::min_element(counts, {}, [](const auto& e) { return std::pair(e.second, e.first); });
    return rarest == counts.end() ? 0 : rarest->first;
  }

  std::vector<std::weak_ptr<Node>> nodes, handed_over;
  std::vector<NodePtr> checks;
  size_t next_compaction = 1024;
  int64_t uploaded = 0;
  size_t recorded_while_full = 0;
  uint64_t anchor = 0;
  std::atomic<bool> full = false;
};

Pending& pending() {
  static auto* instance = new Pending;
  return *instance;
}

void add_living(const std::vector<std::weak_ptr<Node>>& nodes, std::vector<NodePtr>& living) {
  living.reserve(living.size() + nodes.size());
  for (const auto& weak : nodes) {
    if (NodePtr node = weak.lock()) living.push_back(std::move(node));
  }
}

ScopePtr innermost_scope(const Signature& signature, const Arrays& operands) {
  const ScopePtr* scope = &active_scope;
  for (const ArrayPtr& operand : operands) {
    if (!operand->scope) continue;
    TORCH_CHECK(operand->scope->open, signature.op, " got a tensor that leaked from inside ", operand->scope->name,
                ": only the outputs of a composite may be used outside it");
    if (!*scope || operand->scope->start > (*scope)->start) scope = &operand->scope;
  }
  return *scope;
}

}  // namespace

Scope::Scope(std::string name, Writes writes) : name(std::move(name)), writes(writes), start(next_sequence++) {}

ActiveScope::ActiveScope(ScopePtr scope) : outer_(std::exchange(active_scope, std::move(scope))) {}
ActiveScope::~ActiveScope() { active_scope = std::move(outer_); }
const ScopePtr& ActiveScope::current() { return active_scope; }

Node::~Node() {
  thread_local Arrays* orphans = nullptr;
  Arrays own;
  Arrays& list = orphans == nullptr ? own : *orphans;
  for (ArrayPtr& operand : operands) list.push_back(std::move(operand));
  if (orphans != nullptr) return;
  orphans = &own;
  while (!own.empty()) {
    ArrayPtr last = std::move(own.back());
    own.pop_back();
  }
  orphans = nullptr;
}

std::exception_ptr Node::poisoned_operand() const {
  const auto* lost = std::ranges::find_if(operands, [](const ArrayPtr& array) { return array->poison != nullptr; });
  return lost == operands.end() ? nullptr : (*lost)->poison;
}

bool Node::must_run() const {
  return awaits_check || std::ranges::any_of(results, [](const auto& weak) {
           ArrayPtr result = weak.lock();
           return result && result->node;
         });
}

void Node::lose(const std::exception_ptr& poison) {
  for (const auto& weak : results) {
    ArrayPtr result = weak.lock();
    if (!result || !result->node) continue;
    result->poison = poison;
    result->node.reset();
  }
  writes.clear();
  awaits_check = false;
}

std::mutex& state_mutex() {
  static auto* instance = new std::mutex;
  runtime::refuse_if_forked();
  return *instance;
}

uint64_t next_sequence_number() { return next_sequence; }

uint64_t user_thread() {
  auto differentiated = torch::autograd::get_current_node();
  return differentiated ? differentiated->thread_id() : at::RecordFunction::currentThreadId();
}

ArrayPtr make_number(Number number) {
  auto array = runtime::make_recycled<LazyArray>();
  array->number = std::make_unique<Number>(number);
  return array;
}

ArrayPtr make_random_key(int64_t key) {
  ArrayPtr array = make_number({DType::I64, key});
  array->is_random_key = true;
  return array;
}

ArrayPtr make_array(runtime::BufferPtr buffer) {
  auto array = runtime::make_recycled<LazyArray>();
  array->buffer = std::move(buffer);
  return array;
}

ArrayPtr make_placeholder(ScopePtr scope) {
  auto array = runtime::make_recycled<LazyArray>();
  array->scope = std::move(scope);
  return array;
}

Arrays record(SignaturePtr signature, Arrays operands, int64_t offset) {
  ScopePtr scope = innermost_scope(*signature, operands);
  auto node = runtime::make_recycled<Node>();
  Arrays results(signature->results.size());
  node->results.resize(results.size());
  for (size_t i = 0; i < results.size(); ++i) {
    if (!signature->results[i]) continue;
    int same = signature->forwarded.empty() ? -1 : signature->forwarded[i];
    // A lowering's run-time checks must run if its result is used, even where that result is just an operand.
    bool must_run = signature->checks && signature->get<const lowering::Lowering*>() != nullptr;
    if (same >= 0 && !operands[same]->number && !must_run) {
      results[i] = operands[same];
      continue;
    }
    node->results[i] = results[i] = make_placeholder(scope);
    results[i]->node = node;
    results[i]->result_index = static_cast<int>(i);
  }
  node->signature = std::move(signature);
  node->operands = std::move(operands);
  node->offset = offset;
  node->sequence = next_sequence++;
  if (settings()->source_locations) {
    auto [file, line] = callbacks().user_line();
    node->source = std::make_shared<Source>(Source{file, line});
  }
  if (scope) {
    if (node->signature->may_fail) scope->checks.push_back(node);
    return results;
  }
  node->thread = user_thread();
  node->differentiates = torch::autograd::get_current_node() != nullptr;

  std::lock_guard lock(state_mutex());
  if (std::exception_ptr poison = node->poisoned_operand(); poison && !is_stopped(node->thread))
    std::rethrow_exception(poison);
  Pending& all = pending();
  node->awaits_check = node->signature->may_fail;
  if (node->awaits_check) all.checks.push_back(node);
  all.nodes.push_back(node);
  if (all.nodes.size() >= all.next_compaction) {
    all.compact();
    size_t size = all.nodes.size();
    if (size >= kMaxPendingNodes || (size >= kMaxPendingDepth && all.depth() >= kMaxPendingDepth)) all.full = true;
  }
  return results;
}

std::vector<NodePtr> peek_pending() {
  std::vector<NodePtr> nodes;
  add_living(pending().nodes, nodes);
  return nodes;
}

std::vector<NodePtr> nodes_not_run() {
  std::vector<NodePtr> nodes;
  add_living(pending().handed_over, nodes);
  add_living(pending().nodes, nodes);
  return nodes;
}

const std::vector<NodePtr>& pending_checks() { return pending().checks; }

void settle_checks(std::span<const NodePtr> nodes) {
  for (const NodePtr& node : nodes) node->awaits_check = false;
  std::erase_if(pending().checks, [](const NodePtr& node) { return !node->awaits_check; });
}

void forget_handed_over() { std::erase_if(pending().handed_over, std::mem_fn(&std::weak_ptr<Node>::expired)); }

std::vector<NodePtr> take_pending() {
  std::vector<NodePtr> nodes = peek_pending();
  Pending& all = pending();
  std::ranges::move(all.nodes, std::back_inserter(all.handed_over));
  all.nodes.clear();
  all.compact();
  all.uploaded = 0;
  all.recorded_while_full = 0;
  all.full = false;
  return nodes;
}

bool anything_pending() {
  std::lock_guard lock(state_mutex());
  return !pending().checks.empty() || !std::ranges::all_of(pending().nodes, std::mem_fn(&std::weak_ptr<Node>::expired));
}

bool should_launch_before(const Signature& next) {
  Pending& all = pending();
  if (!all.full || active_scope) return false;
  std::lock_guard lock(state_mutex());
  if (all.recorded_while_full++ == 0) all.anchor = all.rarest_recurring();
  return all.anchor == 0 || all.anchor == next.id || all.recorded_while_full > kMaxPendingNodes;
}

void count_upload(int64_t bytes) {
  std::lock_guard lock(state_mutex());
  Pending& all = pending();
  if (all.nodes.empty()) return;
  all.uploaded += bytes;
  if (all.uploaded < kMaxPendingBytes) return;
  // A loop that reads its results as it goes leaves nothing pending, and so keeps nothing alive.
  all.compact();
  all.full = all.nodes.size() > 16;
  if (!all.full) all.uploaded = 0;
}

}  // namespace lazuli::graph
