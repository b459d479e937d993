#include "device/record/operators.h"

#include <algorithm>
#include <mutex>
#include <set>

namespace lazuli {
namespace {

using c10::DispatchKey;

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

bool is_tensor_option(const c10::Argument& argument) {
  static const std::set<std::string, std::less<>> kNames{"dtype", "layout", "device", "pin_memory"};
  return argument.kwarg_only() && kNames.contains(argument.name());
}

// For each argument of `functional`, the position of that of `mutating`; nothing if they are not forms of one op.
std::optional<std::vector<std::optional<size_t>>> match(const c10::FunctionSchema& mutating,
                                                        const c10::FunctionSchema& functional) {
  if (functional.is_mutable()) return std::nullopt;
  const std::vector<c10::Argument>& ours = mutating.arguments();
  auto inputs = static_cast<size_t>(std::ranges::count(ours, false, &c10::Argument::is_out));
  std::vector<std::optional<size_t>> positions;
  size_t next = 0;
  for (const c10::Argument& argument : functional.arguments()) {
    bool option = is_tensor_option(argument);
    if (next < inputs && *ours[next].type() == *argument.type() && (!option || ours[next].name() == argument.name())) {
      positions.emplace_back(next++);
    } else if (option) {
      positions.emplace_back();
    } else {
      return std::nullopt;
    }
  }
  return next == inputs ? std::optional(positions) : std::nullopt;
}

const std::multimap<std::string, c10::OperatorName>& overloads() {
  static const auto kByName = [] {
    std::multimap<std::string, c10::OperatorName> table;
    for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) table.emplace(name.name, name);
    return table;
  }();
  return kByName;
}

void find_functional(Operator& op) {
  std::string base = op.name;
  if (base.starts_with("aten::__i")) base.erase(8, 1);
  if (base.ends_with('_') && !base.ends_with("__")) base.pop_back();
  if (base == "aten::conj_physical") base = "aten::_conj_physical";
  for (const std::string& name : {base, base + "_functional"}) {
    auto [begin, end] = overloads().equal_range(name);
    for (auto entry = begin; entry != end; ++entry) {
      std::optional<c10::OperatorHandle> candidate = c10::Dispatcher::singleton().findSchema(entry->second);
      if (!candidate || !(is_recorded(*candidate) || candidate->hasTag(at::Tag::view_copy))) continue;
      if (auto positions = match(op.schema(), candidate->schema())) {
        op.functional = std::move(candidate);
        op.functional_arguments = *positions;
        return;
      }
    }
  }
}

std::optional<at::Float32Op> tf32_flag_of(std::string_view op) {
  static const std::set<std::string, std::less<>> kProducts{"mm",
                                                            "bmm",
                                                            "addmm",
                                                            "addbmm",
                                                            "baddbmm",
                                                            "linear",
                                                            "einsum",
                                                            "scaled_dot_product_attention",
                                                            "rnn",
                                                            "_grouped_mm",
                                                            "linear_cross_entropy"};
  op.remove_prefix(op.find("::") + 2);
  op = op.substr(0, op.find("_backward"));
  if (op == "convolution" || op == "_convolution") return at::Float32Op::CONV;
  return kProducts.contains(op) ? std::optional(at::Float32Op::MATMUL) : std::nullopt;
}

bool has_tensors(const c10::Argument& argument) { return argument.type()->str().find("Tensor") != std::string::npos; }

bool has_explicit_kernel(const c10::OperatorHandle& handle) {
  return handle.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) ||
         handle.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional);
}

}  // namespace

Operator::Operator(const c10::OperatorHandle& handle)
    : handle(handle),
      name(handle.operator_name().name),
      lowering(lowering::find(toString(handle.operator_name()))),
      tf32_flag(tf32_flag_of(name)),
      is_arange(name == "aten::arange"),
      is_custom(!name.starts_with("aten::") && !name.starts_with("prims::") && !name.starts_with("lazuli::")) {
  const std::vector<c10::Argument>& arguments = schema().arguments();
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (is_written(arguments[i])) written.push_back(i);
    if (arguments[i].name() == "generator") generator_argument = i;
    if (arguments[i].name() == "seed" && name.starts_with("lazuli::")) seed_argument = i;
    if (arguments[i].name() == "device") device_argument = i;
  }
  // In the order of the functional form's results.
  std::ranges::stable_partition(written, [&](size_t i) { return arguments[i].is_out(); });
  if (!written.empty()) find_functional(*this);
}

const Operator& Operator::of(const c10::OperatorHandle& handle) {
  static std::mutex mutex;
  // By schema too, because a user may define an op again under the same name.
  static auto& known = *new std::map<std::string, std::pair<c10::OperatorHandle, const Operator*>>;
  std::string schema = toString(handle.schema());
  std::lock_guard lock(mutex);
  auto [entry, added] = known.try_emplace(schema, handle, nullptr);
  if (entry->second.second == nullptr || entry->second.first != handle) entry->second = {handle, new Operator(handle)};
  return *entry->second.second;
}

const Operator& Operator::functional_operator() const {
  if (functional_operator_ == nullptr) functional_operator_ = &of(*functional);
  return *functional_operator_;
}

bool Operator::is_structured() const {
  return handle.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional) &&
         handle.hasKernelForDispatchKey(DispatchKey::CPU);
}

std::optional<DispatchKey> Operator::composite_kernel() const {
  for (DispatchKey key : {DispatchKey::CompositeImplicitAutograd, DispatchKey::CompositeExplicitAutograd,
                          DispatchKey::CompositeExplicitAutogradNonFunctional}) {
    if (handle.hasKernelForDispatchKey(key) && !is_structured()) return key;
  }
  return std::nullopt;
}

bool is_recorded(const c10::OperatorHandle& handle) {
  // These alias their input, or touch only metadata, without saying so in their schema; or depend on its strides.
  static const std::set<std::string, std::less<>> kLeftToAten{"aten::copy_",
                                                              "aten::_unsafe_view",
                                                              "aten::unsafe_split",
                                                              "aten::unsafe_split_with_sizes",
                                                              "aten::lift",
                                                              "aten::empty_permuted",
                                                              "aten::_pin_memory",
                                                              "aten::as_strided_scatter",
                                                              "aten::_resize_output_",
                                                              "aten::_pack_padded_sequence",
                                                              "aten::_new_zeros_with_same_feature_meta"};
  const c10::FunctionSchema& schema = handle.schema();
  const std::vector<c10::Argument>& arguments = schema.arguments();
  if (handle.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd)) {
    return handle.hasKernelForDispatchKey(DispatchKey::CPU);
  }
  bool is_view = std::ranges::any_of(arguments, [](auto& a) { return a.alias_info() != nullptr && !is_written(a); });
  if (is_view || handle.hasTag(at::Tag::inplace_view) || kLeftToAten.contains(schema.name())) return false;
  if (schema.name().starts_with("aten::_flash_attention_")) return false;  // Their kernels are in `_src/attention/`.
  if (!has_explicit_kernel(handle)) return true;

  // Factories such as `zeros_like` use only the metadata of their tensor argument.
  bool is_like_factory = !arguments.empty() && has_tensors(arguments[0]) && schema.argumentIndexWithName("device") &&
                         schema.name() != "aten::linspace" && schema.name() != "aten::logspace";
  bool only_metadata = !schema.is_mutable() && std::ranges::none_of(schema.returns(), has_tensors);
  return !is_like_factory && !only_metadata && !handle.hasTag(at::Tag::view_copy) &&
         !schema.name().starts_with("aten::_foreach_");
}

}  // namespace lazuli
