// For `torch_xla.compile(replay=True)`: what some Python code did to tensors, as one body that can be run again.
//
// Unlike other captures, this one does not know its arguments in advance, and may write them. Each storage from outside
// gets a placeholder when the code first uses it, and its content back at the end.
#pragma once

#include <unordered_map>

#include "device/record/capture.h"
#include "device/record/op_plan.h"

namespace lazuli {

class RecordedStep {
 public:
  /// Records the body, and updates the storages that it writes. `inputs` must have the `layout_key` of the recorded
  /// ones, and `numbers` replace the stand-ins. Returns new tensors for the recorded outputs, then for the leftovers.
  Tensors operator()(const Tensors& inputs, const std::vector<double>& numbers) const;

 private:
  friend class StepCapture;

  /// The storage of an operand: that of one of the inputs, or else a fixed one, which the caller does not know of.
  struct Source {
    std::optional<size_t> input;
    at::Tensor fixed;
  };
  /// A view of the storage of an operand, or of a result that is a new storage.
  struct Output {
    bool is_new;
    size_t index;
    Geometry view;
    int64_t offset;
  };

  graph::Arrays record(const Tensors& operands, const std::vector<double>& numbers,
                       const std::vector<int64_t>& keys) const;

  std::optional<graph::Body> body_;
  std::shared_ptr<OpPlan> plan_;
  /// The operands that are written come first, and so do their new values among the results.
  std::vector<Source> sources_;
  size_t written_ = 0;
  std::vector<Output> outputs_;
  std::vector<double> stand_ins_;
  std::vector<int64_t> recorded_keys_;
};

/// Captures all that this thread records, until `finish`.
class StepCapture final : StorageObserver {
 public:
  explicit StepCapture(const std::string& name);
  ~StepCapture() override;
  StepCapture(StepCapture&&) = delete;

  /// Ends the capture, and runs the step once on the code's own tensors. The code has used the distinct `stand_ins` in
  /// place of `numbers`. Returns the step, and the leftovers: a tensor for each other new storage that is still alive.
  std::pair<RecordedStep, Tensors> finish(const Tensors& inputs, const Tensors& outputs,
                                          const std::vector<double>& stand_ins, const std::vector<double>& numbers);
  /// Gives the storages their contents back, if `finish` has not.
  void end();

 private:
  /// A storage from outside.
  struct Borrowed {
    at::Tensor whole, placeholder;
    Content original;
    ArrayPtr as_given;  // Its content until the code writes it.
  };

  void made(const at::Tensor& tensor) override;
  void used(const at::Tensor& tensor) override;

  Capture capture_;
  bool active_ = true;
  uint64_t seed_, first_draw_;
  /// A weak reference keeps the address from being used again.
  std::unordered_map<const c10::StorageImpl*, c10::weak_intrusive_ptr<c10::StorageImpl>> seen_;
  std::vector<const c10::StorageImpl*> made_;
  std::vector<Borrowed> borrowed_;
};

/// Equal for lists of tensors that have the same geometry and flags, and share storages in the same way.
Key layout_key(const Tensors& tensors);

}  // namespace lazuli
