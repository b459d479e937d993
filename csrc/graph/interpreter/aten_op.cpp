#include "graph/interpreter/aten_op.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "graph/aten/host_array.h"
#include "graph/interpreter/compiled_op.h"
#include "graph/ir/updates.h"

namespace lazuli::graph {
namespace {

std::map<std::string, HostOp>& host_ops() {
  static auto* by_name = new std::map<std::string, HostOp>;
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
bool conform(const Signature& signature, Tensors& results) {
  if (results.size() != signature.results.size()) return false;
  for (size_t i = 0; i < results.size(); ++i) {
    at::Tensor& result = results[i];
    if (!signature.results[i]) {
      result.reset();
      continue;
    }
    const Type& type = signature.results[i]->type;
    if (type.numel() == 0) result = allocate(*signature.results[i]);
    if (!result.defined() || result.layout() != at::kStrided || !result.sizes().equals(type.shape)) return false;
    at::ScalarType dtype = scalar_type_of(type.dtype);
    if (result.scalar_type() == dtype && !result.is_conj() && !result.is_neg() && !result._is_zerotensor()) continue;
    // The default dtype was wider when the op was recorded.
    if (result.scalar_type() != dtype && hlo::real_dtype(type.dtype) == DType::F64) return false;
    result = allocate(*signature.results[i]).copy_(result);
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

}  // namespace

bool register_host_op(std::string_view ops, HostOp op) {
  for (auto name : std::views::split(ops, ' ')) host_ops()[{name.begin(), name.end()}] = op;
  return true;
}

// The launch lock guards the table.
const AtenOp& AtenOp::of(const Signature& signature) {
  static auto& known = *new std::unordered_map<std::string, AtenOp>;
  return known.try_emplace(signature.schema, signature.aten->op.value()).first->second;
}

AtenOp::AtenOp(const c10::OperatorHandle& op) : op_(op), elementwise_(op.hasTag(at::Tag::pointwise)) {
  const auto& [name, overload] = op.operator_name();
  if (auto found = host_ops().find(name); found != host_ops().end()) host_op_ = found->second;
  bool structured = op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional) &&
                    op.hasKernelForDispatchKey(c10::DispatchKey::CPU);
  elementwise_ = elementwise_ || name == "aten::gelu";  // PyTorch has not tagged it.
  takes_any_strides_ = structured || elementwise_ || !name.starts_with("aten::") || is_indexed_update(name);
  if (elementwise_ || is_indexed_update(name)) in_place_ = find_variant(op.schema(), {name + '_', overload}, 0);
  for (const std::string& out : {overload + "_out", std::string("out"), std::string("grad_input")}) {
    if (elementwise_ && structured && !with_out_) with_out_ = find_variant(op.schema(), {name, out}, 1);
  }
}

bool AtenOp::is_valid(const Signature& signature, const Tensors& operands) const {
  return !can_validate() || !(signature.checks || signature.checks_numbers) ||
         host_op_.is_valid(signature, arguments_around(signature, operands));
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

Tensors AtenOp::call(const Signature& signature, const Tensors& operands, std::optional<size_t> overwritten) const {
  Stack arguments = arguments_around(signature, operands);
  std::ranges::replace_if(arguments, &c10::IValue::isDevice, c10::IValue(c10::Device(at::kCPU)));
  if (host_op_.run != nullptr) return host_op_.run(signature, arguments, operands);
  if (!overwritten) return call_op(op_, std::move(arguments));
  if (!with_out_) return call_op(*in_place_, std::move(arguments));
  arguments.emplace_back(operands[*overwritten]);
  return call_op(*with_out_, std::move(arguments));
}

Tensors AtenOp::run(const SignaturePtr& signature, Tensors& operands, bool first_is_free) const {
  if ((signature->draws() && host_op_.run == nullptr) || !is_valid(*signature, operands)) {
    return run_compiled_op(signature, operands);
  }
  if (!takes_any_strides_) order_as_in_eager(*signature, operands);
  Tensors wide = host_op_.accumulates != nullptr && host_op_.accumulates(*signature) ? widened(operands) : Tensors();
  std::optional<size_t> overwritten =
      wide.empty() ? operand_to_overwrite(*signature, operands, first_is_free) : std::nullopt;
  try {
    if (Tensors results = call(*signature, wide.empty() ? operands : wide, overwritten); conform(*signature, results))
      return results;
  } catch (const c10::NotImplementedError&) {
    return run_compiled_op(signature, operands);  // The kernel lacks the dtype, and finds that before it writes.
  } catch (const std::exception& error) {
    if (overwritten) operands[*overwritten].reset();  // It may have been half written.
    bool out_of_memory = std::string_view(error.what()).find("can't allocate memory") != std::string_view::npos;
    TORCH_CHECK_WITH(OutOfMemoryError, !out_of_memory, "the xla device is out of memory. It ran out in ", signature->op,
                     describe_types(*signature));
    if (overwritten) throw;
  }
  return run_compiled_op(signature, operands);  // It throws in the lowering's words, if the data is bad.
}

void order_as_in_eager(const Signature& signature, Tensors& operands) {
  for (size_t i = 0; i < signature.visible_operands; ++i)
    operands[i] = in_order_of(signature.operands[i], std::move(operands[i]));
}

}  // namespace lazuli::graph
