#include "graph/interpreter/aten_op.h"

#include <ATen/Context.h>

#include <algorithm>
#include <map>
#include <ranges>

#include "config/settings.h"
#include "graph/aten/aten_array.h"
#include "graph/interpreter/compiled_op.h"
#include "graph/ir/updates.h"

namespace lazuli::graph {
namespace {

std::map<std::string, AtenOverride>& overrides() {
  static auto* by_name = new std::map<std::string, AtenOverride>;
  return *by_name;
}

// The overload that has this name, and the functional op's arguments followed by `outs` more.
std::optional<c10::OperatorHandle> find_variant(const c10::FunctionSchema& functional, const c10::OperatorName& name,
                                                size_t outs) {
  std::optional<c10::OperatorHandle> found = c10::Dispatcher::singleton().findSchema(name);
  if (!found || !found->hasComputedKernelForDispatchKey(c10::DispatchKey::CPU)) return std::nullopt;
  std::span theirs(found->schema().arguments());
  auto same = [](const c10::Argument& a, const c10::Argument& b) { return *a.type() == *b.type(); };
  bool matches = theirs.size() == functional.arguments().size() + outs &&
                 std::ranges::equal(functional.arguments(), theirs.first(theirs.size() - outs), same);
  return matches ? found : std::nullopt;
}

// Makes ATen's results the signature's, or returns false.
bool conform(const Signature& signature, Tensors& results, c10::Device device) {
  if (results.size() != signature.results.size()) return false;
  for (size_t i = 0; i < results.size(); ++i) {
    at::Tensor& result = results[i];
    if (!signature.results[i]) {
      result.reset();
      continue;
    }
    const Type& type = signature.results[i]->type;
    if (type.numel() == 0) result = allocate(*signature.results[i], device);
    if (!result.defined() || result.layout() != at::kStrided || !result.sizes().equals(type.shape)) return false;
    if (result.device() != device) result = moved_to(device, result);
    at::ScalarType dtype = scalar_type_of(type.dtype);
    if (result.scalar_type() == dtype && !result.is_conj() && !result.is_neg() && !result._is_zerotensor()) continue;
    // The default dtype was wider when the op was recorded.
    if (result.scalar_type() != dtype && hlo::real_dtype(type.dtype) == DType::F64) return false;
    result = allocate(*signature.results[i], device).copy_(result);
  }
  return true;
}

// With the low-precision tensors in float32. Empty if there are none.
Tensors widened(const Tensors& operands) {
  auto is_narrow = [](const at::Tensor& operand) { return c10::isReducedFloatingType(operand.scalar_type()); };
  if (std::ranges::none_of(operands, is_narrow)) return {};
  return hlo::map_vector(operands,
                         [&](const at::Tensor& each) { return is_narrow(each) ? each.to(at::kFloat) : each; });
}

// Python's numbers and the random keys stay on the host, as in eager.
void move_tensors_to(c10::Device device, const Signature& signature, Tensors& operands) {
  for (size_t i = 0; i < signature.arguments.size(); ++i) {
    const Argument& argument = signature.arguments[i];
    if (argument.kind != Argument::Kind::TensorList && !signature.aten->prototype[i].isNone()) continue;
    for (int position : argument.operands) {
      if (position >= 0) operands[position] = moved_to(device, operands[position]);
    }
  }
}

// ATen reads PyTorch's flags when an op runs, and they may have changed since it was recorded.
bool would_be_less_exact(const Signature& signature) {
  const at::Context& context = at::globalContext();
  bool is_convolution = signature.op.find("conv") != std::string::npos;
  if (signature.deterministic && !context.deterministicAlgorithms() &&
      !(is_convolution && context.deterministicCuDNN()))
    return true;
  if (!signature.has_products || signature.promoted != DType::F32) return false;
  std::string precision = settings()->matmul_precision;
  bool may_round = precision == "default" ? signature.allows_tf32 : precision == "high";
  at::Float32Op flag = is_convolution ? at::Float32Op::CONV : at::Float32Op::MATMUL;
  return !may_round && context.float32Precision(at::Float32Backend::CUDA, flag) == at::Float32Precision::TF32;
}

bool is_out_of_memory(const std::exception& error) {
  return dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr ||
         std::string_view(error.what()).find("can't allocate memory") != std::string_view::npos;
}

}  // namespace

bool register_override(std::string_view ops, AtenOverride op) {
  for (auto name : std::views::split(ops, ' ')) overrides()[{name.begin(), name.end()}] = op;
  return true;
}

// The launch lock guards the table.
const AtenOp& AtenOp::of(const Signature& signature) {
  static auto& known = *new std::unordered_map<std::string, AtenOp>;
  return known.try_emplace(signature.schema, signature.aten->op.value()).first->second;
}

AtenOp::AtenOp(const c10::OperatorHandle& op)
    : op_(op), rule_(ScreeningRule::of(op.operator_name().name)), elementwise_(op.hasTag(at::Tag::pointwise)) {
  const auto& [name, overload] = op.operator_name();
  if (auto found = overrides().find(name); found != overrides().end()) override_ = found->second;
  bool structured = op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional) &&
                    op.hasKernelForDispatchKey(c10::DispatchKey::CPU);
  elementwise_ = elementwise_ || name == "aten::gelu" || name == "aten::floor_divide";  // PyTorch has not tagged them.
  takes_any_strides_ = structured || elementwise_ || !name.starts_with("aten::") || is_indexed_update(name);
  if (elementwise_ || is_indexed_update(name)) in_place_ = find_variant(op.schema(), {name + '_', overload}, 0);
  for (const std::string& out : {overload + "_out", std::string("out"), std::string("grad_input")}) {
    if (elementwise_ && structured && !with_out_) with_out_ = find_variant(op.schema(), {name, out}, 1);
  }
}

bool AtenOp::is_valid(const Signature& signature, const Tensors& operands) const {
  return !can_validate() || !(signature.checks || signature.checks_numbers) || (*rule_)(signature, operands).holds();
}

std::optional<size_t> AtenOp::operand_to_overwrite(const Signature& signature, const Tensors& operands,
                                                   bool first_is_free) const {
  if ((!in_place_ && !with_out_) || signature.results.size() != 1) return std::nullopt;
  if (signature.checks && !can_validate()) return std::nullopt;  // It could fail after it has written a part.
  const Type& result = signature.results[0]->type;
  for (size_t i = 0; i < signature.arguments.size() && (i == 0 || with_out_); ++i) {
    const Argument& argument = signature.arguments[i];
    if (argument.kind != Argument::Kind::Tensor || argument.operands[0] < 0) continue;
    auto position = static_cast<size_t>(argument.operands[0]);
    bool is_number = !signature.aten->prototype[i].isNone();
    bool is_free = (position == 0 && first_is_free) || is_exclusive(operands[position]);
    if (!is_number && signature.operands[position].type == result && is_free) return position;
  }
  return std::nullopt;
}

Tensors AtenOp::call(const Signature& signature, const Tensors& operands, std::optional<size_t> overwritten,
                     c10::Device device) const {
  Stack arguments = arguments_around(signature, operands);
  std::ranges::replace_if(arguments, &c10::IValue::isDevice, c10::IValue(device));
  if (override_.run != nullptr) return override_.run(signature, arguments, operands);
  if (!device.is_cpu() && signature.op.starts_with("lazuli::")) {  // Its CPU kernel is ATen's ops, for any device.
    op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &arguments);
    return flatten_returns(arguments);
  }
  if (!overwritten) return call_op(op_, std::move(arguments));
  if (!with_out_) return call_op(*in_place_, std::move(arguments));
  arguments.emplace_back(operands[*overwritten]);
  return call_op(*with_out_, std::move(arguments));
}

Tensors AtenOp::run(const SignaturePtr& signature, Tensors& operands, const Circumstances& where) const {
  c10::Device device = where.device;
  if (!device.is_cpu()) move_tensors_to(device, *signature, operands);
  if ((signature->draws() && override_.run == nullptr) || (!where.is_screened && !is_valid(*signature, operands)) ||
      (device.is_cuda() && would_be_less_exact(*signature))) {
    return run_compiled_op(signature, operands, device);
  }
  if (!takes_any_strides_) order_as_in_eager(*signature, operands);
  Tensors wide = override_.accumulates != nullptr && override_.accumulates(*signature) ? widened(operands) : Tensors();
  std::optional<size_t> overwritten =
      wide.empty() ? operand_to_overwrite(*signature, operands, where.first_is_free) : std::nullopt;
  try {
    Tensors results = call(*signature, wide.empty() ? operands : wide, overwritten, device);
    if (conform(*signature, results, device)) return results;
  } catch (const c10::NotImplementedError&) {
    return run_compiled_op(signature, operands,
                           device);  // The kernel lacks the dtype, and finds that before it writes.
  } catch (const std::exception& error) {
    bool is_half_written = overwritten && device.is_cpu();  // Another device refuses before its kernel starts.
    if (is_half_written) operands[*overwritten].reset();
    TORCH_CHECK_WITH(OutOfMemoryError, !is_out_of_memory(error), "the xla device is out of memory. It ran out in ",
                     signature->op, describe_types(*signature));
    if (is_half_written) throw;
  }
  return run_compiled_op(signature, operands, device);  // It throws in the lowering's words, if the data is bad.
}

void order_as_in_eager(const Signature& signature, Tensors& operands) {
  for (size_t i = 0; i < signature.visible_operands; ++i)
    operands[i] = in_order_of(signature.operands[i], std::move(operands[i]));
}

}  // namespace lazuli::graph
