#include "graph/interpreter/interpreter.h"

#include <ATen/ops/scalar_tensor.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <ranges>

#include "graph/aten/clean_state.h"
#include "graph/aten/host_array.h"
#include "graph/emit/module.h"
#include "graph/interpreter/compiled_op.h"
#include "graph/interpreter/control_flow.h"
#include "graph/interpreter/frame.h"
#include "graph/interpreter/method.h"
#include "graph/interpreter/views.h"
#include "graph/ir/writes.h"

namespace lazuli::graph {
namespace {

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

// Runs `function` on the operands as tensors. If it throws, they are left as it leaves them.
HostArrays with_tensors(HostArrays& operands, const auto& function) {
  Tensors tensors = tensors_of(std::move(operands));
  try {
    return arrays_of(function(tensors));
  } catch (...) {
    operands = arrays_of(std::move(tensors));
    throw;
  }
}

class Interpreter {
 public:
  // Given `failures`, a failure stops only what depends on it, and the writes after it. Otherwise it is thrown.
  HostArrays run(const Graph& graph, HostArrays inputs, Failures* failures = nullptr) {
    Frame frame(graph, std::move(inputs));
    for (size_t i = 0; i < graph.instructions.size(); ++i) {
      const Graph::Instruction& instruction = graph.instructions[i];
      HostArrays operands = frame.take(graph.operands_of(instruction));
      auto skip = [&] {
        std::optional<HostArrays> unchanged = failures->skip(i, operands);
        if (unchanged) frame.store(instruction, std::move(*unchanged));
        return unchanged.has_value();
      };
      if (failures != nullptr && !failures->all.empty() &&
          (skip() || !std::ranges::all_of(operands, &HostArray::defined)))
        continue;
      try {
        frame.store(instruction,
                    run_instruction(graph, i, operands, frame, failures == nullptr || failures->all.empty()));
      } catch (Interrupted& step) {
        if (failures == nullptr) std::rethrow_exception(step.error);
        failures->add(step.error, i);
        frame.store(instruction, std::move(step.results));
      } catch (...) {
        if (failures == nullptr) throw;
        failures->add(std::current_exception(), i);
        skip();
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

  // These three may consume the operands.
  HostArrays run_instruction(const Graph& graph, size_t position, HostArrays& operands, Frame& frame,
                             bool all_is_well) {
    const Graph::Instruction& instruction = graph.instructions[position];
    const SignaturePtr& signature = instruction.signature;
    if (signature->get<View>() != nullptr) {
      if (operands.size() == 2) {
        return with_tensors(operands, [&](Tensors& both) {
          return Tensors{write_view(*signature, both[0], instruction.offset, std::move(both[1]))};
        });
      }
      HostArrays result;
      result.push_back(read_view(*signature, std::move(operands[0]), instruction.offset));
      if (frame.updates.array_read_by(position)) result[0] = result[0].copy(*signature->results[0]);
      return result;
    }
    if (is_assignment(*signature)) return {std::move(operands[1])};
    std::span<const int> uses = frame.uses(instruction);
    auto restore = c10::make_scope_exit([&] { first_is_free_ = false; });
    first_is_free_ = all_is_well && frame.updates.is_written_back(position) && uses[0] == 1 &&
                     is_only_view(graph.instructions[position + 1], graph, frame, operands[0]);
    // A body consumes its operands, which a write must keep in case it fails.
    bool keeps_operands = signature->may_fail && !signature->bodies().empty() && !guards_itself(*signature) &&
                          !graph.guards_of(position).empty();
    if (!keeps_operands) return run_op(signature, operands, uses);
    HostArrays shared = operands;
    return run_op(signature, shared, uses);
  }

  // Whether nothing but this write and the view that it writes back uses the storage's memory.
  static bool is_only_view(const Graph::Instruction& write, const Graph& graph, Frame& frame, HostArray& view) {
    HostArray* storage = frame.last_use_of(graph.operands_of(write)[0]);
    if (storage == nullptr) return false;
    view = {};
    bool is_exclusive = storage->is_exclusive();
    view = read_view(*write.signature, *storage, write.offset);
    return is_exclusive;
  }

  HostArrays run_op(const SignaturePtr& signature, HostArrays& operands, std::span<const int> uses) {
    MethodInUse& in_use = methods_[signature->id];
    if (!in_use.method) in_use.method = Method::of(signature, settings_);
    const Method& method = *in_use.method;
    const Offer* kernel = method.find_kernel(operands);
    if ((kernel != nullptr || method.composite) && !repeating_) ++in_use.calls.at(kernel != nullptr ? 1 : 0);
    auto is_valid = [&] {
      return method.aten != nullptr && method.aten->can_validate() &&
             method.aten->is_valid(*signature, tensors_of(operands));
    };
    bool only_checks = std::ranges::none_of(uses.first(signature->results.size()), std::identity());
    if (only_checks && is_valid()) return {};
    if (kernel == nullptr) return run_definition(signature, method, operands);

    bool unchecked = signature->checks && !is_valid();  // A kernel need not make the definition's checks.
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
      Failures failures(**body);
      HostArrays outputs = run(**body, std::move(operands), guards_itself(*signature) ? &failures : nullptr);
      if (!failures.all.empty()) throw Interrupted(failures.all.front().error, std::move(outputs));
      if (outputs.size() == types.size()) return outputs;
      HostArrays results;
      auto* next = outputs.begin();
      for (const auto& type : types) results.push_back(type ? std::move(*next++) : HostArray());
      return results;
    }
    if (const Offer* offer = method.find_definition(operands)) return call(method, *offer, operands);
    return with_tensors(operands, [&](Tensors& tensors) { return run_with_aten(signature, method, tensors); });
  }

  Tensors run_with_aten(const SignaturePtr& signature, const Method& method, Tensors& operands) {
    const auto& types = signature->results;
    if (signature->get<ControlFlow>() != nullptr) {
      return run_control_flow(*signature, std::move(operands), [&](const Graph& body, Tensors inputs) {
        return tensors_of(run(body, arrays_of(std::move(inputs))));
      });
    }
    if (std::ranges::all_of(types, [](const auto& type) { return !type || type->type.numel() == 0; })) {
      return hlo::map_vector(types, [](const auto& type) { return type ? allocate(*type) : at::Tensor(); });
    }
    if (method.aten != nullptr) return method.aten->run(signature, operands, first_is_free_);
    // The backend's own instructions are a conversion, and the content of a storage that was never written.
    at::ScalarType dtype = scalar_type_of(types[0]->type.dtype);
    if (operands.empty()) return {at::scalar_tensor(0, dtype).expand(types[0]->type.shape)};
    // For a float that these cannot hold, ATen's result depends on its place in the tensor.
    bool is_undefined = operands[0].is_floating_point() && (dtype == at::kUInt32 || dtype == at::kUInt64);
    return is_undefined ? run_compiled_op(signature, operands) : Tensors{operands[0].to(dtype)};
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
  bool first_is_free_ = false;  // The current instruction may overwrite its first operand, although that is a view.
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
  Failures failures(trace.graph, &trace);
  try {
    run.outputs.reserve(trace.outputs.size());
    for (HostArray& output : interpreter.run(trace.graph, load_inputs(trace), &failures)) {
      run.outputs.push_back(output.defined() ? std::move(output).buffer() : nullptr);
    }
  } catch (...) {
    failures.all.push_back({std::current_exception(), {}});
    run.outputs.assign(trace.outputs.size(), nullptr);
  }
  run.failures = std::move(failures.all);
  interpreter.count_calls();
  return run;
}

}  // namespace lazuli::graph
