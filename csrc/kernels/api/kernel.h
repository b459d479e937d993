// Kernels written against ATen tensors. A kernel replaces a composite on the CPU platform, or if it is a
// user's, also on CUDA, where its tensors are CUDA tensors.
//
// A kernel is asked twice. `accepts` runs once for each set of types and strides, on meta tensors, and may ask for
// other memory orders. `run` runs in the compiled program or the interpreter, on CPU tensors that view their buffers.
// Operands have any strides, zero included, and must not be written; results are dense and uninitialised. It runs with
// autograd, autocast and modes off, possibly on several threads at once.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <functional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace lazuli {

/// The arguments and results of one call of an op.
class KernelCall {
 public:
  KernelCall(const c10::FunctionSchema& schema, std::vector<c10::IValue> arguments, std::vector<at::Tensor> results)
      : schema_(&schema), arguments_(std::move(arguments)), results_(std::move(results)) {}

  const c10::FunctionSchema& schema() const { return *schema_; }
  const std::vector<c10::IValue>& arguments() const { return arguments_; }
  const std::vector<at::Tensor>& results() const { return results_; }

  /// The argument that the schema calls `name`. In `accepts`, a number that is a run-time input of the graph
  /// has the value that it had when first seen.
  const c10::IValue& operator[](std::string_view name) const { return arguments_[position(name)]; }
  /// A tensor argument; undefined where the caller passed None.
  at::Tensor tensor(std::string_view name) const;
  /// Results are numbered as in the schema, with lists flattened; undefined where the op returns None.
  const at::Tensor& result(size_t index = 0) const { return results_.at(index); }

  /// For `accepts`: have this operand delivered dense, with its dimensions stored in `order`, outermost first.
  void order_operand(std::string_view name, c10::IntArrayRef order);
  /// For `accepts`: write this result with its dimensions stored in `order`. The default is eager's order.
  void order_result(size_t index, c10::IntArrayRef order);

  /// For `accepts`: whether the graph reads each result. Empty if that is not known.
  std::vector<bool> needs_result;

 private:
  friend class BoundCall;

  size_t position(std::string_view name) const;

  const c10::FunctionSchema* schema_;
  std::vector<c10::IValue> arguments_;
  std::vector<at::Tensor> results_;
};

/// How a call may be split among devices, as graph/spmd/splitting.h describes: a rule, or a function that gives one for
/// a call on whole meta tensors. `accepts` and `run` then see one device's shards.
using ShardingRule = std::variant<std::string, std::function<std::string(const KernelCall&)>>;

struct TensorKernel {
  std::function<bool(KernelCall&)> accepts;
  std::function<void(const KernelCall&)> run;
  ShardingRule split{};
};

/// As `graph::register_builtin_kernel`.
bool register_builtin_kernel(std::string_view schemas, TensorKernel kernel);
/// The same, for the calls that would otherwise go to ATen in the interpreter, and are left to XLA in a program.
bool register_interpreter_kernel(std::string_view schemas, TensorKernel kernel);

}  // namespace lazuli

/// CPU_KERNEL("aten::mm aten::mm.dtype", accepts_mm, run_mm, "ik,kj->ij");
#define CPU_KERNEL(schemas, ...)                                       \
  [[maybe_unused]] static const bool C10_ANONYMOUS_VARIABLE(kernel_) = \
      ::lazuli::register_builtin_kernel(schemas, {__VA_ARGS__})
#define INTERPRETER_KERNEL(schemas, ...)                               \
  [[maybe_unused]] static const bool C10_ANONYMOUS_VARIABLE(kernel_) = \
      ::lazuli::register_interpreter_kernel(schemas, {__VA_ARGS__})
