// What the recorder knows about an op, all of it derived from the schema and from PyTorch's kernel tables.
#pragma once

#include <ATen/Context.h>

#include "graph/aten/arguments.h"
#include "lowering/registry.h"

namespace lazuli {

struct Operator {
  explicit Operator(const c10::OperatorHandle& handle);

  /// The description of any op.
  static const Operator& of(const c10::OperatorHandle& handle);

  const c10::FunctionSchema& schema() const { return handle.schema(); }
  /// Whether a number at this position is a run-time input.
  bool takes_value(size_t position) const {
    return lowering != nullptr && position < lowering->takes_value.size() && lowering->takes_value[position];
  }
  /// The dispatch key of ATen's composite kernel, unless that is only a structured op's wrapper of its `out=` form.
  std::optional<c10::DispatchKey> composite_kernel() const;
  /// Whether it is a structured op, whose meta function checks the arguments and allocates the results.
  bool is_structured() const;
  /// The description of `functional`, which must be set.
  const Operator& functional_operator() const;

  c10::OperatorHandle handle;
  /// A copy for plans, which may outlive the registration of a custom op.
  std::shared_ptr<const c10::FunctionSchema> shared_schema = std::make_shared<c10::FunctionSchema>(schema());
  /// "aten::gelu"
  std::string name;
  const lowering::Lowering* lowering;
  /// The positions of the arguments that the op writes.
  std::vector<size_t> written;
  /// For such an op, its functional form, and for each argument of that the position of ours, if we have it.
  std::optional<c10::OperatorHandle> functional;
  std::vector<std::optional<size_t>> functional_arguments;
  std::optional<size_t> generator_argument, device_argument;
  /// An integer that is a random key, which a whole op shares with its backward op.
  std::optional<size_t> seed_argument;
  /// Which of PyTorch's TF32 flags it follows, as on CUDA. The products inside other ops are always float32.
  std::optional<at::Float32Op> tf32_flag;
  bool is_arange;
  /// Defined outside PyTorch and this backend, so that its kernel may depend on more than its arguments.
  bool is_custom;

 private:
  mutable std::atomic<const Operator*> functional_operator_ = nullptr;
};

inline bool allows_tf32(at::Float32Op flag) {
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, flag) == at::Float32Precision::TF32;
}

inline bool wants_determinism(const Operator& op) {
  const at::Context& context = at::globalContext();
  return context.deterministicAlgorithms() || (op.tf32_flag == at::Float32Op::CONV && context.deterministicCuDNN());
}

/// Whether the recorder should serve this op of ATen's. The rest are views, or plain calls of other ops.
bool is_recorded(const c10::OperatorHandle& handle);

}  // namespace lazuli
