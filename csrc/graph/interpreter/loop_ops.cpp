#include "graph/interpreter/loop_ops.h"

#include <algorithm>
#include <map>

#include "graph/aten/aten_call.h"
#include "stablehlo/movement.h"

namespace lazuli::graph {
namespace {

using Function = Loop::Function;

bool is_held_in_floats(const Geometry& array) {
  return (array.type.dtype == DType::F32 || array.type.dtype == DType::BF16) && array.type.numel() > 0;
}

bool has_one_dtype(const Signature& signature) {
  return std::ranges::all_of(signature.operands, [&](const Geometry& operand) {
    return operand.type.dtype == signature.results[0]->type.dtype || operand.type.dtype == DType::Bool;
  });
}

std::optional<LoopOp> elementwise_op(const Signature& signature, Function function) {
  LoopOp op{.function = function};
  bool has_numbers = false;
  for (size_t i = 0; i < signature.arguments.size(); ++i) {
    const c10::IValue& given = signature.aten->prototype[i];
    const at::Scalar number = given.isTensor() ? given.toTensor().item() : given.isNone() ? 0 : given.toScalar();
    if (number.isComplex() || number.type() == at::kUInt64) return std::nullopt;
    const std::vector<int>& operands = signature.arguments[i].operands;
    op.arguments.push_back({operands.empty() ? -1 : operands[0], static_cast<float>(number.toDouble())});
    has_numbers = has_numbers || !(given.isNone() || (i == 2 && operands.empty() && number.equal(1)));
  }
  auto is_constant = [&](float exponent) {
    return op.arguments[1].operand < 0 && op.arguments[1].constant == exponent;
  };
  if (function == Function::Power && !is_constant(1) && !is_constant(2) && !is_constant(3)) return std::nullopt;
  if (signature.op == "aten::masked_fill") std::ranges::rotate(op.arguments, op.arguments.begin() + 1);
  // In bfloat16, each of ATen's ops has its own way to round a number.
  bool is_narrow = signature.results[0]->type.dtype == DType::BF16;
  return is_narrow && (has_numbers || !has_one_dtype(signature)) ? std::nullopt : std::optional(op);
}

std::optional<LoopOp> op_along_a_dimension(const Signature& signature, LoopOp op) {
  using enum LoopOp::Kind;
  const Stack& arguments = signature.aten->prototype;
  const Type& result = signature.results[0]->type;
  const Type& first = signature.operands[0].type;
  if (result.rank() == 0 || first.rank() != result.rank() || !has_one_dtype(signature)) return std::nullopt;
  const c10::IValue& dims = arguments[op.kind == Padding ? 2 : 1];
  if (dims.isNone() || (dims.isList() && dims.toListRef().size() != 1)) return std::nullopt;
  op.dim = c10::maybe_wrap_dim((dims.isInt() ? dims : dims.toListRef()[0]).toInt(), result.rank());
  if (std::ranges::count(signature.operands, first, &Geometry::type) != std::ssize(signature.operands))
    return std::nullopt;
  if (op.kind != Padding) return op;
  op.start = arguments[3].toInt() + (arguments[3].toInt() < 0 ? result.shape[op.dim] : 0);
  bool fits = op.start >= 0 && op.start <= result.shape[op.dim] - first.shape[op.dim] &&
              hlo::replace_at(first.shape, op.dim, result.shape[op.dim]) == result.shape;
  return fits && arguments[5].toInt() == 1 ? std::optional(op) : std::nullopt;
}

}  // namespace

std::optional<LoopOp> LoopOp::of(const Signature& signature) {
  using enum Function;
  static const std::map<std::string_view, Function> kElementwise{{"aten::add.Tensor", Add},
                                                                 {"aten::add.Scalar", Add},
                                                                 {"aten::sub.Tensor", Subtract},
                                                                 {"aten::sub.Scalar", Subtract},
                                                                 {"aten::mul.Tensor", Multiply},
                                                                 {"aten::mul.Scalar", Multiply},
                                                                 {"aten::div.Tensor", Divide},
                                                                 {"aten::div.Scalar", Divide},
                                                                 {"aten::neg", Negate},
                                                                 {"aten::pow.Tensor_Scalar", Power},
                                                                 {"aten::rsqrt", Rsqrt},
                                                                 {"aten::exp", Exp},
                                                                 {"aten::where.self", Where},
                                                                 {"aten::masked_fill.Scalar", Where},
                                                                 {"aten::masked_fill.Tensor", Where},
                                                                 {"aten::relu", Relu},
                                                                 {"aten::threshold_backward", ThresholdBackward},
                                                                 {"aten::tanh", Tanh},
                                                                 {"aten::tanh_backward", TanhBackward},
                                                                 {"aten::sigmoid", Sigmoid},
                                                                 {"aten::sigmoid_backward", SigmoidBackward},
                                                                 {"aten::silu", Silu},
                                                                 {"aten::silu_backward", SiluBackward}};
  static const std::map<std::string_view, LoopOp> kOthers{{"aten::sum.dim_IntList", {Kind::Reduction, RowSum}},
                                                          {"aten::mean.dim", {Kind::Reduction, RowMean}},
                                                          {"aten::cat", {Kind::Concatenation}},
                                                          {"aten::slice_backward", {Kind::Padding}}};
  if (signature.results.size() != 1 || !signature.results[0] || !is_held_in_floats(*signature.results[0]) ||
      signature.may_fail || signature.checks_numbers)
    return std::nullopt;
  auto is_number = [](const Geometry& operand) {
    return operand.type.rank() == 0 && (operand.type.dtype == DType::F64 || operand.type.dtype == DType::I64);
  };
  auto can_be_read = [&](const Geometry& operand) {
    return is_held_in_floats(operand) || is_number(operand) ||
           (operand.type.dtype == DType::Bool && operand.type.numel() > 0);
  };
  if (!std::ranges::all_of(signature.operands, can_be_read)) return std::nullopt;
  if (!signature.aten) {
    bool converts = signature.op == "aten::_to_copy" && is_held_in_floats(signature.operands[0]);
    return converts ? std::optional(LoopOp{.arguments = {Argument{0}}}) : std::nullopt;
  }
  if (auto found = kElementwise.find(signature.schema); found != kElementwise.end())
    return elementwise_op(signature, found->second);
  auto found = kOthers.find(signature.schema);
  return found != kOthers.end() ? op_along_a_dimension(signature, found->second) : std::nullopt;
}

}  // namespace lazuli::graph
