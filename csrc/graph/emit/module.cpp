#include "graph/emit/module.h"

#include <c10/util/Exception.h>
#include <c10/util/StringUtil.h>

#include <algorithm>
#include <bit>

#include "graph/emit/channels_last.h"
#include "graph/emit/emitter.h"
#include "lowering/lowering.h"
#include "stablehlo/shardy.h"

namespace lazuli::graph {
namespace {

using hlo::Sharding;
using hlo::str;
using hlo::Value;

// For each value, the input that it would have overwritten in eager, and so whose buffer it should be donated. An op's
// nth result of some type is paired with its nth operand of that type, which for an in-place op is `self`.
std::vector<std::optional<int>> overwritten_inputs(const Graph& graph) {
  std::vector<std::optional<int>> overwritten(graph.result_count);
  for (const Graph::Instruction& instruction : graph.instructions) {
    const Signature& signature = *instruction.signature;
    std::span<const int> ids = graph.operands_of(instruction);
    std::vector<bool> taken(ids.size());
    for (size_t r = 0; r < signature.results.size(); ++r) {
      for (size_t i = 0; signature.results[r] && i < ids.size(); ++i) {
        if (taken[i] || signature.operands[i].type != signature.results[r]->type) continue;
        taken[i] = true;
        overwritten[instruction.first_result + r] = ids[i] < 0 ? ~ids[i] : overwritten[ids[i]];
        break;
      }
    }
  }
  return overwritten;
}

// For each input, the output that its buffer is donated to.
std::vector<std::optional<size_t>> pair_donations(const Graph& graph) {
  std::vector<std::optional<int>> overwritten = overwritten_inputs(graph);
  std::vector<std::optional<size_t>> aliased_outputs(graph.inputs.size());
  for (size_t output = 0; output < graph.outputs.size(); ++output) {
    std::optional<int> input = overwritten[graph.outputs[output]];
    if (input && graph.inputs[*input].donatable) aliased_outputs[*input] = output;
  }
  return aliased_outputs;
}

// Adds an argument for each dtype's vector of scalars, and hands out their elements in order.
class ScalarVectors {
 public:
  ScalarVectors(const Graph& graph, int64_t offsets, const std::string& attributes) {
    std::vector<Type> types = graph.input_types();
    for (DType dtype : kNumberDTypes) {
      int64_t size = dtype == DType::I64 ? offsets : 0;
      for (size_t i = 0; i < types.size(); ++i) {
        if (graph.inputs[i].kind != Graph::Input::Kind::Array && types[i].dtype == dtype) ++size;
      }
      if (size > 0) scalars_[dtype].first = hlo::Function::current().add_argument({dtype, {size}}, attributes);
    }
  }

  Value next(DType dtype) {
    auto& [vector, used] = scalars_.at(dtype);
    ++used;
    return reshape(slice(vector, 0, used - 1, used), {});
  }

 private:
  std::map<DType, std::pair<Value, int64_t>> scalars_;
};

// Adds the arguments to the current function, emits the graph, and returns its outputs.
Slots emit_main(Emitter& emitter, const Graph& graph, const std::vector<bool>& dynamic_offsets,
                const std::vector<std::optional<size_t>>& aliased_outputs, bool partitioned) {
  std::vector<Type> types = graph.input_types();
  Slots inputs(graph.inputs.size());
  int position = 0;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (graph.inputs[i].kind != Graph::Input::Kind::Array) continue;
    const Sharding* sharding = graph.inputs[i].sharding;
    std::vector<std::string> attributes;
    if (aliased_outputs[i]) attributes.push_back(str("tf.aliasing_output = ", *aliased_outputs[i], " : i32"));
    if (partitioned) attributes.push_back(sharding_attribute(sharding, types[i].rank()));
    Type type = sharding->padded_type(types[i]);
    bool channels_last = graph.inputs[i].channels_last && !partitioned;
    hlo::Ints order = channels_last ? hlo::channels_last_order(type.rank()) : hlo::range(0, type.rank());
    Value stored =
        emitter.main.add_argument({type.dtype, hlo::pick(type.shape, order)}, hlo::join(attributes, std::identity()));
    stored = transpose(stored, hlo::inverse_permutation(order));
    inputs[i] = {.value = without_padding(stored, types[i], sharding), .sharding = sharding};
    if (channels_last) emitter.interface.placement.channels_last_arguments.insert(position);
    if (aliased_outputs[i]) emitter.interface.donated.push_back(position);
    ++position;
  }
  ScalarVectors scalars(graph, std::ranges::count(dynamic_offsets, true),
                        partitioned ? sharding_attribute(Sharding::unmarked(), 1) : "");
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (graph.inputs[i].kind != Graph::Input::Kind::Array) inputs[i].value = scalars.next(types[i].dtype);
    if (graph.inputs[i].constant) inputs[i] = as_constant(*graph.inputs[i].constant);
  }
  if (graph.follows_checks) {
    emitter.follow(
        emitter.main.add_argument({DType::Bool, {}}, partitioned ? sharding_attribute(Sharding::unmarked(), 0) : ""));
  }
  auto offset_of = [&](size_t instruction) -> lowering::Offset {
    if (dynamic_offsets[instruction]) return scalars.next(DType::I64);
    return graph.instructions[instruction].offset;
  };
  return emitter.emit_graph(graph, inputs, offset_of);
}

// Shardy propagates nothing through CHLO ops. A probe is never run, so elementwise StableHLO ops can replace them.
void replace_chlo(hlo::Block& block) {
  for (hlo::Op& op : block.ops) {
    if (op.name.starts_with("chlo.") && op.name != "chlo.top_k")
      op.name = op.operands.size() == 1 ? "stablehlo.negate" : "stablehlo.add";
    for (hlo::Block& region : op.regions) replace_chlo(region);
  }
}

// Emits the probe, with every op inlined and the values of interest as results, and asks Shardy for their shardings.
Propagated propagate(const Graph& graph, const std::vector<bool>& dynamic_offsets, const Settings& settings) {
  Emitter emitter(settings, Purpose::Probe);
  Slots outputs =
      emit_main(emitter, graph, dynamic_offsets, std::vector<std::optional<size_t>>(graph.inputs.size()), true);
  hlo::Values values = values_of(outputs);
  for (const auto& [path, probed] : emitter.probes) values.insert(values.end(), probed.begin(), probed.end());
  hlo::Module probe = emitter.finish(values);
  replace_chlo(probe.main.body);
  hlo::Shardings found = runtime::propagate_shardings(probe.text());
  found.resize(values.size(), Sharding::unmarked());

  Propagated propagated;
  auto split = std::ranges::find_if(found, &Sharding::is_split);
  int64_t devices = runtime::devices().count();
  propagated.mesh = split != found.end() ? (*split)->mesh() : hlo::Mesh::of({devices}, hlo::range(0, devices));
  auto next = found.begin();
  for (const Slot& output : outputs) {
    propagated.outputs.push_back(output.sharding != nullptr ? output.sharding : *next);
    ++next;
  }
  for (const auto& [path, probed] : emitter.probes) {
    propagated.instructions[path].assign(next, next + std::ssize(probed));
    next += std::ssize(probed);
  }
  return propagated;
}

Slots portable_inputs(Emitter& emitter, const Graph& graph, std::span<const ArrayPtr> arrays,
                      const std::vector<Type>& types, bool with_shardings) {
  Slots inputs;
  for (size_t i = 0; i < types.size(); ++i) {
    bool is_constant = graph.inputs[i].kind == Graph::Input::Kind::Number;
    std::string sharding = with_shardings ? graph.inputs[i].sharding->hlo() : "";
    if (!sharding.empty()) sharding = "mhlo.sharding = " + hlo::quote(sharding);
    inputs.push_back(is_constant ? as_constant(*arrays[i]->number)
                                 : Slot{emitter.main.add_argument(types[i], sharding)});
  }
  return inputs;
}

bool same_placement(const Sharding* a, const Sharding* b) { return a == b || (!a->is_split() && !b->is_split()); }

}  // namespace

std::exception_ptr Interface::Check::error(int64_t offending_value) const {
  c10::SourceLocation here{__func__, __FILE__, __LINE__};
  if (kind == Kind::Assertion) return std::make_exception_ptr(c10::Error(here, message));
  if (kind == Kind::LinAlg) return std::make_exception_ptr(c10::LinAlgError(here, message));
  std::string text = message;
  c10::ReplaceAll(
      text, "{}",
      kind == Kind::Mismatch ? str(std::bit_cast<float>(static_cast<int32_t>(offending_value))) : str(offending_value));
  if (kind == Kind::Index) return std::make_exception_ptr(c10::IndexError(here, text));
  return std::make_exception_ptr(c10::Error(here, text));
}

std::vector<Failure> Interface::failed_checks(const runtime::Buffer& result) const {
  std::vector<int64_t> flags(2 * checks.size());
  checks.empty() ? runtime::wait(result) : runtime::download(result, flags.data());
  std::vector<Failure> failures;
  for (size_t i = 0; i < checks.size(); ++i) {
    if (flags[2 * i] != 0 && checks[i].kind != Check::Kind::HostCall)
      failures.push_back({checks[i].error(flags[2 * i + 1]), {checks[i].instruction}});
  }
  return failures;
}

Module emit_to_run(const Graph& graph, const std::vector<bool>& dynamic_offsets, const Settings& settings,
                   bool partitioned) {
  std::vector<std::optional<size_t>> aliased_outputs = pair_donations(graph);
  Propagated propagated = partitioned ? propagate(graph, dynamic_offsets, settings) : Propagated();
  Emitter emitter(settings, Purpose::Run, partitioned ? &propagated : nullptr);
  std::set<size_t>& channels_last = emitter.interface.placement.channels_last_results;
  if (emitter.main.target.has_cudnn && !partitioned) {
    std::set<hlo::Ints> shapes = channels_last_shapes(graph);
    for (size_t i = 0; i < graph.outputs.size(); ++i) {
      if (shapes.contains(graph.type_of(graph.outputs[i]).shape)) channels_last.insert(i);
    }
  }
  for (size_t i = 0; i < aliased_outputs.size(); ++i) {
    const Graph::Input& input = graph.inputs[i];
    std::optional<size_t>& output = aliased_outputs[i];
    if (output && (input.channels_last != channels_last.contains(*output) ||
                   (partitioned && !same_placement(input.sharding, propagated.outputs[*output]))))
      output.reset();
  }
  hlo::Values results = values_of(emit_main(emitter, graph, dynamic_offsets, aliased_outputs, partitioned));
  if (std::optional<Value> flags = emitter.check_flags()) results.push_back(*flags);
  if (emitter.token().defined()) results.push_back(emitter.token());
  if (emitter.main.target.is_accelerator) {
    Value passed = emitter.passed();
    results.push_back(passed.defined() ? passed : hlo::constant(DType::Bool, true));
  }
  if (results.empty()) results.push_back(hlo::constant(DType::Bool, true));
  emitter.interface.results = types_of(results);
  emitter.interface.checks_position = std::min(graph.outputs.size(), results.size() - 1);
  for (size_t i : channels_last) results[i] = transpose(results[i], hlo::channels_last_order(results[i].rank()));

  std::vector<std::string> attributes;
  if (partitioned) {
    propagated.outputs.resize(results.size(), Sharding::unmarked());
    emitter.interface.placement = {true, propagated.outputs};
    for (size_t i = 0; i < results.size(); ++i) {
      results[i] = with_padding(results[i], propagated.outputs[i]);
      attributes.push_back(sharding_attribute(propagated.outputs[i], results[i].rank()));
    }
  }
  return {emitter.finish(results, attributes), std::move(emitter.interface)};
}

std::string emit_portable(const Graph& graph, std::span<const ArrayPtr> arrays, const std::vector<Type>& types,
                          Purpose purpose) {
  std::shared_ptr<const Settings> current = settings();
  Emitter emitter(*current, purpose);
  Slots inputs = portable_inputs(emitter, graph, arrays, types, purpose == Purpose::Print);
  return emitter.finish(values_of(emitter.emit_graph(graph, inputs))).text();
}

std::pair<std::string, std::vector<Interface::Check>> emit_checks(const Graph& graph, std::span<const ArrayPtr> arrays,
                                                                  const std::vector<Type>& types) {
  std::shared_ptr<const Settings> current = settings();
  Emitter emitter(*current, Purpose::Checks);
  emitter.emit_graph(graph, portable_inputs(emitter, graph, arrays, types, false));
  std::optional<Value> flags = emitter.check_flags();
  if (!flags) return {};
  Value narrow = convert(clamp(*flags, INT32_MIN, INT32_MAX), DType::I32);
  return {emitter.finish({narrow}).text(), std::move(emitter.interface.checks)};
}

}  // namespace lazuli::graph
