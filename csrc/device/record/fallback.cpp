#include "device/record/fallback.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/empty_like.h>
#include <c10/util/Synchronized.h>

#include "config/callbacks.h"
#include "device/record/op_plan.h"
#include "device/record/shape_inference.h"
#include "device/tensor/generator.h"
#include "device/tensor/transfer.h"
#include "graph/aten/aten_array.h"
#include "graph/aten/clean_state.h"
#include "graph/diagnostics/metrics.h"
#include "graph/exec/executor.h"
#include "graph/exec/policy.h"
#include "kernels/api/adapter.h"

namespace lazuli {
namespace {

// On a device, bad data is an assertion that ruins the context. So an op runs there only if it checks nothing and has
// no indices: no integers but in its first argument, and in masks.
c10::Device device_for(const Operator& op, Arguments arguments) {
  c10::Device device = graph::may_interpret() ? runtime::aten_device().value() : at::kCPU;
  if (device.is_cpu() || !op.written.empty() || op.is_custom || op.schema().returns().empty() ||
      op.handle.hasTag(at::Tag::nondeterministic_seeded) ||
      !op.handle.hasComputedKernelForDispatchKey(dispatch_key_of(device)))
    return at::kCPU;
  for (size_t i = 0; i < arguments.size(); ++i) {
    for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
      bool is_index = i > 0 && (tensor.dtype() == at::kLong || tensor.dtype() == at::kInt);
      if (is_index || tensor.layout() != at::kStrided) device = at::kCPU;
    });
  }
  return device;
}

// `to` would leave the copy to a vendor's device, which does not know ours.
at::Tensor uploaded(const at::Tensor& result) {
  if (result.is_cpu()) return result.to(at::kXLA);
  TORCH_CHECK_NOT_IMPLEMENTED(result.layout() == at::kStrided, "the xla device has only strided tensors");
  at::Tensor tensor = at::empty_like(result, result.options().device(at::kXLA));
  if (result.numel() > 0) assign(tensor, result);
  return tensor;
}

// For an op that only reads its operands, which therefore need no copies.
void run_on_buffers(const Operator& op, Stack& stack, size_t first, c10::Device device) {
  std::vector<ArrayPtr> arrays;  // While they are held here, no graph overwrites their buffers.
  for (const c10::IValue& argument : std::span(stack).subspan(first)) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      if (tensor.is_xla()) arrays.push_back(read(tensor));
    });
  }
  try {
    graph::launch(arrays, "the fallback of " + op.name);
  } catch (const graph::NoValue& error) {
    throw graph::NoValue(op.name + " runs outside the graph, so " + error.what());
  }
  std::vector<runtime::BufferPtr> buffers = graph::buffers_of(arrays);
  HostState state;
  runtime::OnAtenDevice on_device(device);
  auto next = buffers.begin();
  Stack call;
  for (const c10::IValue& argument : std::span(stack).subspan(first)) {
    call.push_back(map_tensors(argument, [&](const at::Tensor& t) {
      return t.is_xla() ? in_order_of(geometry_of(t), AtenArray(*next++, device).tensor()) : t;
    }));
  }
  if (op.device_argument) call[*op.device_argument] = device;
  op.handle.callBoxed(call);
  stack.resize(first);
  for (const c10::IValue& result : call) stack.push_back(map_tensors(result, uploaded));
}

}  // namespace

bool can_fall_back_in_graph(const Operator& op) {
  return runtime::device_type() == "CPU" && op.handle.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU) &&
         !op.handle.hasTag(at::Tag::nondeterministic_seeded);
}

graph::KernelPtr make_fallback_kernel(const Operator& op) {
  auto run = [&op](const KernelCall& call) {
    Stack stack = call.arguments();
    if (op.device_argument) stack[*op.device_argument] = c10::Device(at::kCPU);
    op.handle.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
    copy_results(op.name, flatten_returns(stack), call.results());
  };
  return adapt_kernel({[](KernelCall& /*call*/) { return true; }, run}, Threads::OfAten);
}

void report_fallback(const Operator& op, Arguments arguments) {
  static auto& warned = *new c10::Synchronized<std::set<std::string>>;
  refuse_inside_decomposition();
  TORCH_CHECK(!settings()->strict, op.name,
              " has no lowering for these arguments and would run on the CPU, which strict mode forbids");
  graph::count(op.name);
  if ((shape_depends_on_data(op, arguments) || is_indexed_by_mask(arguments)) && graph::may_interpret()) return;
  if (warned.withLock([&](auto& names) { return names.insert(op.name).second; })) {
    c10::Device device = device_for(op, arguments);
    callbacks().warn_of_fallback(op.name + " has no lowering for these arguments, so it runs on " +
                                 (device.is_cpu() ? "the CPU" : device.str()) + ", outside XLA's optimizations");
  }
}

void break_graph_and_run_on_cpu(const Operator& op, Stack& stack) {
  size_t first = stack.size() - op.schema().arguments().size();
  Arguments arguments = Arguments(stack).slice(first);
  // It would return before its work had ended.
  TORCH_CHECK(!op.name.starts_with("c10d::") || op.name == "c10d::barrier", op.name,
              " expected a process group of the xla backend for xla tensors; call init_process_group(\"xla\")");
  report_fallback(op, arguments);
  c10::Device device = device_for(op, arguments);
  try {
    if (!device.is_cpu() ||
        (op.written.empty() && !op.is_custom && shape_depends_on_data(op, arguments) && graph::may_interpret()))
      return run_on_buffers(op, stack, first, device);
  } catch (const c10::NotImplementedError&) {
    if (device.is_cpu()) throw;  // The CPU's kernel may have the dtype.
  }
  {
    std::vector<ArrayPtr> operands;
    for (size_t i = first; i < stack.size(); ++i) {
      for_each_tensor(stack[i], [&](const at::Tensor& tensor) {
        if (ArrayPtr array = tensor.is_xla() ? read_storage(tensor) : nullptr) operands.push_back(std::move(array));
      });
    }
    try {
      graph::launch(operands, "the fallback of " + op.name);
    } catch (const graph::NoValue& error) {
      throw graph::NoValue(op.name + " runs on the CPU, so " + error.what());
    }
  }
  if (op.generator_argument) {
    c10::IValue& generator = stack[first + *op.generator_argument];
    generator = at::detail::createCPUGenerator(next_random_key(generator.toOptional<at::Generator>()));
  }
  at::native::cpu_fallback(op.handle, &stack);
}

}  // namespace lazuli
