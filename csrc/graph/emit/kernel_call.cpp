// The part of the emitter that calls kernels, and verifies them.
#include <algorithm>

#include "graph/emit/emitter.h"
#include "lowering/lowering.h"
#include "runtime/cpu/host_call.h"
#include "stablehlo/custom_call.h"

namespace lazuli::graph {
namespace {

using hlo::join;
using hlo::quote;
using hlo::str;
using hlo::Value;
using hlo::Values;

// XLA's FFI takes lists only as dense arrays of numbers.
std::string ffi_attributes(const Signature& signature) {
  std::vector<std::string> entries;
  for (const Argument& argument : signature.arguments) {
    if (argument.name == kWantedGradients) continue;  // A handler refuses attributes that it has not bound.
    const Attribute& value = argument.constant;
    std::string text = to_mlir(value);
    if (const auto* integers = std::get_if<hlo::Ints>(&value)) text = hlo::array(*integers);
    if (const auto* flags = std::get_if<std::vector<bool>>(&value)) text = hlo::array({flags->begin(), flags->end()});
    if (const auto* texts = std::get_if<std::vector<std::string>>(&value))
      text = quote(join(*texts, std::identity(), "\n"));
    if (const auto* reals = std::get_if<std::vector<double>>(&value)) {
      auto literal = [](double real) { return hlo::float_literal(real, DType::F64); };
      text = reals->empty() ? "array<f64>" : "array<f64: " + join(*reals, literal) + '>';
    }
    if (!std::holds_alternative<std::monostate>(value)) entries.push_back(quote(argument.name) + " = " + text);
  }
  return join(entries, std::identity());
}

// Relative to the largest element, since sums in another order differ by a share of their terms, not of their result.
double tolerance_of(DType dtype) {
  if (hlo::is_low_precision(dtype)) return dtype == DType::F16 ? 1e-2 : 5e-2;
  if (!hlo::is_floating(real_dtype(dtype))) return 0;
  return real_dtype(dtype) == DType::F64 ? 1e-9 : 1e-4;
}

}  // namespace

Slots Emitter::emit_custom_call(const std::string& target, const std::string& attributes, const Values& operands,
                                const std::vector<std::optional<Geometry>>& results,
                                const std::vector<std::pair<size_t, size_t>>& overwrites) {
  hlo::Types types;
  for (const auto& result : results) {
    if (result) types.push_back({result->type.dtype, hlo::pick(result->type.shape, result->order())});
  }
  hlo::CustomCall call{.target = target,
                       .api_version = 4,
                       .backend_config = '{' + attributes + '}',
                       .operand_layouts = hlo::row_major_layouts(types_of(operands)),
                       .result_layouts = hlo::row_major_layouts(types)};
  for (auto [result, operand] : overwrites) {
    call.aliases.emplace_back(
        std::ranges::count_if(std::span(results).first(result), &std::optional<Geometry>::has_value), operand);
  }
  Values written = custom_call(call, operands, types);
  Slots slots;
  auto next = written.begin();
  for (const auto& result : results) {
    slots.push_back({result ? transpose(*next++, hlo::inverse_permutation(result->order())) : Value()});
  }
  return slots;
}

Slots Emitter::emit_named_call(const std::string& target, const Signature& signature, const Slots& operands) {
  Values values;
  for (size_t i = 0; i < signature.visible_operands; ++i) values.push_back(operands[i].value);
  std::vector<std::optional<Geometry>> results;
  for (const auto& result : signature.results) {
    results.push_back(result ? std::optional(Geometry::contiguous(result->type)) : std::nullopt);
  }
  return emit_custom_call(target, ffi_attributes(signature), values, results);
}

std::vector<Geometry> Emitter::offer(const Signature& signature, const Slots& operands) {
  std::vector<Geometry> offered;
  for (size_t i = 0; i < signature.visible_operands; ++i) {
    const Geometry& read = signature.operands[i];
    offered.push_back(operands[i].origin ? operands[i].origin->view : Geometry::ordered(read.type, read.order()));
  }
  return offered;
}

std::optional<Slots> Emitter::emit_kernel(const Kernel& kernel, const Signature& signature, const Slots& operands) {
  std::optional<Replacement> replacement = kernel.accept(signature, offer(signature, operands));
  if (!replacement) return std::nullopt;
  return emit_replacement(kernel, signature, operands, std::move(*replacement));
}

Slots Emitter::emit_replacement(const Kernel& kernel, const Signature& signature, const Slots& operands,
                                Replacement replacement) {
  if (!replacement.target.empty()) return emit_named_call(replacement.target, signature, operands);
  if (!replacement.composite.empty()) {
    Signature renamed = signature;
    renamed.composite = replacement.composite;
    renamed.narrow_attributes = true;
    hlo::Override inside(in_kernel_, true);
    return emit_composite(renamed, operands);
  }
  if (!replacement.function) {
    Signature redefined = signature;
    redefined.definition = replacement.definition;
    Slots inputs(operands.begin(), operands.begin() + static_cast<int64_t>(signature.visible_operands));
    for (const Number& number : replacement.constants) inputs.push_back(as_constant(number));
    hlo::Override inside(in_kernel_, true);
    return emit_definition(redefined, inputs);
  }

  // Buffers are row-major, so each goes in and comes out transposed to its memory order. XLA cancels the transposes.
  Values buffers;
  Interface::HostCall call{{}, {}, std::move(replacement.function), span_name(signature)};
  // Calls share a site only if they compute the same values. XLA may then merge them, and they fail together.
  std::string identity = str(instruction_number_, ' ', &kernel);
  for (size_t i = 0; i < signature.visible_operands; ++i) {
    const Geometry& wanted = replacement.operands[i];
    const std::optional<Slot::Origin>& origin = operands[i].origin;
    bool overwritten = std::ranges::count(replacement.overwrites, i, &std::pair<size_t, size_t>::second) != 0;
    bool in_place = origin && wanted == origin->view && !overwritten;
    buffers.push_back(in_place ? transpose(origin->storage, origin->layout.order())
                               : transpose(operands[i].value, wanted.order()));
    call.byte_offsets.push_back(in_place ? origin->offset * byte_size(wanted.type.dtype) : 0);
    identity += str(hlo::list(wanted.strides), call.byte_offsets.back());
  }
  // A call on shards can neither see the checks nor add to them, and an accelerator's operands are not the host's.
  bool sees_checks = propagated_ == nullptr && !main.target.is_accelerator && !repeating_;
  auto is_in_place = [&](const Graph::Guard& guard) {
    return std::ranges::count(replacement.overwrites, std::pair<size_t, size_t>(guard.result, guard.operand)) != 0;
  };
  Value ok = sees_checks && !guards_.empty() && std::ranges::all_of(guards_, is_in_place) ? passed() : Value();
  bool is_guarded = call.is_guarded = ok.defined();
  bool is_checked = call.is_checked = sees_checks && replacement.may_throw && reports_checks();
  if (is_guarded) buffers.push_back(ok);
  if (is_checked) replacement.results.emplace_back(Geometry::contiguous({DType::Bool, {}}));

  auto [site, added] = sites_.try_emplace(str(identity, is_guarded, is_checked), interface.host_calls.size());
  if (added) interface.host_calls.push_back(std::move(call));
  interface.host_calls[site->second].instructions.push_back(path_[0]);
  Slots results = emit_custom_call(std::string(runtime::kHostCallTarget), str("site = ", site->second, " : i64"),
                                   buffers, replacement.results, replacement.overwrites);
  for (Slot& result : results) result.is_guarded = is_guarded;
  if (is_checked) {
    add_check({"", Interface::Check::Kind::HostCall}, results.back().value, hlo::constant(DType::I64, 0));
    results.pop_back();
  }
  return results;
}

Verification::Verification(const Signature& signature, size_t result)
    : tolerance(tolerance_of(signature.results[result]->type.dtype)) {
  // A wide result of narrow operands, such as attention's logsumexp, is only as good as their products.
  for (size_t i = 0; tolerance > 0 && i < signature.visible_operands; ++i) {
    DType operand = signature.operands[i].type.dtype;
    if (hlo::is_low_precision(operand)) tolerance = std::max(tolerance, tolerance_of(operand));
  }
  std::string message = str("the kernel for ", signature.composite, describe_types(signature), " differs from its ",
                            "decomposition in result ", result, ": the largest error is {}, more than ", tolerance,
                            " of the largest element");
  check = {message, Interface::Check::Kind::Mismatch};
}

void Emitter::verify(const Signature& signature, size_t index, const Value& actual, const Value& expected) {
  if (expected.numel() == 0) return;
  DType wide = hlo::is_complex(expected.dtype()) ? DType::C128 : DType::F64;
  Value a = convert(actual, wide);
  Value b = convert(expected, wide);
  hlo::Ints all = hlo::range(0, b.rank());
  Value difference = where((a == b) | (is_nan(a) & is_nan(b)), 0, abs(a - b));
  Value error = amax(where(is_nan(difference), hlo::highest(DType::F64), difference), all);
  Value scale = amax(where(is_finite(b), abs(b), 0), all);
  auto [allowed, check] = Verification(signature, index);
  add_check(check, error > allowed * (scale + allowed),
            convert(bitcast(convert(error, DType::F32), DType::I32), DType::I64));
}

}  // namespace lazuli::graph
