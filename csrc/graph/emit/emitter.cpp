#include "graph/emit/emitter.h"

#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>

#include <utility>

#include "graph/ir/updates.h"
#include "graph/ir/writes.h"
#include "lowering/lowering.h"

namespace lazuli::graph {
namespace {

using hlo::Function;
using hlo::join;
using hlo::quote;
using hlo::str;
using hlo::Value;
using hlo::Values;

// XLA generates a fusion's code recursively, and overflows its stack on a chain of some thousands of ops.
constexpr int kLongestFusion = 64;

// People read a module in a plain form, with few conversions. An export has none of the forms for CUDA's libraries.
hlo::Target target_for(Purpose purpose) {
  hlo::Target target = runtime::target();
  if (purpose == Purpose::Print) return {.has_64_bit_types = target.has_64_bit_types, .fuses_bias = true};
  if (purpose == Purpose::Run || purpose == Purpose::Probe) return target;
  return {.is_accelerator = target.is_accelerator, .has_xla_cpu_compiler = target.has_xla_cpu_compiler};
}

// A kernel does, and so does a product that an accelerator leaves to a library. A small one becomes multiplications.
bool ends_fusions(const Settings& settings, const Signature& signature) {
  auto is_large = [](const Geometry& operand) { return operand.type.numel() >= 1024; };
  bool in_library =
      hlo::target().is_accelerator && signature.has_products && std::ranges::any_of(signature.operands, is_large);
  return in_library || !kernels_for(settings, signature).empty();
}

// XLA reads `op_type` from a name that ends in a colon, `op_name` from the other, and the source from the rest.
std::string location_of(const Graph::Instruction& instruction) {
  std::string name = instruction.signature->op;
  if (size_t colons = name.find("::"); colons != std::string::npos) name.replace(colons, 2, "__");
  Source source = instruction.source ? *instruction.source : Source();
  std::string line = source.file.empty() ? "" : str(", ", quote(source.file), ':', source.line, ":0");
  return "fused[" + quote(name + ':') + ", " + quote(source.prefix + name) + line + ']';
}

Attribute attribute_of(const Number& number) {
  if (number.dtype == DType::Bool) return number.integer != 0;
  if (number.dtype == DType::I64) return number.integer;
  if (hlo::is_complex(number.dtype)) return std::vector<double>{number.real.real(), number.real.imag()};
  return number.real.real();
}

std::string to_narrow_mlir(const Attribute& value) {
  auto single = [](double real) { return hlo::float_literal(static_cast<float>(real), DType::F32); };
  auto dense = [](const auto& items, auto spell, const char* type) {
    return str("dense<", items.empty() ? "" : '[' + join(items, spell) + ']', "> : tensor<", items.size(), 'x', type,
               '>');
  };
  if (const auto* real = std::get_if<double>(&value)) return single(*real) + " : f32";
  if (const auto* reals = std::get_if<std::vector<double>>(&value)) return dense(*reals, single, "f32");
  if (const auto* integers = std::get_if<hlo::Ints>(&value))
    return dense(*integers, [](int64_t i) { return str(i); }, "i64");
  return to_mlir(value);
}

std::string attributes_of(const Signature& signature, const Slots& operands) {
  std::vector<std::string> entries;
  std::vector<std::string> absent;
  for (const Argument& argument : signature.arguments) {
    Attribute value = argument.constant;
    if (argument.kind == Argument::Kind::Number && operands[argument.operands[0]].number) {
      value = attribute_of(*operands[argument.operands[0]].number);
    }
    bool has_reals = std::holds_alternative<double>(value) || std::holds_alternative<std::vector<double>>(value);
    bool narrow = signature.narrow_attributes || (!hlo::target().has_64_bit_types && has_reals);
    if (!std::holds_alternative<std::monostate>(value))
      entries.push_back(quote(argument.name) + " = " + (narrow ? to_narrow_mlir(value) : to_mlir(value)));
    if (argument.kind == Argument::Kind::Tensor && argument.operands[0] < 0) absent.push_back(argument.name);
  }
  if (!absent.empty()) entries.push_back("absent_operands = [" + join(absent, quote) + ']');
  return join(entries, std::identity());
}

// StableHLO allows only ASCII words in a composite's name, so any other byte is spelled in hexadecimal.
std::string legal_name(const std::string& name) {
  constexpr std::string_view kHex = "0123456789ABCDEF";
  auto is_letter = [](char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); };
  std::string legal = is_letter(name.at(0)) ? "" : "x";
  char escape = '_';  // The namespace may not even have a dollar sign.
  for (char c : name) {
    if (c == '.') escape = '$';
    auto byte = static_cast<unsigned char>(c);
    bool plain = is_letter(c) || (c >= '0' && c <= '9') || c == '_' || c == '.';
    legal += plain ? std::string{c} : std::string{escape, kHex[byte / 16], kHex[byte % 16]};
  }
  return legal;
}

Slots emit_strided(const Signature& signature, const Slots& operands, const lowering::Offset& offset) {
  const Geometry& layout = signature.operands[0];
  const Geometry& view = *signature.get<View>();
  const Value& storage = operands[0].value;
  if (operands.size() == 2) return {{write_strided(storage, layout, view, offset, operands[1].value)}};
  Slot slot{read_strided(storage, layout, view, offset)};
  const auto* fixed = std::get_if<int64_t>(&offset);
  if (fixed != nullptr && view.type.dtype == layout.type.dtype && !view.conjugated && !view.negated) {
    slot.origin = {storage, layout, view, *fixed};
  }
  return {slot};
}

// Otherwise XLA could order the read after the update, and would copy the whole array for it.
void read_before_updating(Slot& array, Slots& read) {
  if (array.value.is_broadcast) return;
  Values values{array.value};
  std::ranges::copy_if(values_of(read), std::back_inserter(values), &Value::defined);
  values = Function::current().emit("stablehlo.optimization_barrier", values, types_of(values));
  auto next = values.begin();
  array.value = *next++;
  for (Slot& slot : read) slot = {slot.value.defined() ? *next++ : Value()};
}

}  // namespace

Values values_of(const Slots& slots) { return hlo::map_vector(slots, &Slot::value); }

Slots spread(const Signature& signature, const Values& defined) {
  Slots slots;
  auto next = defined.begin();
  for (const auto& result : signature.results) slots.push_back({result ? *next++ : Value()});
  return slots;
}

Slot as_constant(const Number& number) {
  if (!hlo::is_complex(number.dtype)) {
    bool floating = hlo::is_floating(number.dtype);
    return {hlo::constant(number.dtype, floating ? hlo::Literal(number.real.real()) : number.integer), number};
  }
  DType part = hlo::real_dtype(number.dtype);
  return {hlo::complex(hlo::constant(part, number.real.real()), hlo::constant(part, number.real.imag())), number};
}

Emitter::Emitter(const Settings& settings, Purpose purpose, const Propagated* propagated)
    : main(target_for(purpose)), settings_(settings), purpose_(purpose), propagated_(propagated) {
  interface.options.custom = settings.compile_options;
  main.target.partitioned = purpose == Purpose::Probe || propagated != nullptr;
}

hlo::Module Emitter::finish(const Values& results, std::vector<std::string> result_attributes) {
  module_.main = main.finish(results, std::move(result_attributes));
  return std::move(module_);
}

// On a CPU all three are float32, and XLA's default on an accelerator is less.
std::string_view Emitter::precision_of(const Signature& signature) const {
  if (settings_.matmul_precision != "default") return settings_.matmul_precision == "high" ? "HIGH" : "HIGHEST";
  if (runtime::device_type() == "CPU") return "DEFAULT";
  return signature.allows_tf32 ? "HIGH" : "HIGHEST";
}

uint64_t Emitter::number_instruction(const Graph::Instruction& instruction, const Slots& operands,
                                     const lowering::Offset& offset) {
  std::string key;
  append(key, instruction.signature->id);
  append(key, std::holds_alternative<Value>(offset) ? ~static_cast<int64_t>(path_[0]) : instruction.offset);
  for (const Slot& operand : operands) append(key, operand.value_number);
  auto [entry, added] = value_numbers_.try_emplace(std::move(key), next_value_number_);
  if (added) next_value_number_ += instruction.signature->results.size();
  return entry->second;
}

Slots Emitter::emit_graph(const Graph& graph, Slots inputs, const std::function<lowering::Offset(size_t)>& offset_of) {
  path_.push_back(0);
  auto leave = c10::make_scope_exit([&] { path_.pop_back(); });
  for (Slot& input : inputs) {
    if (input.value_number == 0) input.value_number = next_value_number_++;
  }
  std::vector<char> used(graph.result_count);
  for (const auto* ids : {&graph.operands, &graph.outputs}) {
    for (int id : *ids) {
      if (id >= 0) used[id] = 1;
    }
  }
  Slots results;
  LaterUpdates updates(graph);
  std::vector<bool> packs = packs_inputs_for_a_collective(graph);
  std::vector<size_t> first_ops;  // For each instruction, how many ops the block had before it.
  std::vector<int> chains;        // For each result, how many instructions XLA could fuse to make it.
  auto gather = [&](std::span<const int> ids) {
    return hlo::map_vector(ids, [&](int id) { return id < 0 ? inputs[~id] : results[id]; });
  };
  for (size_t i = 0; i < graph.instructions.size(); ++i) {
    const Graph::Instruction& instruction = graph.instructions[i];
    const Signature& signature = *instruction.signature;
    bool reshards = signature.get<Resharding>() != nullptr;
    path_.back() = i;
    if (path_.size() == 1) {
      note_checks();
      thread_ = instruction.thread;
    }
    hlo::Override guarding(guards_, graph.guards_of(i));
    first_ops.push_back(Function::current().ops().size());
    Function::current().location = location_of(instruction);
    lowering::Offset offset = offset_of ? offset_of(i) : instruction.offset;
    Slots operands = gather(graph.operands_of(instruction));
    for (size_t k = 0; packs[i] && k < operands.size(); ++k) {
      if (graph.operands_of(instruction)[k] < 0) read_after_collectives(operands[k]);
    }
    auto emit = [&](const Slots& slots) {
      if (reshards) return Slots{emit_resharding(signature, slots[0])};
      if (is_assignment(signature)) return Slots{{.value = slots[1].value, .sharding = slots[1].sharding}};
      if (signature.get<View>() == nullptr)
        return emit_instruction(signature, slots,
                                std::span(used).subspan(instruction.first_result, signature.results.size()));
      Slots strided = emit_strided(signature, slots, offset);
      if (propagated_ != nullptr) strided[0].origin.reset();  // A view's shard need not lie in its storage's shard.
      return strided;
    };
    bool manual = !reshards && std::ranges::any_of(operands, &Slot::is_manual);
    hlo::Override numbered(instruction_number_, number_instruction(instruction, operands, offset));
    Slots made = manual ? emit_manually(operands, emit) : emit(operands);
    // Writing back a view that was updated by index is one update, from the read of the view on.
    bool writes_back = !guards_.empty() && i > 0 && updates.is_written_back(i - 1);
    apply_guards(signature, operands, made,
                 first_ops[writes_back ? graph.producer(graph.operands_of(graph.instructions[i - 1])[0]) : i]);
    if (std::optional<int> id =
            purpose_ == Purpose::Run && propagated_ == nullptr ? updates.array_read_by(i) : std::nullopt)
      read_before_updating(*id < 0 ? inputs[~*id] : results[*id], made);
    bool is_lowered = propagated_ == nullptr && guards_.empty() && signature.has_products &&
                      kernels_for(settings_, signature).empty();
    for (size_t r = 0; r < made.size(); ++r) {
      made[r].value_number = instruction_number_ + r;
      made[r].producer = is_lowered ? &signature : nullptr;
    }
    if (signature.has_products && !in_composite_ && !in_region_ && !in_kernel_) {
      for (size_t r = 0; r < made.size(); ++r) {
        if (used[instruction.first_result + r] != 0 && made[r].value.numel() > 0) product_ = made[r].value;
      }
    }
    int chain = 0;
    for (int id : graph.operands_of(instruction)) chain = std::max(chain, id < 0 ? 0 : chains[id] + 1);
    if (purpose_ != Purpose::Run || ends_fusions(settings_, signature)) chain = 0;
    if (chain >= kLongestFusion) {
      for (Slot& slot : made) {
        if (slot.value.defined()) slot.value = hlo::unary("stablehlo.optimization_barrier", slot.value);
      }
      chain = 0;
    }
    chains.resize(chains.size() + made.size(), chain);
    std::ranges::move(made, std::back_inserter(results));
  }
  Slots outputs = gather(graph.outputs);
  TORCH_CHECK(path_.size() == 1 || std::ranges::none_of(outputs, &Slot::is_manual),
              "a composite that enables manual sharding must disable it too");
  return outputs;
}

Slots Emitter::emit_instruction(const Signature& signature, const Slots& operands, std::span<const char> used) {
  if (purpose_ == Purpose::Probe) {
    Slots made = emit_definition(signature, operands);
    if (!in_region_ && (signature.opaque || !kernels_for(settings_, signature).empty()))
      probe(signature, operands, made);
    return made;
  }
  Slots made = emit_op(signature, operands, used);
  if (propagated_ != nullptr && !in_kernel_) constrain_as_probed(signature, made);
  return made;
}

Slots Emitter::emit_op(const Signature& signature, const Slots& operands, std::span<const char> used) {
  // A kernel that emits may name composites of its own, and may use the op that it replaces.
  if (in_kernel_)
    return signature.always_composite ? emit_composite(signature, operands) : emit_definition(signature, operands);
  interface.options.deterministic |= signature.deterministic;
  std::optional<Slots> results;
  std::vector<const Kernel*> kernels;
  if (purpose_ == Purpose::Run && (propagated_ == nullptr || !in_region_))
    kernels = kernels_for(settings_, signature, operands.empty() ? nullptr : operands[0].producer);
  if (purpose_ == Purpose::Export) kernels = export_kernels_for(settings_, signature);
  for (const Kernel* kernel : kernels) {
    std::optional<Signature> told;  // A host function would outlive it.
    if (kernel->needs_xla()) told.emplace(signature).needs_result.assign(used.begin(), used.end());
    results = propagated_ != nullptr ? emit_kernel_on_shards(*kernel, told ? *told : signature, operands)
                                     : emit_kernel(*kernel, told ? *told : signature, operands);
    if (results) break;
  }
  bool by_kernel = results.has_value();
  if (!by_kernel && !is_composite(settings_, signature)) return emit_definition(signature, operands);
  if (!repeating_) ++interface.calls[{signature.composite, describe_types(signature), by_kernel}];

  // Checks cannot leave a composite, so it is inlined to verify the kernels inside it, or to see one of them fail.
  bool verifying = purpose_ == Purpose::Run && settings_.verify_kernels;
  bool inlined = verifying || purpose_ == Purpose::ExportInlined || purpose_ == Purpose::Checks ||
                 (purpose_ == Purpose::Run && !main.target.is_accelerator && calls_out(settings_, signature));
  if (!by_kernel && inlined) return emit_definition(signature, operands);
  if (!by_kernel) results = emit_composite(signature, operands);
  if (reports_checks() && (signature.checks || verifying)) {
    hlo::Override repeating(repeating_, true);
    Slots expected = emit_definition(signature, operands);  // Only the ops that the checks need survive.
    for (size_t i = 0; verifying && i < expected.size(); ++i) {
      if (used[i] != 0) verify(signature, i, (*results)[i].value, expected[i].value);
    }
  }
  return *results;
}

Slots Emitter::emit_definition(const Signature& signature, const Slots& operands) {
  if (const auto* graph = signature.get<GraphPtr>()) return spread(signature, values_of(emit_graph(**graph, operands)));
  if (signature.get<ControlFlow>() != nullptr) return emit_control_flow(signature, operands);
  if (const auto* fallback = signature.get<KernelPtr>()) {
    if (purpose_ == Purpose::Run) return emit_kernel(**fallback, signature, operands).value();
    TORCH_CHECK_NOT_IMPLEMENTED(purpose_ != Purpose::Export && purpose_ != Purpose::ExportInlined, signature.op,
                                " cannot be exported: it has no lowering, and runs only as a fallback to the CPU");
    return emit_named_call(signature.op, signature, operands);
  }
  const auto* lowering = std::get<const lowering::Lowering*>(signature.definition);
  if (signature.has_products) hlo::target().precision = precision_of(signature);
  lowering::LoweringCall call = make_call(signature, values_of(operands));
  Slots results;
  for (Value& value : signature.communicates ? run_collective(*lowering, call) : lowering::run(*lowering, call))
    results.push_back({std::move(value)});
  if (!reports_checks() || signature.checks_numbers) return results;
  for (const lowering::Check& check : call.checks) {
    add_check({signature.op + ": " + check.message, check.kind}, check.failed, check.offending_value);
  }
  return results;
}

Slots Emitter::emit_composite(const Signature& signature, const Slots& operands) {
  // A number whose value is known is no operand: it is a constant in the body, and an attribute if it has a name.
  std::vector<bool> is_constant(operands.size());
  for (size_t i = signature.visible_operands; i < operands.size(); ++i) is_constant[i] = operands[i].number.has_value();
  for (const Argument& argument : signature.arguments) {
    if (argument.kind != Argument::Kind::Number) continue;
    is_constant[argument.operands[0]] = operands[argument.operands[0]].number.has_value();
  }

  Values passed;
  std::string symbol;
  hlo::Types types;
  {
    const Function& caller = Function::current();
    Function body(caller.target);
    body.location = caller.location;
    hlo::Override inside(in_composite_, true);
    Slots arguments;
    for (size_t i = 0; i < operands.size(); ++i) {
      arguments.push_back(is_constant[i] ? as_constant(*operands[i].number)
                                         : Slot{body.add_argument(operands[i].value.type())});
      arguments.back().value_number = operands[i].value_number;
      if (!is_constant[i]) passed.push_back(operands[i].value);
    }
    Values results = values_of(emit_definition(signature, arguments));
    std::erase_if(results, [](const Value& value) { return !value.defined(); });
    types = types_of(results);
    symbol = module_.add_function(signature.composite, body.finish(results));
  }
  std::string attributes = str("name = ", quote(legal_name(signature.composite)), ", composite_attributes = {",
                               attributes_of(signature, operands), "}, decomposition = ", symbol,
                               ", version = ", signature.version, " : i32");
  return spread(signature, Function::current().emit("stablehlo.composite", passed, types, attributes));
}

}  // namespace lazuli::graph
