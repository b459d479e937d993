#include "graph/interpreter/interpreter.h"

#include <ATen/ops/scalar_tensor.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <ranges>

#include "graph/aten/aten_array.h"
#include "graph/aten/clean_state.h"
#include "graph/emit/module.h"
#include "graph/interpreter/compiled_op.h"
#include "graph/interpreter/control_flow.h"
#include "graph/interpreter/frame.h"
#include "graph/interpreter/loop_fusion.h"
#include "graph/interpreter/method.h"
#include "graph/interpreter/views.h"
#include "graph/ir/writes.h"
#include "runtime/cpu/allocator.h"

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

class Interpreter {
 public:
  Interpreter(c10::Device device, DeferredChecks* deferred) : device_(device), deferred_(deferred) {}

  // Given `failures`, a failure stops only what depends on it, and the writes after it. Otherwise it is thrown.
  AtenArrays run(const Graph& graph, AtenArrays inputs, Failures* failures = nullptr) {
    auto leave = c10::make_scope_exit([&, outer = depth_++] { depth_ = outer; });
    Frame frame(graph, std::move(inputs));
    for (size_t i = 0; i < graph.instructions.size(); ++i) {
      const Graph::Instruction& instruction = graph.instructions[i];
      if (deferred_ != nullptr && depth_ == 1) deferred_->enter(i, instruction.thread);
      if (!frame.dropped.empty()) restore_operands(graph, i, frame, failures);
      if (size_t fused = failures == nullptr || failures->all.empty() ? try_loop(graph, i, frame) : 0) {
        i += fused - 1;
        continue;
      }
      AtenArrays operands = frame.take(graph.operands_of(instruction));
      auto skip = [&] {
        std::optional<AtenArrays> unchanged = failures->skip(i, operands);
        if (unchanged) frame.store(instruction, std::move(*unchanged));
        return unchanged.has_value();
      };
      if (failures != nullptr && !failures->all.empty() &&
          (skip() || !std::ranges::all_of(operands, &AtenArray::defined))) {
        keep_up_with_peers(instruction.signature);
        continue;
      }
      try {
        frame.store(instruction,
                    run_instruction(graph, i, operands, frame, failures == nullptr || failures->all.empty()));
        if (failures == nullptr || failures->all.empty()) frame.drop_after(i);
      } catch (Interrupted& step) {
        if (failures == nullptr) std::rethrow_exception(step.error);
        failures->add(step.error, i);
        frame.store(instruction, std::move(step.results));
      } catch (...) {
        // After a lost peer, each later collective would wait for the time-out.
        if (failures == nullptr || instruction.signature->communicates) throw;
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
    if (fused_ > 0) count("FusedOps", fused_);
  }

 private:
  struct MethodInUse {
    std::shared_ptr<const Method> method;
    /// For a composite, the calls that its definition ran, and those that a kernel did.
    std::array<int64_t, 2> calls{};
  };

  // Collectives are matched by their order, so those that a failure has stopped still run, as in a compiled program.
  void keep_up_with_peers(const SignaturePtr& signature) {
    if (!signature->communicates) return;
    for (const GraphPtr& body : signature->bodies()) {
      for (const Graph::Instruction& instruction : body->instructions) keep_up_with_peers(instruction.signature);
    }
    if (!signature->bodies().empty()) return;
    auto zeros = [&](const Geometry& operand) { return allocate(Geometry::contiguous(operand.type), device_).zero_(); };
    run_compiled_op(signature, hlo::map_vector(signature->operands, zeros), device_);
  }

  // The number of instructions from this one on that it has run.
  size_t try_loop(const Graph& graph, size_t position, Frame& frame) {
    auto op_at = [&](size_t i) -> const LoopOp* {
      const std::optional<LoopOp>& op = method_of(graph.instructions[i].signature).method->loop_op;
      return op && (deferred_ == nullptr || graph.guards_of(i).empty()) ? &*op : nullptr;
    };
    if (!device_.is_cpu() || graph.instructions[position].signature->get<View>() != nullptr || !op_at(position))
      return 0;
    size_t done = 0;
    in_span([] { return "xla::kernel loop"; }, [&] { done = run_as_loop(graph, position, frame, op_at); });
    for (const Graph::Instruction& each : std::span(graph.instructions).subspan(position, done)) {
      if (reads_a_view(*each.signature)) continue;
      MethodInUse& in_use = method_of(each.signature);
      if (in_use.method->composite && !repeating_) ++in_use.calls[0];
      ++fused_;
    }
    return done;
  }

  void restore_operands(const Graph& graph, size_t position, Frame& frame, Failures* failures) {
    auto restore = c10::make_scope_exit([&, outer = std::exchange(repeating_, true)] { repeating_ = outer; });
    try {
      for (int id : graph.operands_of(graph.instructions[position])) {
        if (frame.dropped.contains(id)) value_again(graph, id, frame);
      }
    } catch (...) {
      if (failures == nullptr) throw;
      failures->add(std::current_exception(), position);
    }
  }

  // Undefined if a failure has lost what it takes.
  AtenArray value_again(const Graph& graph, int id, Frame& frame) {
    if (frame.peek(id).defined() || id < 0 || !is_repeatable(graph, graph.producer(id))) return frame.peek(id);
    const Graph::Instruction& instruction = graph.instructions[graph.producer(id)];
    AtenArrays operands;
    for (int operand : graph.operands_of(instruction)) operands.push_back(value_again(graph, operand, frame));
    if (!std::ranges::all_of(operands, &AtenArray::defined)) return {};
    const SignaturePtr& signature = instruction.signature;
    AtenArrays results = signature->get<View>() != nullptr
                             ? AtenArrays{read_view(*signature, std::move(operands[0]), instruction.offset)}
                             : run_op(signature, operands, std::array{1});
    if (frame.dropped.erase(id) != 0) {
      frame.store(instruction, results);
      graph::count("RematerializedValues");
    }
    return results[0];
  }

  // These three may consume the operands.
  AtenArrays run_instruction(const Graph& graph, size_t position, AtenArrays& operands, Frame& frame,
                             bool all_is_well) {
    const Graph::Instruction& instruction = graph.instructions[position];
    const SignaturePtr& signature = instruction.signature;
    std::span<const Graph::Guard> guards = graph.guards_of(position);
    if (signature->get<View>() != nullptr) {
      if (operands.size() == 2) {
        return as_tensors(operands, [&](Tensors& both) {
          both[0] = moved_to(device_, both[0]);
          if (deferred_ != nullptr && !guards.empty())
            both[1] = deferred_->guard_update(*signature, both[0], instruction.offset, std::move(both[1]));
          return AtenArrays{write_view(*signature, both[0], instruction.offset, std::move(both[1]))};
        });
      }
      AtenArrays result;
      result.push_back(read_view(*signature, std::move(operands[0]), instruction.offset));
      if (frame.updates.array_read_by(position)) result[0] = result[0].copy(*signature->results[0]);
      return result;
    }
    if (is_assignment(*signature) && deferred_ == nullptr) return {std::move(operands[1])};
    std::span<const int> uses = frame.uses(instruction);
    auto restore = c10::make_scope_exit([&] { first_is_free_ = false; });
    first_is_free_ = all_is_well && frame.updates.is_written_back(position) && uses[0] == 1 &&
                     is_only_view(graph.instructions[position + 1], graph, frame, operands[0]);
    if (deferred_ != nullptr) {
      constexpr Graph::Guard kOfTheView{0, 0, 0};  // An update in a view's own memory is already the write.
      if (first_is_free_ && !graph.guards_of(position + 1).empty()) guards = {&kOfTheView, 1};
      return run_deferring_checks(signature, operands, guards_itself(*signature) ? guards.first(0) : guards);
    }
    // A body consumes its operands, which a write must keep in case it fails.
    bool keeps_operands =
        signature->may_fail && !signature->bodies().empty() && !guards_itself(*signature) && !guards.empty();
    if (!keeps_operands) return run_op(signature, operands, uses);
    AtenArrays shared = operands;
    return run_op(signature, shared, uses);
  }

  // Whether nothing but this write and the view that it writes back uses the storage's memory.
  static bool is_only_view(const Graph::Instruction& write, const Graph& graph, Frame& frame, AtenArray& view) {
    AtenArray* storage = frame.last_use_of(graph.operands_of(write)[0]);
    if (storage == nullptr) return false;
    view = {};
    bool is_exclusive = storage->is_exclusive();
    view = read_view(*write.signature, *storage, write.offset);
    return is_exclusive;
  }

  MethodInUse& method_of(const SignaturePtr& signature) {
    MethodInUse& in_use = methods_[signature->id];
    if (!in_use.method) in_use.method = Method::of(signature, settings_);
    return in_use;
  }

  // A graph with a kernel is never interpreted on an accelerator.
  AtenArrays run_deferring_checks(const SignaturePtr& signature, AtenArrays& operands,
                                  std::span<const Graph::Guard> guards) {
    MethodInUse& in_use = method_of(signature);
    const Method& method = *in_use.method;
    if (method.composite) ++in_use.calls[0];
    return deferred_->run(method, operands, guards, [&](AtenArrays& screened) {
      return is_assignment(*signature) ? AtenArrays{std::move(screened[1])}
                                       : run_definition(signature, method, screened);
    });
  }

  AtenArrays run_op(const SignaturePtr& signature, AtenArrays& operands, std::span<const int> uses) {
    MethodInUse& in_use = method_of(signature);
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
      AtenArrays shared = operands;
      expected = tensors_of(run_definition(signature, method, shared));
    }
    AtenArrays results = call(method, *kernel, operands);
    for (size_t i = 0; settings_->verify_kernels && i < results.size(); ++i) {
      if (uses[i] > 0) verify(*signature, i, AtenArray(results[i]).tensor(), expected[i]);
    }
    return results;
  }

  AtenArrays run_definition(const SignaturePtr& signature, const Method& method, AtenArrays& operands) {
    const auto& types = signature->results;
    if (const auto* body = signature->get<GraphPtr>()) {
      Failures failures(**body);
      AtenArrays outputs = run(**body, std::move(operands), guards_itself(*signature) ? &failures : nullptr);
      if (!failures.all.empty()) throw Interrupted(failures.all.front().error, std::move(outputs));
      if (outputs.size() == types.size()) return outputs;
      AtenArrays results;
      auto* next = outputs.begin();
      for (const auto& type : types) results.push_back(type ? std::move(*next++) : AtenArray());
      return results;
    }
    if (const Offer* offer = device_.is_cpu() ? method.find_definition(operands) : nullptr)
      return call(method, *offer, operands);
    Tensors tensors = tensors_of(std::move(operands));
    try {
      return arrays_of(run_with_aten(signature, method, tensors));
    } catch (...) {
      operands = arrays_of(std::move(tensors));
      throw;
    }
  }

  Tensors run_with_aten(const SignaturePtr& signature, const Method& method, Tensors& operands) {
    const auto& types = signature->results;
    if (signature->get<ControlFlow>() != nullptr) {
      auto run_body = [&](const Graph& body, Tensors inputs) {
        return tensors_of(run(body, arrays_of(std::move(inputs))));
      };
      auto goes_on = [&](const at::Tensor& condition) {  // After a failed check, it might never end.
        bool is_unsure = deferred_ != nullptr && deferred_->passed().defined();
        return (is_unsure ? condition.logical_and(deferred_->passed()) : condition).is_nonzero();
      };
      return run_control_flow(*signature, std::move(operands), device_, run_body, goes_on);
    }
    if (std::ranges::all_of(types, [](const auto& type) { return !type || type->type.numel() == 0; })) {
      return hlo::map_vector(types, [&](const auto& type) { return type ? allocate(*type, device_) : at::Tensor(); });
    }
    if (signature->communicates) return run_compiled_op(signature, operands, device_);
    if (method.aten != nullptr)
      return method.aten->run(signature, operands, {device_, deferred_ != nullptr, first_is_free_});
    // The backend's own instructions are a conversion, and the content of a storage that was never written.
    at::ScalarType dtype = scalar_type_of(types[0]->type.dtype);
    if (operands.empty())
      return {at::scalar_tensor(0, at::TensorOptions(device_).dtype(dtype)).expand(types[0]->type.shape)};
    // For a float that these cannot hold, ATen's result depends on its place in the tensor.
    bool is_undefined = operands[0].is_floating_point() && (dtype == at::kUInt32 || dtype == at::kUInt64);
    return is_undefined ? run_compiled_op(signature, operands, device_)
                        : Tensors{moved_to(device_, operands[0].to(dtype))};
  }

  AtenArrays call(const Method& method, const Offer& kernel, const AtenArrays& operands) {
    AtenArrays results;
    in_span([&] { return span_name(*method.signature); }, [&] { results = kernel.run(*method.signature, operands); });
    return results;
  }

  void in_span(const auto& name, const auto& work) {
    if (!profiler_) return work();
    as_span_of(*profiler_, std::string(name()).c_str(), [&] {
      HostState state;
      work();
    });
  }

  c10::Device device_;
  DeferredChecks* deferred_;
  int depth_ = 0;  // Of graphs.
  int64_t fused_ = 0;
  std::shared_ptr<const Settings> settings_ = settings();
  std::shared_ptr<const at::ThreadLocalState> profiler_ = profiler_state();
  HostState state_;
  runtime::InArena in_arena_;
  bool repeating_ = false;
  bool first_is_free_ = false;  // The current instruction may overwrite its first operand, although that is a view.
  /// By the signature's id. Kernels' results refer to geometries that these hold.
  ska::flat_hash_map<uint64_t, MethodInUse> methods_;
};

// An input that is still in use outside keeps its own reference to its buffer, and so does not count as exclusive.
AtenArrays load_inputs(const Trace& trace, c10::Device device) {
  std::vector<runtime::BufferPtr> buffers(trace.inputs.size());
  std::unique_lock lock(state_mutex());
  for (size_t i = 0; i < buffers.size(); ++i) {
    runtime::BufferPtr& buffer = trace.inputs[i]->buffer;
    buffers[i] = trace.graph.inputs[i].donatable ? std::move(buffer) : runtime::BufferPtr(buffer);
  }
  lock.unlock();
  AtenArrays inputs;
  inputs.reserve(buffers.size() + trace.graph.result_count);  // They become the frame's values.
  for (runtime::BufferPtr& buffer : buffers) {
    buffer ? inputs.emplace_back(std::move(buffer), device) : inputs.emplace_back(*trace.inputs[inputs.size()]->number);
  }
  return inputs;
}

}  // namespace

Interpreted interpret(const Trace& trace, std::optional<c10::Device> accelerator) {
  Interpreted run;
  c10::Device device = accelerator.value_or(at::kCPU);
  if (accelerator) run.checks = std::make_unique<DeferredChecks>(device);
  Interpreter interpreter(device, run.checks.get());
  Failures failures(trace.graph, &trace);
  try {
    std::optional<runtime::OnAtenDevice> on_device;
    if (accelerator) on_device.emplace(device);
    run.outputs.reserve(trace.outputs.size());
    for (AtenArray& output : interpreter.run(trace.graph, load_inputs(trace, device), &failures)) {
      run.outputs.push_back(output.defined() ? std::move(output).buffer() : nullptr);
    }
    if (run.checks && !failures.all.empty())
      std::ranges::copy(run.checks->failures(), std::back_inserter(failures.all));
  } catch (...) {
    failures.all.push_back({std::current_exception(), {}});
    run.outputs.assign(trace.outputs.size(), nullptr);
  }
  run.failures = std::move(failures.all);
  if (!run.failures.empty()) run.checks.reset();
  interpreter.count_calls();
  return run;
}

}  // namespace lazuli::graph
