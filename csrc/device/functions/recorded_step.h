// For `torch_xla.compile(replay=True)`: what some Python code did to tensors, as one body that can be run again.
//
// Unlike other captures, this one does not know its arguments in advance, and may write them. Each storage from outside
// gets a placeholder when the code first uses it, and its content back at the end.
#pragma once

#include <map>
#include <unordered_map>

#include "device/record/capture.h"
#include "device/record/op_plan.h"

namespace lazuli {

class RecordedStep {
 public:
  /// Records the body, and updates the storages that it writes. `inputs` must have the `layout_key` of the recorded
  /// ones, and `numbers` are the step's numbers. Returns new tensors for the outputs, then for the leftovers.
  Tensors operator()(const Tensors& inputs, const std::vector<double>& numbers) const;

  /// For a comparison of two recordings: their ops and fixed numbers, what they have uploaded, and their operands.
  std::string graph_key() const;
  Tensors constants() const;
  Tensors operands(const Tensors& inputs) const;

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

  /// With no `numbers`, it has the recorded ones.
  graph::Arrays record(const Tensors& operands, const std::vector<double>& numbers,
                       const std::vector<int64_t>& keys) const;

  std::optional<graph::Body> body_;
  std::shared_ptr<OpPlan> plan_;
  /// The operands that are written come first, and so do their new values among the results.
  std::vector<Source> sources_;
  size_t written_ = 0;
  std::vector<Output> outputs_;
  /// For each of the body's inputs that is one of the step's numbers, which one it is.
  std::map<size_t, size_t> numbers_;
  std::vector<int64_t> recorded_keys_;
};

/// Captures all that this thread records, until `finish`.
class StepCapture final : StorageObserver {
 public:
  explicit StepCapture(const std::string& name);
  ~StepCapture() override;
  StepCapture(StepCapture&&) = delete;

  /// Takes the numbers that went into these tensors, in ops from the sequence number `first` on, for numbers of the
  /// step, which each replay gives anew. `position` says which one an argument of that name and value is.
  void take_numbers(const Tensors& tensors, uint64_t first,
                    const std::function<size_t(const std::string& name, double value)>& position);
  /// Ends the capture, and runs the step once on the code's own tensors. Returns the step, and the leftovers: a tensor
  /// for each other new storage that is still alive.
  std::pair<RecordedStep, Tensors> finish(const Tensors& inputs, const Tensors& outputs);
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
  std::unordered_map<ArrayPtr, size_t> numbers_;
};

/// Equal for lists of tensors that have the same geometry and flags, and share storages in the same way.
Key layout_key(const Tensors& tensors);

}  // namespace lazuli
