#include "graph/exec/failures.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <deque>

#include "config/callbacks.h"
#include "graph/ir/writes.h"

namespace lazuli::graph {
namespace {

constexpr size_t kMostKept = 256;  // Threads that have ended never collect theirs.

struct Kept {
  uint64_t thread, sequence;
  std::exception_ptr error, poison;
  /// The thread must then get the error, even if another has had it.
  bool took_back_writes = false;
  bool raised = false;
};
using AllKept = std::deque<Kept>;

AllKept& kept() {
  static auto* instance = new AllKept;
  return *instance;
}

// It is only text, since a Python exception can't be dropped under a lock.
std::exception_ptr poison_for(const std::exception_ptr& error) {
  std::string cause;
  try {
    std::rethrow_exception(error);
  } catch (const c10::Error& failure) {
    cause = failure.what_without_backtrace();
  } catch (const std::exception& failure) {
    cause = failure.what();
  }
  return std::make_exception_ptr(std::runtime_error("this xla tensor was lost to an earlier failure: " + cause));
}

AllKept::iterator kept_for(uint64_t thread) { return std::ranges::find(kept(), thread, &Kept::thread); }

void forget(const AllKept::iterator& entry) {
  uint64_t thread = entry->thread;
  kept().erase(entry);
  std::lock_guard lock(state_mutex());
  resume_thread(thread);
}

// A thread keeps only its first error, of which later ones may be consequences.
void keep(Kept entry) {
  if (kept_for(entry.thread) != kept().end()) return;
  if (kept().size() == kMostKept) forget(kept().begin());
  kept().push_back(std::move(entry));
  std::lock_guard lock(state_mutex());
  stop_thread(kept().back().thread);
}

void take_back_pending_writes() {
  std::lock_guard lock(state_mutex());
  for (Kept& each : kept()) each.took_back_writes |= undo_since(each.thread, each.sequence, each.poison);
}

[[noreturn]] void deliver(const AllKept::iterator& entry) {
  std::exception_ptr error = entry->error;
  entry->raised = true;
  if (entry->thread == user_thread() || !entry->took_back_writes) forget(entry);
  callbacks().drop_lost_state();
  std::rethrow_exception(error);
}

}  // namespace

Outcome::Outcome(const Trace& trace) : outputs_(trace.outputs.begin(), trace.outputs.end()), writes_(trace.writes) {
  origins_.reserve(trace.nodes.size());
  for (const NodePtr& node : trace.nodes) origins_.push_back({node->thread, node->sequence, node->differentiates});
}

// Returns the poison of each instruction that has failed.
std::vector<std::exception_ptr> Outcome::keep_errors() {
  std::vector<std::exception_ptr> poisons(origins_.size());
  std::ranges::stable_sort(failures, {}, &Failure::instructions);
  for (const Failure& failure : failures) {
    std::exception_ptr poison = poison_for(failure.error);
    if (failure.instructions.empty()) {
      keep({launcher_, origins_.front().sequence, failure.error, poison});
      poisons.assign(origins_.size(), poison);
      stops.clear();
      break;
    }
    for (size_t instruction : failure.instructions) {
      auto [thread, sequence, differentiates] = origins_[instruction];
      keep({thread, sequence, failure.error, poison});
      if (!poisons[instruction]) poisons[instruction] = poison;
      if (failure.stops_writes) stops.try_emplace(thread, Stop{sequence, poison});
    }
  }
  return poisons;
}

std::vector<std::exception_ptr> Outcome::settle(const Graph& graph) {
  std::vector<std::exception_ptr> poisons = keep_errors();
  // A write that was skipped gives a value that its storage keeps, but from which nothing right can be computed.
  std::vector<bool> unchanged(graph.result_count);
  auto cause_of = [&](int id) {
    if (id >= 0) return poisons[graph.producer(id)];
    auto lost = lost_inputs.find(~id);
    return lost == lost_inputs.end() ? nullptr : lost->second;
  };
  auto poison_of = [&](int id) { return id >= 0 && unchanged[id] ? nullptr : cause_of(id); };
  auto write = writes_.begin();
  for (int i = 0; i < std::ssize(origins_); ++i) {
    std::span<const int> operands = graph.operands_of(graph.instructions[i]);
    for (int id : operands) poisons[i] = poisons[i] ? poisons[i] : cause_of(id);
    auto stop = stops.find(origins_[i].thread);
    bool is_stopped = stop != stops.end() && origins_[i].sequence >= stop->second.sequence;
    if (is_stopped && origins_[i].differentiates) poisons[i] = stop->second.poison;
    for (; write != writes_.end() && write->instruction == i; ++write) {
      if (!is_stopped) continue;
      bool existed = write->created_at <= stop->second.sequence;
      if (!write->guarded && !(interpreted && existed)) continue;
      if (!poisons[i]) poisons[i] = stop->second.poison;
      unchanged[graph.instructions[i].first_result + write->result] = existed && !poison_of(operands[write->operand]);
      if (auto entry = kept_for(stop->first); existed && entry != kept().end()) entry->took_back_writes = true;
    }
  }

  std::vector<std::exception_ptr> lost = hlo::map_vector(graph.outputs, poison_of);
  std::lock_guard lock(state_mutex());
  for (size_t i = 0; i < outputs_.size(); ++i) {
    ArrayPtr output = outputs_[i].lock();
    if (!output || output->poison || (output->buffer && !lost[i])) continue;
    output->poison = cause_of(graph.outputs[i]);
    output->buffer.reset();
  }
  return lost;
}

void fail_before_running(Node& node, const std::exception_ptr& error) {
  std::exception_ptr poison = poison_for(error);
  keep({node.thread, node.sequence, error, poison});
  take_back_pending_writes();  // First, while a write of its own is still known.
  std::unique_lock lock(state_mutex());
  node.lose(poison);
  lock.unlock();
  raise_own_error();
  raise_poison(poison);
}

void raise_own_error() {
  if (kept().empty()) return;
  take_back_pending_writes();
  if (auto own = kept_for(user_thread()); own != kept().end()) deliver(own);
}

void raise_poison(const std::exception_ptr& poison) {
  auto found = std::ranges::find(kept(), poison, &Kept::poison);
  if (found != kept().end() && !found->raised) deliver(found);
  std::rethrow_exception(poison);
}

}  // namespace lazuli::graph
