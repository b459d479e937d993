#include "device/inference.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/strides.h>

#include <map>
#include <set>

#include "device/clean_state.h"
#include "graph/executor.h"

namespace lazuli {
namespace {

// Meta functions skip many of eager's checks, and word the others differently. So a call that is this small is also
// rehearsed on the CPU, which costs less than the compile that follows.
constexpr int64_t kRehearsedElements = 1 << 15;

thread_local bool shapes_only = false;

Stack moved_to(const Operator& op, Arguments arguments, c10::DeviceType device,
               const std::function<at::Tensor(const at::Tensor&)>& stand_in) {
  Stack stack;
  for (const c10::IValue& argument : arguments) {
    stack.push_back(map_tensors(argument, [&](const at::Tensor& t) { return is_host_scalar(t) ? t : stand_in(t); }));
  }
  if (op.device_argument) stack[*op.device_argument] = c10::Device(device);
  if (op.generator_argument) {
    stack[*op.generator_argument] = device == at::kCPU ? c10::IValue(at::detail::createCPUGenerator()) : c10::IValue();
  }
  return stack;
}

Stack ask_meta(const Operator& op, Arguments arguments) {
  if (op.is_structured()) {
    // This kernel checks, allocates, and calls the `out=` form, all in C++; the Meta key's is often Python.
    Stack stack = arguments.vec();
    auto restore = c10::make_scope_exit([outer = std::exchange(shapes_only, true)] { shapes_only = outer; });
    op.handle.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional, stack);
    return stack;
  }
  Stack stack = moved_to(op, arguments, at::kMeta, [](const at::Tensor& t) {
    return at::Tensor(at::detail::empty_strided_meta(t.sizes(), t.strides(), t.scalar_type()));
  });
  op.handle.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &stack);
  return stack;
}

Stack run_on_cpu(const Operator& op, Arguments arguments,
                 const std::function<at::Tensor(const at::Tensor&)>& stand_in) {
  Stack stack = moved_to(op, arguments, at::kCPU, stand_in);
  op.handle.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  return stack;
}

// Zeros are good indices, and ones good divisors and probabilities. If both fail, the real data decides.
Stack rehearse(const Operator& op, Arguments arguments) {
  std::exception_ptr error;
  for (int fill : {0, 1}) {
    try {
      return run_on_cpu(op, arguments, [&](const at::Tensor& t) {
        return at::empty({geometry_of(t).span()}, t.scalar_type()).fill_(fill).as_strided(t.sizes(), t.strides());
      });
    } catch (const c10::NotImplementedError&) {
      throw;
    } catch (const c10::Error&) {
      error = std::current_exception();
    }
  }
  try {
    return run_on_cpu(op, arguments, [](const at::Tensor& t) { return t.is_xla() ? to_host(t) : t; });
  } catch (const graph::NoValue&) {
    std::rethrow_exception(error);
  }
}

int64_t count_elements(Arguments values) {
  int64_t total = 0;
  for (const c10::IValue& value : values) {
    for_each_tensor(value, [&](const at::Tensor& t) { total += std::max(t.numel(), geometry_of(t).span()); });
  }
  return total;
}

// Programs written for accelerators use dtypes that some CPU kernels lack.
bool may_outdo_the_cpu(const Operator& op, Arguments arguments) {
  bool low_precision = false;
  for (const c10::IValue& argument : arguments) {
    for_each_tensor(argument,
                    [&](const at::Tensor& t) { low_precision |= c10::isReducedFloatingType(t.scalar_type()); });
  }
  return low_precision || op.name == "aten::histc";
}

bool can_rehearse(const Operator& op) {
  bool draws_from_global_state = op.handle.hasTag(at::Tag::nondeterministic_seeded) && !op.generator_argument;
  return op.name.starts_with("aten::") && op.handle.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU) &&
         !draws_from_global_state;
}

// A call that is too large to rehearse still has its dtypes tried, on a small call of the same form.
void rehearse_dtypes(const Operator& op, Arguments arguments) {
  constexpr int64_t kLargestSize = 4;
  // Backward kernels trust their shapes to agree, which shrinking may spoil; and autograd gives them the right dtypes.
  if (op.name.find("_backward") != std::string::npos) return;
  std::set<int64_t> shrunk;
  Stack small;
  for (const c10::IValue& argument : arguments) {
    small.push_back(map_tensors(argument, [&](const at::Tensor& t) {
      if (is_host_scalar(t)) return t;
      c10::DimVector sizes(t.sizes());
      for (int64_t& size : sizes) {
        if (size > kLargestSize) shrunk.insert(std::exchange(size, kLargestSize));
      }
      return make_empty(sizes, c10::contiguous_strides(sizes), t.scalar_type());
    }));
  }
  for (c10::IValue& argument : small) {
    if (!argument.isIntList()) continue;
    std::vector<int64_t> sizes = argument.toIntVector();
    std::ranges::replace_if(sizes, [&](int64_t size) { return shrunk.contains(size); }, kLargestSize);
    argument = sizes;
  }
  try {
    // The CPU kernel gets only a call that is still consistent, and still small.
    if (count_elements(small) + count_elements(ask_meta(op, small)) > kRehearsedElements) return;
  } catch (const std::exception& error) {
    if (is_interruption(error)) throw;
    return;
  }
  try {
    run_on_cpu(op, small, [](const at::Tensor& t) { return at::empty(t.sizes(), t.scalar_type()).fill_(1); });
  } catch (const c10::NotImplementedError&) {
    throw;
  } catch (const std::exception& error) {
    std::string_view message = error.what();
    // Any other complaint may be the stand-ins' fault.
    if (message.substr(0, message.find('\n')).find("type") != std::string_view::npos) throw;
  }
}

bool shape_depends_on_data(const Operator& op, Arguments arguments) {
  if (op.name == "aten::index") {
    bool mask = false;
    for_each_tensor(arguments[1],
                    [&](const at::Tensor& t) { mask |= t.dtype() == at::kBool || t.dtype() == at::kByte; });
    return mask;
  }
  if (op.name == "aten::repeat_interleave") return arguments.back().isNone();
  return op.handle.hasTag(at::Tag::dynamic_output_shape);
}

}  // namespace

bool inferring_shapes() { return shapes_only; }

void rehearse_mutation(const Operator& op, Arguments arguments, Arguments twin_arguments) {
  int64_t stored = 0;
  for (const c10::IValue& argument : arguments) {
    for_each_tensor(argument,
                    [&](const at::Tensor& t) { stored += static_cast<int64_t>(t.storage().nbytes() / t.itemsize()); });
  }
  if (!can_rehearse(op) || stored > kRehearsedElements) return;
  CleanState clean;
  std::map<c10::StorageImpl*, at::Tensor> storages;
  auto aliased_zeros = [&](const at::Tensor& t) {
    at::Tensor& bytes = storages[t.storage().unsafeGetStorageImpl()];
    if (!bytes.defined()) bytes = at::empty({static_cast<int64_t>(t.storage().nbytes())}, at::kByte).zero_();
    return at::empty({0}, t.scalar_type()).set_(bytes.storage(), t.storage_offset(), t.sizes(), t.strides());
  };
  try {
    run_on_cpu(Operator::of(*op.twin), twin_arguments, aliased_zeros);
  } catch (const c10::Error&) {
    return;  // Zeros do not suit this op.
  }
  run_on_cpu(op, arguments, aliased_zeros);
}

Inferred infer(const Operator& op, Arguments arguments) {
  if (shape_depends_on_data(op, arguments)) return {std::nullopt, false};
  bool has_meta = op.handle.hasComputedKernelForDispatchKey(c10::DispatchKey::Meta);
  std::optional<Stack> returns;
  std::exception_ptr refusal;
  try {
    if (has_meta) returns = ask_meta(op, arguments);
  } catch (const std::exception&) {
    refusal = std::current_exception();
  }
  if (!can_rehearse(op) || (refusal && op.is_structured())) {
    if (refusal) std::rethrow_exception(refusal);
    return {returns};
  }
  if (!returns && !refusal && op.lowering == nullptr) return {};
  try {
    if (!returns || count_elements(arguments) + count_elements(*returns) <= kRehearsedElements) {
      return {rehearse(op, arguments), returns.has_value()};
    }
    rehearse_dtypes(op, arguments);
  } catch (const c10::NotImplementedError&) {
    if (!returns || op.lowering == nullptr || !may_outdo_the_cpu(op, arguments)) throw;
  }
  return {returns};
}

}  // namespace lazuli
