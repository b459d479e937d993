// The interpreter's state while it runs one graph or body: the values, and the failures.
#pragma once

#include <algorithm>
#include <map>
#include <set>

#include "graph/aten/aten_array.h"
#include "graph/interpreter/rematerialization.h"
#include "graph/ir/updates.h"

namespace lazuli::graph {

/// The values of one graph or body. Each is handed to its last user, so that it is freed or reused there.
class Frame {
 public:
  Frame(const Graph& graph, AtenArrays inputs)
      : updates(graph), rematerialization_(graph), first_result_(std::ssize(inputs)), values_(std::move(inputs)) {
    values_.resize(first_result_ + graph.result_count);
    uses_.resize(values_.size());
    for (const auto* ids : {&graph.operands, &graph.outputs}) {
      for (int id : *ids) ++uses_[index(id)];
    }
    for (size_t i = 0; !rematerialization_.empty() && i < graph.inputs.size(); ++i)
      uses_[i] += graph.inputs[i].kind == Graph::Input::Kind::Number ? 1 : 0;
  }

  AtenArrays take(std::span<const int> ids) {
    AtenArrays taken;
    taken.reserve(ids.size());
    for (int id : ids) {
      AtenArray& value = values_[index(id)];
      taken.push_back(--uses_[index(id)] == 0 ? std::move(value) : AtenArray(value));
    }
    return taken;
  }

  /// How many uses each of the instruction's results has.
  std::span<const int> uses(const Graph::Instruction& instruction) const {
    return std::span(uses_).subspan(index(instruction.first_result));
  }

  void store(const Graph::Instruction& instruction, AtenArrays results) {
    for (size_t i = 0, at = index(instruction.first_result); i < results.size(); ++i, ++at) {
      if (uses_[at] > 0) values_[at] = std::move(results[i]);
    }
  }

  int uses_left(int id) const { return uses_[index(id)]; }
  /// The value, if it has one use left.
  AtenArray* last_use_of(int id) { return uses_[index(id)] == 1 ? &values_[index(id)] : nullptr; }

  /// Undefined once it has been taken for the last time, and while it is dropped.
  const AtenArray& peek(int id) const { return values_[index(id)]; }
  bool is_peak(size_t instruction) const { return rematerialization_.is_peak(instruction); }
  /// Frees what is not worth keeping from this instruction until its next use.
  void drop_after(size_t instruction) {
    for (int id : rematerialization_.dropped_after(instruction)) {
      values_[index(id)] = {};
      dropped.insert(id);
    }
  }

  LaterUpdates updates;
  std::set<int> dropped;

 private:
  size_t index(int id) const { return id < 0 ? ~id : first_result_ + id; }

  Rematerialization rematerialization_;
  int64_t first_result_;
  AtenArrays values_;
  std::vector<int> uses_;
};

/// The failures of one graph or replayed step, and the writes that they stop.
class Failures {
 public:
  explicit Failures(const Graph& graph, const Trace* trace = nullptr) : graph_(graph), trace_(trace) {}

  void add(std::exception_ptr error, size_t instruction) {
    all.push_back({std::move(error), {instruction}});
    first_.try_emplace(graph_.instructions[instruction].thread, instruction);
  }

  /// If the instruction has writes that are stopped, its results: their old values, and no others.
  std::optional<AtenArrays> skip(size_t instruction, const AtenArrays& operands) const {
    auto failed = first_.find(graph_.instructions[instruction].thread);
    if (failed == first_.end()) return std::nullopt;
    std::optional<AtenArrays> results;
    auto keep_old = [&](const Graph::Guard& write) {
      if (!results) results.emplace(graph_.instructions[instruction].signature->results.size());
      if (write.operand < std::ssize(operands)) (*results)[write.result] = operands[write.operand];
    };
    std::ranges::for_each(graph_.guards_of(instruction), keep_old);
    if (trace_ == nullptr) return results;
    // Any op can run out of memory, and so stop a write that has no guard.
    for (const Trace::Write& write :
         std::ranges::equal_range(trace_->writes, static_cast<int>(instruction), {}, &Trace::Write::instruction)) {
      if (write.created_at <= trace_->nodes[failed->second]->sequence) keep_old(write);
    }
    return results;
  }

  std::vector<Failure> all;

 private:
  const Graph& graph_;
  const Trace* trace_;
  std::map<int, size_t> first_;  // By thread.
};

/// A replayed step has failed, and these are its results: what it had written until then.
struct Interrupted : std::exception {
  Interrupted(std::exception_ptr error, AtenArrays results) : error(std::move(error)), results(std::move(results)) {}

  std::exception_ptr error;
  AtenArrays results;
};

}  // namespace lazuli::graph
