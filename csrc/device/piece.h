// What a region recorded, kept as one node that can be recorded again on other tensors, at the cost of a single op.
// It is no composite: its steps are emitted in place, each with its own composite or kernel.
#pragma once

#include "device/recipe.h"
#include "device/region.h"

namespace lazuli {

class Piece {
 public:
  using Tensors = Region::Tensors;

  /// `keys` are the random keys that were drawn while recording. Each call gets others in their place.
  Piece(const Region& region, const Tensors& arguments, const Tensors& outputs, const std::vector<int64_t>& keys);

  /// What it uses of an earlier region that is still open. A call's operands are the arguments, then these.
  const Tensors& borrowed() const { return borrowed_; }
  /// Records the node. If its previous call has not been launched yet, that happens first: a loop of calls then runs
  /// one graph many times, and does not grow one without end.
  Tensors operator()(const Tensors& operands, const std::vector<int64_t>& keys);

 private:
  /// Where an operand of the node comes from.
  struct Source {
    enum class Kind : uint8_t { Operand, Key, Constant };
    Kind kind;
    size_t position = 0;
    DatumPtr constant = nullptr;
  };

  std::shared_ptr<Recipe> recipe_;
  std::vector<Source> sources_;
  Tensors borrowed_;
  std::weak_ptr<graph::Node> latest_call_;  // Guarded by the graph's state mutex.
};

}  // namespace lazuli
