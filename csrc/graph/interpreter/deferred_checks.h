// On an accelerator the interpreter waits for nothing, so it treats checks as a compiled program does: each leaves a
// flag on the device, a write after it is `where(passed, new, old)`, and the flags are read once the run has ended.
#pragma once

#include <map>

#include "graph/interpreter/method.h"
#include "graph/ir/graph.h"

namespace lazuli::graph {

class DeferredChecks {
 public:
  explicit DeferredChecks(c10::Device device) : device_(device) {}

  /// What follows belongs to this instruction of the outermost graph.
  void enter(size_t instruction, int thread) { instruction_ = instruction, thread_ = thread; }
  /// Whether the thread's checks have passed so far, as a bool scalar; undefined before the first.
  const at::Tensor& passed() { return passed_[thread_]; }

  /// Screens the operands, calls `run_op` on them, and applies the guards.
  AtenArrays run(const Method& method, AtenArrays& operands, std::span<const Graph::Guard> guards,
                 const std::function<AtenArrays(AtenArrays&)>& run_op);
  /// What a guarded write through a view should write.
  at::Tensor guard_update(const Signature& write, AtenArray storage, int64_t offset, at::Tensor update);

  /// The last instruction that has one.
  std::optional<size_t> last() const;
  /// Waits for the device. The errors are the lowerings'.
  std::vector<Failure> failures() const;

 private:
  struct Check {
    size_t instruction;
    SignaturePtr signature;
    /// Undefined but for those that the check depends on.
    Tensors operands;
    at::Tensor passed;
  };

  void add(const Method& method, const Tensors& operands, const at::Tensor& passed);

  c10::Device device_;
  size_t instruction_ = 0;
  int thread_ = 0;
  std::map<int, at::Tensor> passed_;
  std::vector<Check> checks_;
};

}  // namespace lazuli::graph
