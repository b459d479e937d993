#include "graph/interpreter/loop_fusion.h"

#include <numeric>

#include "graph/interpreter/loop_builder.h"
#include "graph/interpreter/views.h"

namespace lazuli::graph {
namespace {

// The memory order of the instruction's first operand that is not broadcast.
LoopBuilder::Dims order_for(const Graph& graph, const Graph::Instruction& instruction, const Frame& frame) {
  const Type& result = instruction.signature->results[0]->type;
  for (size_t i = 0; int id : graph.operands_of(instruction)) {
    const Type& type = instruction.signature->operands[i++].type;
    if (type.rank() != result.rank() || type.numel() < result.numel()) continue;
    if (frame.peek(id).is_row_major()) break;
    return LoopBuilder::Dims(Geometry{type, frame.peek(id).strides()}.order());
  }
  LoopBuilder::Dims row_major(result.rank());
  std::iota(row_major.begin(), row_major.end(), 0);
  return row_major;
}

// The instructions of one loop, each of which has one result. The frame is unchanged until they have run.
class Stretch {
 public:
  Stretch(const Graph& graph, size_t first, Frame& frame)
      : graph_(graph),
        frame_(frame),
        first_(first),
        first_id_(instruction(0).first_result),
        builder_(instruction(0).signature->results[0]->type, order_for(graph, instruction(0), frame)) {}

  size_t size() const { return members_.size(); }

  /// These two take the next instruction, or return false, after which only `run` may be called.
  bool add_op(const LoopOp& op) {
    const Signature& signature = *instruction(size()).signature;
    std::span<const int> ids = graph_.operands_of(instruction(size()));
    auto result = builder_.add(op, signature, [&](int i) { return operand(ids[i], signature.operands[i].type); });
    if (result) members_.push_back({.columns = result});
    return result.has_value();
  }

  bool add_view() {
    const Graph::Instruction& read = instruction(size());
    const View& view = *read.signature->get<View>();
    const Geometry& layout = read.signature->operands[0];
    int base = graph_.operands_of(read)[0];
    if (view.conjugated || view.negated || view.type.dtype != layout.type.dtype ||
        frame_.updates.array_read_by(first_ + size()))
      return false;
    std::optional<Loop::Columns> columns;
    if (base < first_id_) {
      if (!frame_.peek(base).defined() || !frame_.peek(base).has_strides(layout)) return false;
    } else {
      const Member& maker = members_[base - first_id_];
      if (!maker.is_view) columns = builder_.view_of(*maker.columns, layout, view, read.offset);
      if (!columns) return false;
    }
    members_.push_back({.columns = columns, .is_view = true});
    return true;
  }

  /// Returns the number of instructions that it has run: none if ATen is faster, or there is no memory for the results.
  size_t run() {
    while (!members_.empty() && members_.back().is_view) members_.pop_back();
    if (members_.empty() || !builder_.is_faster_than_aten()) return 0;
    find_those_read_later();
    try {
      give_memory_to_results();
    } catch (const std::exception&) {
      return 0;
    }
    builder_.run();
    for (size_t i = 0; i < size(); ++i) {
      AtenArrays arrays = frame_.take(graph_.operands_of(instruction(i)));
      Member& member = members_[i];
      if (member.is_view && member.is_read_later)
        member.result = read_view(*instruction(i).signature, std::move(arrays[0]), instruction(i).offset);
      arrays.clear();
      arrays.push_back(std::move(member.result));
      frame_.store(instruction(i), std::move(arrays));
      frame_.drop_after(first_ + i);
    }
    return size();
  }

 private:
  struct Member {
    /// Nothing for a view of an array from before the loop.
    std::optional<Loop::Columns> columns;
    bool is_view = false;
    bool is_read_later = false;
    int uses_inside = 0;
    AtenArray result{};
  };

  const Graph::Instruction& instruction(size_t member) const { return graph_.instructions[first_ + member]; }

  LoopBuilder::Operand operand(int id, const Type& type) const {
    using Memory = LoopBuilder::Memory;
    using Dims = LoopBuilder::Dims;
    if (id >= first_id_) {
      if (const auto& columns = members_[id - first_id_].columns) return *columns;
      const Graph::Instruction& read = instruction(id - first_id_);
      auto* start = static_cast<std::byte*>(frame_.peek(graph_.operands_of(read)[0]).data());
      return Memory{start + read.offset * byte_size(type.dtype), type.dtype,
                    Dims(read.signature->get<View>()->strides)};
    }
    const AtenArray& array = frame_.peek(id);
    if (!array.defined()) return {};  // It has been dropped, to be computed again.
    if (!array.is_row_major()) return Memory{array.data(), array.dtype(), Dims(array.strides())};
    Memory memory{array.data(), array.dtype(), Dims(type.shape.size(), 1)};
    for (int64_t dim = type.rank() - 1; dim > 0; --dim) memory.strides[dim - 1] = memory.strides[dim] * type.shape[dim];
    return memory;
  }

  void find_those_read_later() {
    for (size_t i = size(); i-- > 0;) {
      Member& member = members_[i];
      member.is_read_later = frame_.uses_left(instruction(i).first_result) > member.uses_inside;
      if (member.is_view && member.is_read_later) continue;
      for (int id : graph_.operands_of(instruction(i))) {
        if (id >= first_id_) ++members_[id - first_id_].uses_inside;
      }
    }
  }

  // A result takes the place of an operand that the ops up to its own have read for the last time.
  void give_memory_to_results() {
    c10::SmallVector<int, 32> ids_read;
    c10::SmallVector<std::pair<const AtenArray*, const Type*>, 8> unused;
    for (size_t i = 0; i < size(); ++i) {
      Member& member = members_[i];
      if (member.is_view) continue;
      const Signature& signature = *instruction(i).signature;
      for (size_t k = 0; int id : graph_.operands_of(instruction(i))) {
        const Type& type = signature.operands[k++].type;
        if (id >= first_id_) continue;
        ids_read.push_back(id);
        if (std::ranges::count(ids_read, id) == frame_.uses_left(id) && frame_.peek(id).is_exclusive())
          unused.emplace_back(&frame_.peek(id), &type);
      }
      if (!member.is_read_later) continue;
      const Geometry& eager = *signature.results[0];
      const std::optional<Geometry> other = builder_.other_geometry(eager);
      auto* free = std::ranges::find_if(unused, [&](const auto& each) {
        const auto& [array, type] = each;
        return *type == eager.type && array->dtype() == type->dtype && array->has_strides(other ? *other : eager);
      });
      if (free != unused.end()) {
        member.result = *free->first;
        unused.erase(free);
      } else {
        member.result = other ? allocate(*other) : AtenArray::uninitialised(eager);
      }
      builder_.store(*member.columns, eager.type.dtype, member.result.data());
    }
  }

  const Graph& graph_;
  Frame& frame_;
  size_t first_;
  int first_id_;
  LoopBuilder builder_;
  c10::SmallVector<Member, 8> members_;
};

}  // namespace

size_t run_as_loop(const Graph& graph, size_t first, Frame& frame, c10::function_ref<const LoopOp*(size_t)> op_at) {
  constexpr size_t kMostInstructions = 48;
  Stretch stretch(graph, first, frame);
  for (size_t i = first; i < graph.instructions.size() && stretch.size() < kMostInstructions; ++i) {
    if (reads_a_view(*graph.instructions[i].signature)) {
      if (!stretch.add_view()) break;
    } else if (const LoopOp* op = op_at(i); op == nullptr || frame.updates.is_written_back(i) || !stretch.add_op(*op)) {
      break;
    }
    if (frame.is_peak(i)) break;  // What has been dropped until here is computed again after it.
  }
  return stretch.run();
}

}  // namespace lazuli::graph
