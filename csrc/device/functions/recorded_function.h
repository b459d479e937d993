// A function under `torch.compile`: a body kept as one node, so that each call costs as much to record as a single op.
// It is not a composite: its instructions are emitted in place, each with its own composite or kernel.
#pragma once

#include "device/record/capture.h"
#include "device/record/op_plan.h"

namespace lazuli {

class RecordedFunction {
 public:
  /// `keys` are the random keys that were drawn while recording. Each call gets others in their place.
  RecordedFunction(const Capture& capture, const Tensors& arguments, const Tensors& outputs, const Checks& checks,
                   std::vector<int64_t> keys);

  /// What a backward pass uses of its forward pass, whose capture is still open. These follow a call's arguments.
  const Tensors& saved() const { return saved_; }
  /// Records the node. If its previous call has not been launched yet, that happens first: a loop of calls then runs
  /// one graph many times, and does not grow one without end.
  Tensors operator()(const Tensors& arguments, const std::vector<int64_t>& keys);

 private:
  graph::Body body_;
  std::shared_ptr<OpPlan> plan_;
  std::vector<int64_t> recorded_keys_;
  Tensors saved_;
  std::weak_ptr<graph::Node> latest_call_;  // Guarded by the graph's state mutex.
};

}  // namespace lazuli
