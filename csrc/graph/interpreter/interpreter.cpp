#include "graph/interpreter/interpreter.h"

#include <ATen/ops/scalar_tensor.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <ranges>

#include "graph/aten/clean_state.h"
#include "graph/aten/host_array.h"
#include "graph/emit/module.h"
#include "graph/interpreter/control_flow.h"
#include "graph/interpreter/method.h"
#include "graph/interpreter/views.h"

namespace lazuli::graph {
namespace {

// The values of one graph or body. Each is handed to its last user, so that it is freed or reused there.
class Frame {
 public:
  Frame(const Graph& graph, HostArrays inputs) : first_result_(std::ssize(inputs)), values_(std::move(inputs)) {
    values_.resize(first_result_ + graph.result_count);
    uses_.resize(values_.size());
    for (const auto* ids : {&graph.operands, &graph.outputs}) {
      for (int id : *ids) ++uses_[index(id)];
    }
  }

  HostArrays take(std::span<const int> ids) {
    HostArrays taken;
    taken.reserve(ids.size());
    for (int id : ids) {
      HostArray& value = values_[index(id)];
      taken.push_back(--uses_[index(id)] == 0 ? std::move(value) : HostArray(value));
    }
    return taken;
  }

  /// How many uses each of the instruction's results has.
  std::span<const int> uses(const Graph::Instruction& instruction) const {
    return std::span(uses_).subspan(index(instruction.first_result));
  }

  void store(const Graph::Instruction& instruction, HostArrays results) {
    for (size_t i = 0, at = index(instruction.first_result); i < results.size(); ++i, ++at) {
      if (uses_[at] > 0) values_[at] = std::move(results[i]);
    }
  }

 private:
  size_t index(int id) const { return id < 0 ? ~id : first_result_ + id; }

  int64_t first_result_;
  HostArrays values_;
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
  HostArrays run(const Graph& graph, HostArrays inputs, std::vector<Failure>* failures = nullptr) {
    Frame frame(graph, std::move(inputs));
    for (size_t i = 0; i < graph.instructions.size(); ++i) {
      const Graph::Instruction& instruction = graph.instructions[i];
      HostArrays operands = frame.take(graph.operands_of(instruction));
      if (!std::ranges::all_of(operands, &HostArray::defined)) continue;
      try {
        frame.store(instruction, run_instruction(instruction, operands, frame.uses(instruction)));
      } catch (...) {
        if (failures == nullptr) throw;
        failures->push_back({std::current_exception(), {i}});
      }
    }
    return frame.take(graph.outputs);
  }

  void count_calls() const {
    Calls calls;
    for (const auto& [method, counts] : std::views::values(methods_)) {
      for (bool by_kernel : {false, true}) {
        if (int64_t times = counts.at(static_cast<size_t>(by_kernel)))
          calls[{method->signature->composite, method->types, by_kernel}] += times;
      }
    }
    count(calls);
  }

 private:
  struct MethodInUse {
    std::shared_ptr<const Method> method;
    /// For a composite, the calls that its definition ran, and those that a kernel did.
    std::array<int64_t, 2> calls{};
  };

  // These two may consume the operands.
  HostArrays run_instruction(const Graph::Instruction& instruction, HostArrays& operands, std::span<const int> uses) {
    const SignaturePtr& signature = instruction.signature;
    if (signature->get<View>() != nullptr) {
      HostArrays result;
      result.push_back(operands.size() == 1 ? read_view(*signature, std::move(operands[0]), instruction.offset)
                                            : write_view(*signature, std::move(operands[0]).tensor(),
                                                         instruction.offset, std::move(operands[1]).tensor()));
      return result;
    }
    MethodInUse& in_use = methods_[signature->id];
    if (!in_use.method) in_use.method = Method::of(signature, settings_);
    const Method& method = *in_use.method;
    const Offer* kernel = method.find_kernel(operands);
    if ((kernel != nullptr || method.composite) && !repeating_) ++in_use.calls.at(kernel != nullptr ? 1 : 0);
    if (kernel == nullptr) return run_definition(signature, method, operands);

    // A kernel need not make the definition's checks.
    bool unchecked = signature->checks && (method.aten == nullptr || !method.aten->can_validate() ||
                                           !method.aten->is_valid(*signature, tensors_of(operands)));
    Tensors expected;
    if (settings_->verify_kernels || unchecked) {
      auto restore = c10::make_scope_exit([&, outer = std::exchange(repeating_, true)] { repeating_ = outer; });
      HostArrays shared = operands;
      expected = tensors_of(run_definition(signature, method, shared));
    }
    HostArrays results = call(method, *kernel, operands);
    for (size_t i = 0; settings_->verify_kernels && i < results.size(); ++i) {
      if (uses[i] > 0) verify(*signature, i, HostArray(results[i]).tensor(), expected[i]);
    }
    return results;
  }

  HostArrays run_definition(const SignaturePtr& signature, const Method& method, HostArrays& operands) {
    const auto& types = signature->results;
    if (const auto* body = signature->get<GraphPtr>()) {
      HostArrays outputs = run(**body, std::move(operands));
      if (outputs.size() == types.size()) return outputs;
      HostArrays results;
      auto* next = outputs.begin();
      for (const auto& type : types) results.push_back(type ? std::move(*next++) : HostArray());
      return results;
    }
    if (const Offer* offer = method.find_definition(operands)) return call(method, *offer, operands);
    return arrays_of(run_with_aten(signature, method, tensors_of(std::move(operands))));
  }

  Tensors run_with_aten(const SignaturePtr& signature, const Method& method, Tensors operands) {
    const auto& types = signature->results;
    if (signature->get<ControlFlow>() != nullptr) {
      return run_control_flow(*signature, std::move(operands), [&](const Graph& body, Tensors inputs) {
        return tensors_of(run(body, arrays_of(std::move(inputs))));
      });
    }
    if (std::ranges::all_of(types, [](const auto& type) { return !type || type->type.numel() == 0; })) {
      return hlo::map_vector(types, [](const auto& type) { return type ? allocate(*type) : at::Tensor(); });
    }
    if (method.aten != nullptr) return method.aten->run(signature, std::move(operands));
    // The backend's own instructions are a conversion, and the content of a storage that was never written.
    at::ScalarType dtype = scalar_type_of(types[0]->type.dtype);
    return {operands.empty() ? at::scalar_tensor(0, dtype).expand(types[0]->type.shape) : operands[0].to(dtype)};
  }

  HostArrays call(const Method& method, const Offer& kernel, const HostArrays& operands) {
    const Signature& signature = *method.signature;
    if (!profiler_) return kernel.run(signature, operands);
    HostArrays results;
    as_span_of(*profiler_, span_name(signature).c_str(), [&] {
      HostState state;
      results = kernel.run(signature, operands);
    });
    return results;
  }

  std::shared_ptr<const Settings> settings_ = settings();
  std::shared_ptr<const at::ThreadLocalState> profiler_ = profiler_state();
  HostState state_;
  bool repeating_ = false;
  /// By the signature's id. Kernels' results refer to geometries that these hold.
  ska::flat_hash_map<uint64_t, MethodInUse> methods_;
};

// An input that is still in use outside keeps its own reference to its buffer, and so does not count as exclusive.
HostArrays load_inputs(const Trace& trace) {
  std::vector<runtime::BufferPtr> buffers(trace.inputs.size());
  std::unique_lock lock(state_mutex());
  for (size_t i = 0; i < buffers.size(); ++i) {
    runtime::BufferPtr& buffer = trace.inputs[i]->buffer;
    buffers[i] = trace.graph.inputs[i].donatable ? std::move(buffer) : runtime::BufferPtr(buffer);
  }
  lock.unlock();
  HostArrays inputs;
  inputs.reserve(buffers.size() + trace.graph.result_count);  // They become the frame's values.
  for (runtime::BufferPtr& buffer : buffers) {
    buffer ? inputs.emplace_back(std::move(buffer)) : inputs.emplace_back(*trace.inputs[inputs.size()]->number);
  }
  return inputs;
}

}  // namespace

Interpreted interpret(const Trace& trace) {
  Interpreted run;
  Interpreter interpreter;
  try {
    run.outputs.reserve(trace.outputs.size());
    for (HostArray& output : interpreter.run(trace.graph, load_inputs(trace), &run.failures)) {
      run.outputs.push_back(output.defined() ? std::move(output).buffer() : nullptr);
    }
  } catch (...) {
    run.failures.push_back({std::current_exception(), {}});
    run.outputs.assign(trace.outputs.size(), nullptr);
  }
  interpreter.count_calls();
  return run;
}

}  // namespace lazuli::graph
