// Functionalization. In-place and `out=` ops need no lowerings: each is its functional form, followed by writes.
#include <ATen/MemoryOverlap.h>
#include <ATen/native/Resize.h>
#include <c10/util/hash.h>

#include <set>

#include "device/record/dry_run.h"
#include "device/record/fallback.h"
#include "device/record/recorder.h"
#include "device/record/shape_inference.h"
#include "device/tensor/transfer.h"
#include "graph/ir/repeats.h"

namespace lazuli {
namespace {

using Names = std::set<std::string, std::less<>>;

void check_overlap(const Operator& op, const at::Tensor& target, Arguments arguments) {
  static const Names kTolerant{"aten::fill_", "aten::zero_", "aten::masked_fill_", "aten::index_fill_",
                               "aten::index_put_"};
  auto check = [&](const at::Tensor& other) {
    if (other.is_xla() && !other.is_same(target) && other.is_alias_of(target) && !kTolerant.contains(op.name)) {
      at::assert_no_partial_overlap(target, other);
    }
  };
  if (!target.is_non_overlapping_and_dense() && !kTolerant.contains(op.name)) at::assert_no_internal_overlap(target);
  for (const c10::IValue& argument : arguments) {
    if (argument.isTensor()) for_each_tensor(argument, check);
  }
}

Stack functional_arguments(const Operator& op, Arguments arguments) {
  static const Names kAccumulateInOut{"aten::sum",  "aten::nansum", "aten::prod",
                                      "aten::mean", "aten::cumsum", "aten::cumprod"};
  static const Names kOverwrite{"aten::fill_",        "aten::zero_",      "aten::bernoulli_",  "aten::cauchy_",
                                "aten::exponential_", "aten::geometric_", "aten::log_normal_", "aten::normal_",
                                "aten::random_",      "aten::uniform_"};
  const c10::IValue& out = arguments[op.written[0]];
  Stack stack;
  stack.reserve(op.functional_arguments.size());
  for (size_t i = 0; i < op.functional_arguments.size(); ++i) {
    std::optional<size_t> ours = op.functional_arguments[i];
    c10::IValue& value = stack.emplace_back(ours ? arguments[*ours] : c10::IValue());
    if (!value.isNone() || !out.isTensor()) continue;
    const std::string& name = op.functional->schema().arguments()[i].name();
    if (name == "dtype" && (!ours || kAccumulateInOut.contains(op.name))) value = out.toTensor().scalar_type();
    if (name == "device") value = out.toTensor().device();
  }
  // These overwrite all of the tensor, so they neither depend on its old value nor inherit its poison.
  if (kOverwrite.contains(op.name) && out.toTensor().is_xla() && read_storage(out.toTensor())) {
    stack[0] = make_empty(out.toTensor().sizes(), out.toTensor().strides(), out.toTensor().scalar_type());
  }
  return stack;
}

// Ops differ in whether they cast to `out`, and in whether they may write what they read. A dry run decides such cases.
bool needs_dry_run(const Operator& op, const c10::IValue& target, const c10::IValue& result, Arguments arguments) {
  if (!target.isTensor() || !result.isTensor() || !result.toTensor().defined()) return false;
  const at::Tensor& written = target.toTensor();
  bool doubtful = op.schema().arguments().back().is_out() && written.dtype() != result.toTensor().dtype();
  for (const c10::IValue& argument : arguments) {
    if (&argument == &target) continue;
    for_each_tensor(argument, [&](const at::Tensor& read) {
      doubtful |= read.is_alias_of(written) && !op.handle.hasTag(at::Tag::pointwise);
    });
  }
  return doubtful;
}

// The result's whole storage, if this op has made it and it fits the target as it is.
ArrayPtr own_array(const at::Tensor& result, const at::Tensor& target, uint64_t first_node) {
  if (!result.is_xla() || result.dtype() != target.dtype()) return nullptr;
  Content content = content_of(result);
  if (!content.array || !has_layout(result, *content.layout)) return nullptr;
  std::lock_guard lock(graph::state_mutex());
  return content.array->node && content.array->node->sequence >= first_node ? content.array : nullptr;
}

void store(const Operator& op, const at::Tensor& target, const at::Tensor& result, bool is_out, Arguments arguments,
           uint64_t first_node) {
  TORCH_CHECK(target.is_xla(), "Expected all tensors to be on the same device, but ", op.name,
              " writes to a tensor on ", target.device(), " and reads from xla:0");
  TORCH_CHECK(c10::canCast(result.scalar_type(), target.scalar_type()), op.name, ": result type ", result.scalar_type(),
              " can't be cast to the desired output type ", target.scalar_type());
  check_overlap(op, target, arguments);
  if (target.sizes() != result.sizes()) {
    TORCH_CHECK(is_out, op.name, ": output with shape ", target.sizes(), " doesn't match the broadcast shape ",
                result.sizes());
    at::native::resize_output(target, result.sizes());
    target.unsafeGetTensorImpl()->set_sizes_and_strides(result.sizes(), result.strides());
  }
  ArrayPtr own = own_array(result, target, first_node);
  own ? write_result(target, std::move(own)) : assign(target, result);
}

bool writes_overlap(const Operator& op, Arguments arguments) {
  std::vector<std::tuple<const c10::StorageImpl*, int64_t, const at::Tensor*>> starts;
  for (size_t position : op.written) {
    for_each_tensor(arguments[position], [&](const at::Tensor& t) {
      starts.emplace_back(t.storage().unsafeGetStorageImpl(), t.storage_offset() * t.element_size(), &t);
    });
  }
  std::ranges::sort(starts);
  auto overlap = [](const auto& first, const auto& second) {
    auto [storage, start, tensor] = first;
    return storage == std::get<0>(second) &&
           start + geometry_of(*tensor).span() * tensor->element_size() > std::get<1>(second);
  };
  return std::ranges::adjacent_find(starts, overlap) != starts.end();
}

bool is_fused_optimizer(const Operator& op, Arguments arguments) {
  return op.functional && arguments[0].isTensorList() && op.name.ends_with('_') && op.schema().returns().empty();
}

// Its hundreds of results go straight to their storages, with no tensor for each. False if it has recorded nothing.
bool record_without_temporaries(const Operator& op, Arguments arguments) {
  c10::SmallVector<const at::Tensor*> targets;
  for (size_t position : op.written)
    for_each_tensor(arguments[position], [&](const at::Tensor& target) { targets.push_back(&target); });
  bool are_first_operands = op.written.back() + 1 == op.written.size();
  if (!are_first_operands || !std::ranges::all_of(targets, &at::Tensor::is_xla)) return false;
  prefetch_contents(targets);
  auto recorded = record_lowered(op.functional_operator(), functional_arguments(op, arguments));
  if (!recorded) return false;
  auto& [plan, results] = *recorded;
  TORCH_CHECK(targets.size() == results.size(), op.name, " expected ", results.size(), " tensors to write to, but got ",
              targets.size());
  for (int i = 0; i < std::ssize(targets); ++i) {
    check_overlap(op, *targets[i], arguments);
    if (plan->forwarded.empty() || plan->forwarded[i] != i) write_result(*targets[i], std::move(results[i]));
  }
  run_if_eager();
  return true;
}

// On an accelerator, the entries of equal layers make equal groups, which are compiled once.
std::vector<size_t> group_sizes(const Operator& op, Arguments arguments) {
  constexpr size_t kMostEntries = 64;
  constexpr int64_t kLeastEntries = 8;
  Arguments weights = arguments[0].toListRef();
  if (weights.size() > 1 && writes_overlap(op, arguments)) return std::vector<size_t>(weights.size(), 1);
  std::vector<size_t> pieces{weights.size()};
  if (weights.size() > 2 * kLeastEntries && runtime::device_type() != "CPU") {
    auto token = [](const c10::IValue& weight) {
      c10::IntArrayRef sizes = weight.toTensor().sizes();
      return graph::Token{c10::hash<c10::IntArrayRef>()(sizes)};
    };
    pieces = graph::cut_at_repeats(hlo::map_vector(weights, token), kLeastEntries);
  }
  std::vector<size_t> sizes;
  for (size_t left : pieces) {
    for (; left > 0; left -= sizes.back()) sizes.push_back(std::min(left, kMostEntries));
  }
  return sizes;
}

// A fused optimizer updates one entry of its lists after another. One node would read all before it writes any, which
// is wrong where they overlap; and XLA's time to compile a node is quadratic in its operands.
bool record_in_groups(const Operator& op, Stack& stack) {
  Arguments arguments = torch::jit::last(stack, op.schema().arguments().size());
  size_t count = arguments[0].toListRef().size();
  std::vector<size_t> sizes = group_sizes(op, arguments);
  auto is_ragged = [&](const c10::IValue& list) {
    return list.isTensorList() && !list.toListRef().empty() && list.toListRef().size() != count;
  };
  if (sizes.size() <= 1 || std::ranges::any_of(arguments, is_ragged)) return false;
  for (size_t first = 0; size_t size : sizes) {
    Stack part = arguments.vec();
    for (c10::IValue& list : part) {
      if (!list.isTensorList() || list.toListRef().empty()) continue;
      list = flatten_returns(list.toListRef().slice(first, size).vec());
    }
    record_mutation(op, part);
    first += size;
  }
  torch::jit::drop(stack, arguments.size());
  return true;
}

}  // namespace

void record_mutation(const Operator& op, Stack& stack) {
  const c10::FunctionSchema& schema = op.schema();
  Arguments arguments = torch::jit::last(stack, schema.arguments().size());
  if (is_fused_optimizer(op, arguments)) {
    if (record_in_groups(op, stack)) return;
    if (!inferring_shapes() && record_without_temporaries(op, arguments))
      return torch::jit::drop(stack, arguments.size());
  }
  // ATen implements some functional ops by calling their `out=` form, which must then not call back.
  bool has_functional = op.functional && !(is_being_decomposed(*op.functional) && op.composite_kernel());
  if (!has_functional && !inferring_shapes()) {
    std::optional<c10::DispatchKey> key = op.composite_kernel();
    return key ? op.handle.callBoxedForDispatchKey(*key, stack) : break_graph_and_run_on_cpu(op, stack);
  }

  // The functional form returns the op's new tensors, then the new value of each argument that the op writes.
  Stack results;
  if (!inferring_shapes() || !schema.arguments().back().is_out()) {
    uint64_t first_node = graph::next_sequence_number();
    results = functional_arguments(op, arguments);
    op.functional->redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::XLA), &results);
    size_t first = results.size() - op.written.size();
    for (size_t i = 0; i < op.written.size(); ++i) {
      const c10::IValue& target = arguments[op.written[i]];
      const c10::IValue& result = results[first + i];
      if (needs_dry_run(op, target, result, arguments))
        dry_run_mutation(op, arguments, functional_arguments(op, arguments));
      Arguments targets = target.isList() ? target.toListRef() : Arguments(target);
      Arguments values = result.isList() ? result.toListRef() : Arguments(result);
      TORCH_CHECK(targets.size() == values.size(), op.name, " expected ", values.size(),
                  " tensors to write to, but got ", targets.size());
      for (size_t j = 0; j < targets.size(); ++j) {
        if (!targets[j].isTensor() || !targets[j].toTensor().defined() || !values[j].toTensor().defined()) continue;
        store(op, targets[j].toTensor(), values[j].toTensor(), schema.arguments()[op.written[i]].is_out(), arguments,
              first_node);
      }
    }
  }

  c10::SmallVector<c10::IValue, 2> returns;
  size_t next_written = 0;
  size_t next_result = 0;
  for (const c10::Argument& formal : schema.returns()) {
    returns.push_back(formal.alias_info() != nullptr ? arguments[op.written[next_written++]] : results[next_result++]);
  }
  torch::jit::drop(stack, arguments.size());
  std::ranges::move(returns, std::back_inserter(stack));
}

}  // namespace lazuli
