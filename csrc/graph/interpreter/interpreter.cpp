#include "graph/interpreter/interpreter.h"

#include <ATen/ops/scalar_tensor.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <unordered_map>

#include "graph/aten/clean_state.h"
#include "graph/aten/host_buffer.h"
#include "graph/emit/module.h"
#include "graph/interpreter/control_flow.h"
#include "graph/interpreter/method.h"
#include "graph/interpreter/views.h"

namespace lazuli::graph {
namespace {

// Unrounded, as eager has it.
at::Tensor tensor_of_number(const Number& number) {
  auto holding = [](DType dtype, auto value) {
    at::Tensor tensor = allocate({{dtype, {}}, {}});
    *static_cast<decltype(value)*>(tensor.data_ptr()) = value;
    return tensor;
  };
  if (number.dtype == DType::Bool) return holding(DType::Bool, number.integer != 0);
  if (number.dtype == DType::I64) return holding(DType::I64, number.integer);
  return hlo::is_complex(number.dtype) ? holding(DType::C128, number.real) : holding(DType::F64, number.real.real());
}

// The values of one graph or body. Each is handed to its last user, so that it is freed or reused there.
class Frame {
 public:
  Frame(const Graph& graph, Tensors inputs) : first_result_(std::ssize(inputs)), values_(std::move(inputs)) {
    values_.resize(first_result_ + graph.result_count);
    uses_.resize(values_.size());
    for (const auto* ids : {&graph.operands, &graph.outputs}) {
      for (int id : *ids) ++uses_[index(id)];
    }
  }

  Tensors take(std::span<const int> ids) {
    Tensors taken;
    taken.reserve(ids.size());
    for (int id : ids) {
      at::Tensor& value = values_[index(id)];
      taken.push_back(--uses_[index(id)] == 0 ? std::move(value) : at::Tensor(value));
    }
    return taken;
  }

  /// How many uses each of the instruction's results has.
  std::span<const int> uses(const Graph::Instruction& instruction) const {
    return std::span(uses_).subspan(index(instruction.first_result));
  }

  void store(const Graph::Instruction& instruction, Tensors results) {
    for (size_t i = 0, at = index(instruction.first_result); i < results.size(); ++i, ++at) {
      if (uses_[at] > 0) values_[at] = std::move(results[i]);
    }
  }

 private:
  size_t index(int id) const { return id < 0 ? ~id : first_result_ + id; }

  int64_t first_result_;
  Tensors values_;
  std::vector<int> uses_;
};

// As `Emitter::verify` does in a compiled program.
void verify(const Signature& signature, size_t index, const at::Tensor& actual, const at::Tensor& expected) {
  if (expected.numel() == 0) return;
  at::ScalarType wide = expected.is_complex() ? at::kComplexDouble : at::kDouble;
  at::Tensor a = actual.to(wide);
  at::Tensor b = expected.to(wide);
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  at::Tensor difference = a.sub(b).abs().masked_fill(a.eq(b).logical_or(a.isnan().logical_and(b.isnan())), 0);
  auto error = difference.nan_to_num(kInfinity, kInfinity).max().item<double>();
  auto scale = b.abs().nan_to_num(0, 0).max().item<double>();
  Verification rule(signature, index);
  if (error > rule.tolerance * (scale + rule.tolerance))
    std::rethrow_exception(rule.check.error(std::bit_cast<int32_t>(static_cast<float>(error))));
}

class Interpreter {
 public:
  // A failure is traced to an instruction of the outermost graph, and stops only what depends on that.
  Tensors run(const Graph& graph, Tensors inputs, std::vector<Failure>* failures = nullptr) {
    Frame frame(graph, std::move(inputs));
    for (size_t i = 0; i < graph.instructions.size(); ++i) {
      const Graph::Instruction& instruction = graph.instructions[i];
      Tensors operands = frame.take(graph.operands_of(instruction));
      if (!std::ranges::all_of(operands, &at::Tensor::defined)) continue;
      try {
        frame.store(instruction, run_instruction(instruction, std::move(operands), frame.uses(instruction)));
      } catch (...) {
        if (failures == nullptr) throw;
        failures->push_back({std::current_exception(), {i}});
      }
    }
    return frame.take(graph.outputs);
  }

  void count_calls() const {
    Calls calls;
    for (const auto& [method, counts] : calls_) {
      for (bool by_kernel : {false, true}) {
        if (int64_t times = counts.at(static_cast<size_t>(by_kernel)))
          calls[{method->signature->composite, method->types, by_kernel}] += times;
      }
    }
    count(calls);
  }

 private:
  Tensors run_instruction(const Graph::Instruction& instruction, Tensors operands, std::span<const int> uses) {
    const SignaturePtr& signature = instruction.signature;
    if (signature->get<View>() != nullptr) {
      at::Tensor& storage = operands[0];
      storage = operands.size() == 1
                    ? read_view(*signature, std::move(storage), instruction.offset)
                    : write_view(*signature, std::move(storage), instruction.offset, std::move(operands[1]));
      operands.resize(1);
      return operands;
    }
    std::shared_ptr<const Method> method = Method::of(signature, settings_);
    const Replacement* kernel = method->find_kernel(operands);
    if ((kernel != nullptr || method->composite) && !repeating_) ++calls_[method].at(kernel != nullptr ? 1 : 0);
    if (kernel == nullptr) return run_definition(signature, *method, std::move(operands));

    // A kernel need not make the definition's checks.
    bool validated =
        method->aten != nullptr && method->aten->can_validate() && method->aten->is_valid(*signature, operands);
    Tensors expected;
    if (settings_->verify_kernels || (signature->checks && !validated)) {
      auto restore = c10::make_scope_exit([&, outer = std::exchange(repeating_, true)] { repeating_ = outer; });
      expected = run_definition(signature, *method, operands);
    }
    Tensors results = call(*method, *kernel, operands);
    for (size_t i = 0; settings_->verify_kernels && i < results.size(); ++i) {
      if (uses[i] > 0) verify(*signature, i, results[i], expected[i]);
    }
    return results;
  }

  Tensors run_definition(const SignaturePtr& signature, const Method& method, Tensors operands) {
    const auto& types = signature->results;
    if (const auto* body = signature->get<GraphPtr>()) {
      Tensors outputs = run(**body, std::move(operands));
      auto next = outputs.begin();
      return hlo::map_vector(types, [&](const auto& type) { return type ? std::move(*next++) : at::Tensor(); });
    }
    if (signature->get<ControlFlow>() != nullptr) {
      return run_control_flow(*signature, std::move(operands),
                              [&](const Graph& body, Tensors inputs) { return run(body, std::move(inputs)); });
    }
    if (signature->get<KernelPtr>() != nullptr) return call(method, method.fallback(operands), operands);
    if (std::ranges::all_of(types, [](const auto& type) { return !type || type->type.numel() == 0; })) {
      return hlo::map_vector(types, [](const auto& type) { return type ? allocate(*type) : at::Tensor(); });
    }
    if (method.aten != nullptr) return method.aten->run(signature, std::move(operands));
    // The backend's own instructions are a conversion, and the content of a storage that was never written.
    at::ScalarType dtype = scalar_type_of(types[0]->type.dtype);
    return {operands.empty() ? at::scalar_tensor(0, dtype).expand(types[0]->type.shape) : operands[0].to(dtype)};
  }

  Tensors call(const Method& method, const Replacement& replacement, Tensors& operands) {
    const Signature& signature = *method.signature;
    if (!profiler_) return run_kernel(signature, replacement, operands);
    Tensors results;
    as_span_of(*profiler_, span_name(signature).c_str(), [&] {
      HostState state;
      results = run_kernel(signature, replacement, operands);
    });
    return results;
  }

  std::shared_ptr<const Settings> settings_ = settings();
  std::shared_ptr<const at::ThreadLocalState> profiler_ = profiler_state();
  HostState state_;
  bool repeating_ = false;
  /// For each composite, the calls that its definition ran, and those that a kernel did.
  std::unordered_map<std::shared_ptr<const Method>, std::array<int64_t, 2>> calls_;
};

// `borrowed` keeps a second reference to each input that is still in use outside, so that none counts as exclusive.
Tensors load_inputs(const Trace& trace, Tensors& borrowed) {
  std::vector<runtime::BufferPtr> buffers(trace.inputs.size());
  std::unique_lock lock(state_mutex());
  for (size_t i = 0; i < buffers.size(); ++i) {
    runtime::BufferPtr& buffer = trace.inputs[i]->buffer;
    buffers[i] = trace.graph.inputs[i].donatable ? std::move(buffer) : runtime::BufferPtr(buffer);
  }
  lock.unlock();
  Tensors inputs;
  inputs.reserve(buffers.size());
  for (runtime::BufferPtr& buffer : buffers) {
    bool shared = buffer.use_count() > 1;
    inputs.push_back(buffer ? tensor_of(std::move(buffer)) : tensor_of_number(*trace.inputs[inputs.size()]->number));
    if (shared) borrowed.push_back(inputs.back());
  }
  return inputs;
}

}  // namespace

Interpreted interpret(const Trace& trace) {
  Interpreted run;
  Interpreter interpreter;
  try {
    Tensors borrowed;
    for (at::Tensor& output : interpreter.run(trace.graph, load_inputs(trace, borrowed), &run.failures)) {
      run.outputs.push_back(output.defined() ? buffer_of(std::move(output)) : nullptr);
    }
  } catch (...) {
    run.failures.push_back({std::current_exception(), {}});
    run.outputs.assign(trace.outputs.size(), nullptr);
  }
  interpreter.count_calls();
  return run;
}

}  // namespace lazuli::graph
