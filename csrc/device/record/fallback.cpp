#include "device/record/fallback.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/native/CPUFallback.h>
#include <c10/util/Synchronized.h>

#include "config/callbacks.h"
#include "device/record/op_plan.h"
#include "device/record/shape_inference.h"
#include "device/tensor/generator.h"
#include "graph/aten/clean_state.h"
#include "graph/aten/host_array.h"
#include "graph/diagnostics/metrics.h"
#include "graph/exec/executor.h"
#include "graph/exec/policy.h"
#include "kernels/api/adapter.h"

namespace lazuli {
namespace {

// For an op that only reads its operands, which therefore need no copies.
void run_on_buffers(const Operator& op, Stack& stack, size_t first) {
  std::vector<ArrayPtr> arrays;  // While they are held here, no graph overwrites their buffers.
  for (const c10::IValue& argument : std::span(stack).subspan(first)) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      if (tensor.is_xla()) arrays.push_back(read(tensor));
    });
  }
  graph::launch(arrays, "the fallback of " + op.name);
  std::vector<runtime::BufferPtr> buffers = graph::buffers_of(arrays);
  HostState state;
  auto next = buffers.begin();
  for (c10::IValue& argument : std::span(stack).subspan(first)) {
    argument = map_tensors(argument, [&](const at::Tensor& t) {
      return t.is_xla() ? in_order_of(geometry_of(t), HostArray(*next++).tensor()) : t;
    });
  }
  op.handle.callBoxed(stack);
  for (c10::IValue& result : std::span(stack).subspan(first)) {
    result = map_tensors(result, [](const at::Tensor& t) { return t.to(at::kXLA); });
  }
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
    callbacks().warn_of_fallback(
        op.name + " has no lowering for these arguments, so it runs on the CPU, outside XLA's optimizations");
  }
}

void break_graph_and_run_on_cpu(const Operator& op, Stack& stack) {
  size_t first = stack.size() - op.schema().arguments().size();
  Arguments arguments = Arguments(stack).slice(first);
  report_fallback(op, arguments);
  if (op.written.empty() && !op.is_custom && shape_depends_on_data(op, arguments) && graph::may_interpret()) {
    return run_on_buffers(op, stack, first);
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
