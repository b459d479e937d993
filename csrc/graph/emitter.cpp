#include "graph/emitter.h"

#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>

#include <utility>

#include "lowering/lowering.h"
#include "runtime/host_call.h"

namespace lazuli::graph {
namespace {

using hlo::Function;
using hlo::join;
using hlo::quote;
using hlo::str;
using hlo::Value;
using hlo::Values;

template <typename T>
auto set_temporarily(T& variable, T value) {
  return c10::make_scope_exit([&variable, old = std::exchange(variable, value)] { variable = old; });
}

Values values_of(const Slots& slots) {
  Values values;
  for (const Slot& slot : slots) values.push_back(slot.value);
  return values;
}

// Spreads values over a signature's results, some of which may be None.
Slots spread(const Signature& signature, const Values& defined) {
  Slots slots;
  auto next = defined.begin();
  for (const auto& result : signature.results) slots.push_back({result ? *next++ : Value()});
  return slots;
}

// XLA reads `op_type` from a name that ends in a colon, `op_name` from the other, and the source from the rest.
std::string location_of(const Graph::Step& step) {
  std::string name = step.signature->op;
  if (size_t colons = name.find("::"); colons != std::string::npos) name.replace(colons, 2, "__");
  std::string source = step.source ? str(", ", quote(step.source->file), ':', step.source->line, ":0") : "";
  return "fused[" + quote(name + ':') + ", " + quote(name) + source + ']';
}

struct Speller {
  std::string operator()(std::monostate /*none*/) const { return "unit"; }
  std::string operator()(bool flag) const { return flag ? "true" : "false"; }
  std::string operator()(int64_t integer) const { return std::to_string(integer) + " : i64"; }
  std::string operator()(double real) const { return hlo::float_literal(real, DType::F64) + " : f64"; }
  std::string operator()(const std::string& text) const { return quote(text); }
  std::string operator()(DType dtype) const { return quote(hlo::numpy_name(dtype)); }
  template <typename T>
  std::string operator()(const std::vector<T>& items) const {
    return '[' + join(items, *this) + ']';
  }
};

Attribute attribute_of(const Number& number) {
  if (number.dtype == DType::Bool) return number.integer != 0;
  if (number.dtype == DType::I64) return number.integer;
  if (hlo::is_complex(number.dtype)) return std::vector<double>{number.real.real(), number.real.imag()};
  return number.real.real();
}

std::string attributes_of(const Signature& signature, const Slots& operands) {
  std::vector<std::string> entries;
  std::vector<std::string> absent;
  for (const Argument& argument : signature.arguments) {
    Attribute value = argument.constant;
    if (argument.kind == Argument::Kind::Number && operands[argument.operands[0]].number) {
      value = attribute_of(*operands[argument.operands[0]].number);
    }
    if (!std::holds_alternative<std::monostate>(value)) entries.push_back(quote(argument.name) + " = " + spell(value));
    if (argument.kind == Argument::Kind::Tensor && argument.operands[0] < 0) absent.push_back(argument.name);
  }
  if (!absent.empty()) entries.push_back("absent_operands = [" + join(absent, quote) + ']');
  return join(entries, std::identity());
}

std::string row_major_layouts(const hlo::Types& types) {
  auto layout = [](const Type& type) {
    hlo::Ints minor_to_major = hlo::range(0, type.rank());
    std::ranges::reverse(minor_to_major);
    return str("dense<", type.rank() == 0 ? "" : hlo::list(minor_to_major), "> : tensor<", type.rank(), "xindex>");
  };
  return '[' + join(types, layout) + ']';
}

Slots emit_strided(const Signature& signature, const Slots& operands, const lowering::Offset& offset) {
  const Geometry& layout = signature.operands[0];
  const Geometry& view = *signature.view;
  const Value& storage = operands[0].value;
  if (operands.size() == 2) return {{write_strided(storage, layout, view, offset, operands[1].value)}};
  Slot slot{read_strided(storage, layout, view, offset)};
  const auto* fixed = std::get_if<int64_t>(&offset);
  if (fixed != nullptr && view.type.dtype == layout.type.dtype && !view.conjugated && !view.negated) {
    slot.origin = {storage, layout, view, *fixed};
  }
  return {slot};
}

}  // namespace

Slot bake(const Number& number) {
  if (!hlo::is_complex(number.dtype)) {
    bool floating = hlo::is_floating(number.dtype);
    return {hlo::constant(number.dtype, floating ? hlo::Literal(number.real.real()) : number.integer), number};
  }
  DType part = hlo::real_dtype(number.dtype);
  return {hlo::complex(hlo::constant(part, number.real.real()), hlo::constant(part, number.real.imag())), number};
}

std::string spell(const Attribute& attribute) { return std::visit(Speller(), attribute); }

Emitter::Emitter(const Settings& settings, bool portable) : settings_(settings), portable_(portable) {
  hlo::product_precision = settings.matmul_precision;
  for (char& c : hlo::product_precision) c = static_cast<char>(std::toupper(c));
}

Slots Emitter::emit_graph(const Graph& graph, const Slots& inputs,
                          const std::function<lowering::Offset(size_t)>& offset_of) {
  auto nested = set_temporarily(depth_, depth_ + 1);
  Slots results;
  auto gather = [&](std::span<const int> ids) {
    Slots slots;
    for (int id : ids) slots.push_back(id < 0 ? inputs[~id] : results[id]);
    return slots;
  };
  for (size_t i = 0; i < graph.steps.size(); ++i) {
    const Graph::Step& step = graph.steps[i];
    if (depth_ == 1) step_ = i;
    Function::current().set_location(location_of(step));
    lowering::Offset offset = offset_of ? offset_of(i) : step.offset;
    for (Slot& result : emit_step(*step.signature, gather(graph.operands_of(step)), offset)) {
      results.push_back(std::move(result));
    }
  }
  return gather(graph.outputs);
}

Slots Emitter::emit_step(const Signature& signature, const Slots& operands, const lowering::Offset& offset) {
  if (signature.view) return emit_strided(signature, operands, offset);
  std::optional<Slots> results;
  if (!portable_) {
    for (const Kernel* kernel : settings_.kernels_for(signature)) {
      if ((results = emit_kernel(*kernel, signature, operands))) break;
    }
    if (results) count_call("Kernel::", signature);
  }
  if (!results && settings_.is_composite(signature)) {
    results = emit_composite(signature, operands);
    count_call("Composite::", signature);
  }
  if (!results) return emit_body(signature, operands);
  if (signature.checks && !portable_ && !in_composite_) {
    auto repeating = set_temporarily(only_for_checks_, true);
    emit_body(signature, operands);  // Only the ops that the checks need survive.
  }
  return *results;
}

Slots Emitter::emit_body(const Signature& signature, const Slots& operands) {
  if (signature.decomposition) return spread(signature, values_of(emit_graph(*signature.decomposition, operands)));
  if (signature.fallback) {
    TORCH_CHECK_NOT_IMPLEMENTED(!portable_, signature.op,
                                " has no StableHLO form: it runs only as a fallback to PyTorch's CPU kernel");
    return emit_kernel(*signature.fallback, signature, operands).value();
  }
  lowering::Call call = make_call(signature, values_of(operands));
  Slots results;
  for (Value& value : lowering::run(*signature.lowering, call)) results.push_back({std::move(value)});
  if (portable_ || in_composite_) return results;
  for (const lowering::Check& check : call.checks) {
    interface.checks.push_back({step_, signature.op + ": " + check.message, check.is_index_error});
    flags_.push_back(convert(check.failed, DType::I64));
    flags_.push_back(check.culprit);
  }
  return results;
}

Slots Emitter::emit_composite(const Signature& signature, const Slots& operands) {
  // A number whose value is known is no operand: it is a constant in the body, and an attribute if it has a name.
  std::vector<bool> baked(operands.size());
  for (size_t i = signature.visible_operands; i < operands.size(); ++i) baked[i] = operands[i].number.has_value();
  for (const Argument& argument : signature.arguments) {
    if (argument.kind != Argument::Kind::Number) continue;
    baked[argument.operands[0]] = operands[argument.operands[0]].number.has_value();
  }

  Values passed;
  std::string symbol;
  hlo::Types types;
  {
    std::string location = Function::current().location();
    Function body;
    body.set_location(location);
    auto inside = set_temporarily(in_composite_, true);
    Slots arguments;
    for (size_t i = 0; i < operands.size(); ++i) {
      arguments.push_back(baked[i] ? bake(*operands[i].number) : Slot{body.add_argument(operands[i].value.type())});
      if (!baked[i]) passed.push_back(operands[i].value);
    }
    Values results = values_of(emit_body(signature, arguments));
    std::erase_if(results, [](const Value& value) { return !value.defined(); });
    types = types_of(results);
    symbol = module.add_function(signature.composite, body.finish(results));
  }
  std::string text =
      str("stablehlo.composite ", quote(signature.composite), ' ', names(passed), " {composite_attributes = {",
          attributes_of(signature, operands), "}, decomposition = ", symbol, ", version = ", signature.version,
          " : i32} : ", function_type(passed, types));
  return spread(signature, Function::current().emit_text(text, passed, types));
}

std::optional<Slots> Emitter::emit_kernel(const Kernel& kernel, const Signature& signature, const Slots& operands) {
  std::vector<Geometry> offered;
  for (size_t i = 0; i < signature.visible_operands; ++i) {
    const Geometry& read = signature.operands[i];
    offered.push_back(operands[i].origin ? operands[i].origin->view : Geometry::ordered(read.type, read.order()));
  }
  std::optional<Replacement> replacement = kernel.accept(signature, offered);
  if (!replacement) return std::nullopt;

  // Buffers are row-major, so each goes in and comes out transposed to its memory order. XLA cancels the transposes.
  Values buffers;
  Interface::HostCall call{signature.op, {}, {}, std::move(replacement->function)};
  std::string identity = str(signature.id, ' ', &kernel);
  for (size_t i = 0; i < offered.size(); ++i) {
    const Geometry& wanted = replacement->operands[i];
    const std::optional<Slot::Origin>& origin = operands[i].origin;
    bool in_place = origin && wanted == origin->view;
    buffers.push_back(in_place ? transpose(origin->storage, origin->layout.order())
                               : transpose(operands[i].value, wanted.order()));
    call.byte_offsets.push_back(in_place ? origin->offset * byte_size(wanted.type.dtype) : 0);
    identity += str(hlo::list(wanted.strides), call.byte_offsets.back());
  }
  hlo::Types types;
  for (const auto& result : replacement->results) {
    if (result) types.push_back({result->type.dtype, hlo::pick(result->type.shape, result->order())});
  }

  auto [site, added] = sites_.try_emplace(identity, interface.host_calls.size());
  if (added) interface.host_calls.push_back(std::move(call));
  interface.host_calls[site->second].steps.push_back(step_);
  std::string attributes = str("call_target_name = ", quote(runtime::kHostCallTarget),
                               ", api_version = 4 : i32, backend_config = {site = ", site->second,
                               " : i64}, operand_layouts = ", row_major_layouts(types_of(buffers)),
                               ", result_layouts = ", row_major_layouts(types));
  Slots results = spread(signature, Function::current().emit("stablehlo.custom_call", buffers, types, attributes));
  for (size_t i = 0; i < results.size(); ++i) {
    const auto& written = replacement->results[i];
    if (written) results[i].value = transpose(results[i].value, hlo::inverse_permutation(written->order()));
  }
  return results;
}

void Emitter::count_call(const char* kind, const Signature& signature) {
  if (!only_for_checks_) ++interface.calls[kind + signature.composite];
}

std::optional<Value> Emitter::check_flags() const {
  if (flags_.empty()) return std::nullopt;
  return reshape(stack(flags_, 0), {std::ssize(flags_) / 2, 2});
}

}  // namespace lazuli::graph
