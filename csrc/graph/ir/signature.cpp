#include "graph/ir/signature.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <set>
#include <span>

namespace lazuli::graph {
namespace {

// Ops that only change a value's shape or dtype do not count.
bool is_compound(const hlo::Block& body) {
  constexpr std::array kFree{"stablehlo.constant", "stablehlo.broadcast_in_dim", "stablehlo.convert",
                             "stablehlo.reshape"};
  return std::ranges::count_if(body.ops, [&](const hlo::Op& op) { return std::ranges::count(kFree, op.name) == 0; }) >
         1;
}

struct AttributePrinter {
  std::string operator()(std::monostate /*none*/) const { return "unit"; }
  std::string operator()(bool flag) const { return flag ? "true" : "false"; }
  std::string operator()(int64_t integer) const { return std::to_string(integer) + " : i64"; }
  std::string operator()(double real) const { return hlo::float_literal(real, DType::F64) + " : f64"; }
  std::string operator()(const std::string& text) const { return hlo::quote(text); }
  std::string operator()(DType dtype) const { return hlo::quote(hlo::numpy_name(dtype)); }
  template <typename T>
  std::string operator()(const std::vector<T>& items) const {
    return '[' + hlo::join(items, *this) + ']';
  }
};

}  // namespace

void Number::append_to(std::string& bytes) const {
  switch (dtype) {
    case DType::Bool:
      return append(bytes, integer != 0);
    case DType::I64:
      return append(bytes, integer);
    case DType::F32:
      return append(bytes, static_cast<float>(real.real()));
    case DType::F64:
      return append(bytes, real.real());
    case DType::C64:
      return append(bytes, std::complex<float>(real));
    default:
      return append(bytes, real);
  }
}

uint64_t new_signature_id() {
  static std::atomic<uint64_t> next = 1;
  return next++;
}

std::string composite_name(const std::string& op) {
  size_t colons = op.find("::");
  std::string space = op.substr(0, colons);
  std::string name = op.substr(colons + 2);
  if (space != "aten" && space != "lazuli") return space + '.' + name;
  for (std::string_view prefix : {"_", "native_"}) {
    if (name.starts_with(prefix) && !name.ends_with("__")) name.erase(0, prefix.size());
  }
  return "composite." + name;
}

std::string to_mlir(const Attribute& attribute) { return std::visit(AttributePrinter(), attribute); }

std::string describe_results(const Signature& signature) {
  return hlo::join(signature.results, [](const auto& result) { return result ? result->type.brief() : "None"; });
}

std::string describe_types(const Signature& signature) {
  auto visible = std::span(signature.operands).first(signature.visible_operands);
  return '(' + hlo::join(visible, [](const Geometry& operand) { return operand.type.brief(); }) + ") -> " +
         describe_results(signature);
}

lowering::LoweringCall make_call(const Signature& signature, const hlo::Values& operands) {
  lowering::LoweringCall call;
  for (const Argument& argument : signature.arguments) {
    hlo::Values values;
    for (int position : argument.operands) values.push_back(position < 0 ? hlo::Value() : operands[position]);
    if (argument.kind == Argument::Kind::TensorList) {
      call.arguments.emplace_back(std::move(values));
    } else if (!values.empty() && values[0].defined()) {
      call.arguments.emplace_back(values[0]);
    } else {
      call.arguments.emplace_back(argument.constant);
    }
  }
  for (const auto& result : signature.results) {
    call.results.push_back(result ? std::optional(result->type) : std::nullopt);
  }
  call.promoted = signature.promoted;
  call.random_key = [operands, next = signature.visible_operands]() mutable { return operands.at(next++); };
  return call;
}

void define_by_lowering(Signature& signature, const lowering::Lowering& lowering) {
  hlo::Function function(hlo::kCpuPlatform);  // What is asked here is the same on any.
  hlo::Values operands;
  for (const Geometry& operand : signature.operands) operands.push_back(function.add_argument(operand.type));
  lowering::LoweringCall call = make_call(signature, operands);
  call.random_key = [&] {
    signature.operands.push_back(Geometry::contiguous({DType::I64, {}}));
    return function.add_argument(signature.operands.back().type);
  };
  hlo::Values results = lowering::run(lowering, call);

  signature.definition = &lowering;
  signature.checks = !call.checks.empty();
  signature.communicates = !call.replicas.empty();
  signature.may_fail = signature.checks || signature.communicates;
  for (const hlo::Value& result : results) {
    auto same = std::ranges::find(operands, result.id(), &hlo::Value::id);
    signature.forwarded.push_back(same == operands.end() ? -1 : static_cast<int>(same - operands.begin()));
  }
  signature.asserts = signature.checks && std::ranges::count(signature.forwarded, -1) == 0;
  std::erase_if(results, [](const hlo::Value& value) { return !value.defined(); });
  hlo::Block body = function.finish(results).body;
  signature.compound = is_compound(body);
  signature.opaque = body.has("chlo.");
  signature.has_products = body.has("stablehlo.dot_general") || body.has("stablehlo.convolution");
}

std::vector<bool> checked_operands(const Signature& signature) {
  hlo::Function function(hlo::kCpuPlatform);
  auto argument = [&](const Geometry& operand) { return function.add_argument(operand.type); };
  hlo::Values operands = hlo::map_vector(signature.operands, argument);
  lowering::LoweringCall call = make_call(signature, operands);
  lowering::run(**signature.get<const lowering::Lowering*>(), call);
  std::set<int> used;
  function.finish(hlo::map_vector(call.checks, &lowering::Check::failed)).body.walk([&](const hlo::Op& op) {
    for (const hlo::Value& value : op.operands) used.insert(value.id());
  });
  return hlo::map_vector(operands, [&](const hlo::Value& operand) { return used.contains(operand.id()); });
}

}  // namespace lazuli::graph
