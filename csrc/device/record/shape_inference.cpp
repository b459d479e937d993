#include "device/record/shape_inference.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/util/ScopeExit.h>

#include <set>

#include "device/record/dry_run.h"
#include "device/tensor/storage.h"
#include "graph/aten/clean_state.h"
#include "runtime/cpu/host.h"

namespace lazuli {
namespace {

// Meta functions skip many of eager's checks, and word the others differently. So a call that is this small also gets a
// full dry run on the CPU, which costs less than the compile that follows.
constexpr int64_t kDryRunElements = 1 << 15;

thread_local bool shapes_only = false;

int64_t count_elements(Arguments values) {
  int64_t total = 0;
  for (const c10::IValue& value : values) {
    for_each_tensor(value, [&](const at::Tensor& t) {
      total += std::min(std::max(t.numel(), geometry_of(t).span()), kDryRunElements + 1);
    });
  }
  return total;
}

Stack ask_meta(const Operator& op, Arguments arguments) {
  if (op.is_structured()) {
    // This kernel checks, allocates, and calls the `out=` form, all in C++; the Meta key's is often Python.
    Stack stack = arguments.vec();
    at::AutoDispatchBelowADInplaceOrView below;  // The arguments may be dual tensors.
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

// Programs written for accelerators use dtypes that some CPU kernels lack.
bool may_lack_a_cpu_kernel(const Operator& op, Arguments arguments) {
  bool low_precision = false;
  for (const c10::IValue& argument : arguments) {
    for_each_tensor(argument,
                    [&](const at::Tensor& t) { low_precision |= c10::isReducedFloatingType(t.scalar_type()); });
  }
  return low_precision || op.name == "aten::histc";
}

// The call with each size above `cap` made small. With `distinct`, unequal sizes stay unequal, and keep their order.
Stack scaled_down(const Operator& op, Arguments arguments, const std::set<int64_t>& sizes, int64_t cap, bool distinct) {
  auto shrink = [&](int64_t size) {
    if (size <= cap || !sizes.contains(size)) return size;
    return cap + (distinct ? 1 + std::distance(sizes.upper_bound(cap), sizes.find(size)) : 0);
  };
  auto shrink_all = [&](std::vector<int64_t> list) {
    std::ranges::transform(list, list.begin(), shrink);
    return list;
  };
  Stack small;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::IValue& value = arguments[i];
    const c10::Argument& formal = op.schema().arguments()[i];
    if (value.isIntList()) {
      small.emplace_back(shrink_all(value.toIntVector()));
    } else if (value.isInt() && !formal.real_type()->str().starts_with("Scalar") && formal.name() != "dim") {
      small.emplace_back(shrink(value.toInt()));
    } else {
      small.push_back(map_tensors(value, [&](const at::Tensor& t) {
        if (is_host_scalar(t)) return t;
        Geometry geometry = geometry_of(t);
        geometry = Geometry::ordered({geometry.type.dtype, shrink_all(geometry.type.shape)}, geometry.order());
        return make_empty(geometry.type.shape, geometry.strides, t.scalar_type());
      }));
    }
  }
  return small;
}

// The largest scaled-down call that is small enough for a dry run, and whose shapes still agree.
std::optional<Stack> find_scaled_down(const Operator& op, Arguments arguments, Arguments returns) {
  // Backward kernels trust their shapes to agree, which shrinking may spoil; and autograd gives them the right dtypes.
  if (op.name.find("_backward") != std::string::npos) return std::nullopt;
  std::set<int64_t> sizes;
  for (Arguments values : {arguments, returns}) {
    for (const c10::IValue& value : values) {
      for_each_tensor(value, [&](const at::Tensor& t) { sizes.insert(t.sizes().begin(), t.sizes().end()); });
    }
  }
  for (bool distinct : {true, false}) {
    for (int64_t cap : {256, 32, 8, 4, 2}) {
      Stack small = scaled_down(op, arguments, sizes, cap, distinct);
      int64_t room = kDryRunElements - count_elements(small);
      try {
        if (room >= 0 && count_elements(ask_meta(op, small)) <= room) return small;
      } catch (const std::exception& error) {
        if (is_interruption(error)) throw;
      }
    }
  }
  return std::nullopt;
}

// Eager makes most checks before it allocates, and a scaled-down call meets the others. Either may also fail because of
// the dummy data, so a failure is only a reason for a full dry run.
bool large_call_passes_checks(const Operator& op, Arguments arguments, Arguments returns) {
  if (!op.is_structured() && !passes_first_checks(op, arguments)) return false;
  std::optional<Stack> small = find_scaled_down(op, arguments, returns);
  return !small || runs_on_dummies(op, *small);
}

// A CPU kernel may return a defined tensor where its output mask asks for none.
Stack without_masked_results(const Operator& op, Stack returns, const std::optional<Stack>& of_meta) {
  if (!of_meta || !op.schema().argumentIndexWithName("output_mask")) return returns;
  for (size_t i = 0; i < returns.size(); ++i) {
    if (!flatten_returns({of_meta->at(i)}).at(0).defined()) returns[i] = at::Tensor();
  }
  return returns;
}

}  // namespace

bool is_indexed_by_mask(Arguments arguments) {
  bool mask = false;
  if (arguments.size() < 2 || !arguments[1].isOptionalTensorList()) return false;
  for_each_tensor(arguments[1], [&](const at::Tensor& t) { mask |= t.dtype() == at::kBool || t.dtype() == at::kByte; });
  return mask;
}

bool shape_depends_on_data(const Operator& op, Arguments arguments) {
  if (op.name == "aten::index") return is_indexed_by_mask(arguments);
  if (op.name == "aten::repeat_interleave") return arguments.back().isNone();
  return op.handle.hasTag(at::Tag::dynamic_output_shape);
}

bool inferring_shapes() { return shapes_only; }

Inferred infer(const Operator& op, Arguments arguments) {
  if (shape_depends_on_data(op, arguments)) return {std::nullopt, false};
  // A custom op need not have a fake kernel: its own then gives the shapes.
  if (op.is_custom && !op.handle.hasKernelForDispatchKey(c10::DispatchKey::Meta) && !op.composite_kernel()) return {};
  bool has_meta = op.handle.hasComputedKernelForDispatchKey(c10::DispatchKey::Meta);
  // A Meta kernel is often Python, whose first use imports Dynamo and SymPy. A small call's dry run gives the same.
  if (has_meta && op.lowering != nullptr && !op.is_structured() && can_dry_run(op) &&
      !op.schema().argumentIndexWithName("output_mask") && count_elements(arguments) <= kDryRunElements) {
    runtime::check_room_to_compile(0);
    if (std::optional<Stack> small = dry_run_if_small(op, arguments, 4 * kDryRunElements)) return {small};
  }
  std::optional<Stack> returns;
  std::exception_ptr refusal;
  try {
    if (has_meta) returns = ask_meta(op, arguments);
  } catch (const std::exception& error) {
    // `torch.library.custom_op` gives it one that says so.
    if (op.is_custom && std::string_view(error.what()).find("no fake impl registered") != std::string_view::npos)
      return {};
    refusal = std::current_exception();
  }
  for (const at::Tensor& result : flatten_returns(returns.value_or(Stack()))) {
    if (result.defined() && !result.is_nested()) check_addressable(result.sizes(), result.scalar_type());
  }
  if (!can_dry_run(op) || (refusal && op.is_structured())) {
    if (refusal) std::rethrow_exception(refusal);
    return {returns};
  }
  if (!returns && !refusal && op.lowering == nullptr) return {};
  runtime::check_room_to_compile(0);  // OpenMP too ends the process if it cannot start its threads.
  try {
    if (!returns || count_elements(arguments) + count_elements(*returns) <= kDryRunElements ||
        !large_call_passes_checks(op, arguments, *returns)) {
      return {without_masked_results(op, dry_run(op, arguments), returns), returns.has_value()};
    }
  } catch (const c10::NotImplementedError&) {
    if (!returns || op.lowering == nullptr || !may_lack_a_cpu_kernel(op, arguments)) throw;
  }
  return {returns};
}

}  // namespace lazuli
