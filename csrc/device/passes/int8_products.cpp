// Quantized models convert an int8 weight, and then multiply. On the CPU platform a kernel reads it as it is:
//
//   mm(a, float(b))            ->  int8_weight_mm(a, b)
//   linear(x, float(w), bias)  ->  int8_weight_linear(x, w, bias)
//   mm(int32(a), int32(b))     ->  _int_mm(a, b)
#include <ATen/ops/_int_mm.h>

#include "device/passes/replacement.h"
#include "device/record/operators.h"
#include "graph/ir/kernel.h"

namespace lazuli {
namespace {

using graph::Rewrite;
using hlo::DType;

bool widens_int8(const graph::Signature& signature) {
  if (signature.op != "aten::_to_copy" || signature.operands[0].type.dtype != DType::I8) return false;
  DType wide = signature.results[0]->type.dtype;
  return (wide == DType::F32 || wide == DType::BF16 || wide == DType::I32) && signature.operands[0].type.numel() > 0;
}

std::optional<int> int8_behind(const Rewrite& rewrite, size_t product, std::string_view argument) {
  std::optional<size_t> maker = rewrite.producer(*rewrite.operand(product, argument));
  return maker && widens_int8(rewrite.signature(*maker)) ? rewrite.operand(*maker, "self") : std::nullopt;
}

void read_int8_as_it_is(Rewrite& rewrite, const Settings& settings) {
  static const c10::OperatorHandle kMm = find_op("lazuli::int8_weight_mm");
  static const c10::OperatorHandle kLinear = find_op("lazuli::int8_weight_linear");
  if (runtime::device_type() != "CPU") return;
  for (size_t i = 0; i < rewrite.graph().instructions.size(); ++i) {
    const graph::Signature& signature = rewrite.signature(i);
    bool is_linear = signature.op == "lazuli::linear";
    if ((!is_linear && signature.schema != "aten::mm") || !rewrite.producer(rewrite.result(i))) continue;
    std::optional<int> weight = int8_behind(rewrite, i, is_linear ? "weight" : "mat2");
    if (!weight || is_replaced(settings, signature) || is_composite(settings, signature)) continue;
    auto put = [&](const char* name, const ValueIds& operands, const Formula& formula) {
      Replacement(name, {}, operands, rewrite, formula).put(rewrite, i, {rewrite.result(i)});
    };
    bool of_floats = signature.results[0]->type.dtype != DType::I32;
    if (of_floats && is_linear) {
      put("lazuli::int8_weight_linear", {rewrite.operand(i, "input"), weight, rewrite.operand(i, "bias")},
          [](const Tensors& x) { return call_op(kLinear, {x[0], x[1], x[2]}); });
    } else if (of_floats) {
      put("lazuli::int8_weight_mm", {rewrite.operand(i, "self"), weight},
          [](const Tensors& x) { return call_op(kMm, {x[0], x[1]}); });
    } else if (std::optional<int> left = is_linear ? std::nullopt : int8_behind(rewrite, i, "self")) {
      put("aten::_int_mm", {left, weight}, [](const Tensors& x) { return Tensors{at::_int_mm(x[0], x[1])}; });
    }
  }
}

[[maybe_unused]] const bool kReadsInt8 = graph::register_pass({widens_int8, read_int8_as_it_is});

}  // namespace
}  // namespace lazuli
