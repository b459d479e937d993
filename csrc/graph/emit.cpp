#include "graph/emit.h"

#include <algorithm>

#include "graph/emitter.h"
#include "lowering/lowering.h"
#include "stablehlo/shardy.h"

namespace lazuli::graph {
namespace {

using hlo::Sharding;
using hlo::str;
using hlo::Value;
using Kind = Graph::Input::Kind;

// The input that a value would have overwritten in eager: an in-place op's result takes after its first operand,
// and the nth result of some type after the nth operand of that type.
std::vector<std::optional<int>> ancestors(const Graph& graph) {
  std::vector<std::optional<int>> ancestor(graph.result_count);
  for (const Graph::Step& step : graph.steps) {
    const Signature& signature = *step.signature;
    std::span<const int> ids = graph.operands_of(step);
    std::vector<bool> taken(ids.size());
    for (size_t r = 0; r < signature.results.size(); ++r) {
      for (size_t i = 0; signature.results[r] && i < ids.size(); ++i) {
        if (taken[i] || signature.operands[i].type != signature.results[r]->type) continue;
        taken[i] = true;
        ancestor[step.first_result + r] = ids[i] < 0 ? ~ids[i] : ancestor[ids[i]];
        break;
      }
    }
  }
  return ancestor;
}

// For each input, the output that takes over its buffer.
std::vector<std::optional<size_t>> pair_donations(const Graph& graph) {
  std::vector<std::optional<int>> ancestor = ancestors(graph);
  std::vector<std::optional<size_t>> heirs(graph.inputs.size());
  for (size_t output = 0; output < graph.outputs.size(); ++output) {
    std::optional<int> input = ancestor[graph.outputs[output]];
    if (input && graph.inputs[*input].expiring) heirs[*input] = output;
  }
  return heirs;
}

// Hands out the elements of the packs of numbers, in order.
class Packs {
 public:
  Packs(const Trace& trace, int64_t offsets, const std::string& attributes) {
    for (DType dtype : kNumberDTypes) {
      int64_t size =
          std::ranges::count_if(trace.inputs, [&](auto& in) { return in->number && in->number->dtype == dtype; });
      if (dtype == DType::I64) size += offsets;
      if (size > 0) packs_[dtype].first = hlo::Function::current().add_argument({dtype, {size}}, attributes);
    }
  }

  Value next(DType dtype) {
    auto& [pack, used] = packs_.at(dtype);
    ++used;
    return reshape(slice(pack, 0, used - 1, used), {});
  }

 private:
  std::map<DType, std::pair<Value, int64_t>> packs_;
};

// Adds the arguments to the current function, emits the graph, and returns its outputs.
Slots emit_main(Emitter& emitter, const Trace& trace, const std::vector<bool>& moving,
                const std::vector<std::optional<size_t>>& heirs, bool partitioned) {
  const Graph& graph = trace.graph;
  std::vector<Type> types = graph.input_types();
  Slots inputs(graph.inputs.size());
  int position = 0;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (graph.inputs[i].kind != Kind::Array) continue;
    const Sharding* sharding = graph.inputs[i].sharding;
    std::vector<std::string> attributes;
    if (heirs[i]) attributes.push_back(str("tf.aliasing_output = ", *heirs[i], " : i32"));
    if (partitioned) attributes.push_back(sharding_attribute(sharding, types[i].rank()));
    Value stored =
        hlo::Function::current().add_argument(sharding->padded_type(types[i]), hlo::join(attributes, std::identity()));
    inputs[i] = {.value = without_padding(stored, types[i], sharding), .sharding = sharding};
    if (heirs[i]) emitter.interface.donated.push_back(position);
    ++position;
  }
  Packs packs(trace, std::ranges::count(moving, true), partitioned ? sharding_attribute(Sharding::unmarked(), 1) : "");
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (graph.inputs[i].kind != Kind::Array) inputs[i].value = packs.next(types[i].dtype);
  }
  auto offset_of = [&](size_t step) -> lowering::Offset {
    if (moving[step]) return packs.next(DType::I64);
    return graph.steps[step].offset;
  };
  return emitter.emit_graph(graph, inputs, offset_of);
}

// A probe's values don't matter, so elementwise ops that Shardy knows can stand for those that it does not.
std::string with_stand_ins(const std::string& module) {
  constexpr std::string_view kOpaque = "= \"chlo.";
  std::string text;
  size_t done = 0;
  for (size_t at = module.find(kOpaque); at != std::string::npos; at = module.find(kOpaque, at + 1)) {
    size_t operands = module.find('(', at);
    if (module.compare(at + kOpaque.size(), 5, "top_k") == 0) continue;
    bool unary = module[module.find_first_of(",)", operands)] == ')';
    text.append(module, done, at - done).append(unary ? "= \"stablehlo.negate\"" : "= \"stablehlo.add\"");
    done = operands;
  }
  return text.append(module, done);
}

// Emits every op as its body, with the values of interest as further results, and asks Shardy for their shardings.
Propagated propagate(const Trace& trace, const std::vector<bool>& moving, const Settings& settings) {
  Emitter emitter(settings, Purpose::Probe);
  hlo::Function main;
  Slots outputs = emit_main(emitter, trace, moving, std::vector<std::optional<size_t>>(trace.inputs.size()), true);
  hlo::Values values = values_of(outputs);
  for (const auto& [path, probed] : emitter.probes) values.insert(values.end(), probed.begin(), probed.end());
  hlo::Shardings found = runtime::propagate_shardings(with_stand_ins(emitter.module.finish(main.finish(values))));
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
    propagated.steps[path].assign(next, next + std::ssize(probed));
    next += std::ssize(probed);
  }
  return propagated;
}

bool lie_alike(const Sharding* a, const Sharding* b) { return a == b || (!a->is_split() && !b->is_split()); }

}  // namespace

Module emit_to_run(const Trace& trace, const std::vector<bool>& moving, const Settings& settings, bool partitioned) {
  std::vector<std::optional<size_t>> heirs = pair_donations(trace.graph);
  Propagated propagated = partitioned ? propagate(trace, moving, settings) : Propagated();
  for (size_t i = 0; partitioned && i < heirs.size(); ++i) {
    if (heirs[i] && !lie_alike(trace.graph.inputs[i].sharding, propagated.outputs[*heirs[i]])) heirs[i].reset();
  }
  Emitter emitter(settings, Purpose::Run, partitioned ? &propagated : nullptr);
  hlo::Function main;
  hlo::Values results = values_of(emit_main(emitter, trace, moving, heirs, partitioned));
  if (std::optional<Value> flags = emitter.check_flags()) results.push_back(*flags);
  emitter.interface.results = types_of(results);

  std::vector<std::string> attributes;
  if (partitioned) {
    propagated.outputs.resize(results.size(), Sharding::unmarked());
    emitter.interface.placement = {true, propagated.outputs};
    for (size_t i = 0; i < results.size(); ++i) {
      results[i] = with_padding(results[i], propagated.outputs[i]);
      attributes.push_back(sharding_attribute(propagated.outputs[i], results[i].rank()));
    }
  }
  return {emitter.module.finish(main.finish(results, attributes)), std::move(emitter.interface)};
}

std::vector<Type> input_types(const Graph& graph, const std::vector<Type>& output_types) {
  std::vector<Type> types = graph.input_types();
  for (size_t i = 0; i < graph.outputs.size(); ++i) {
    if (graph.outputs[i] < 0) types[~graph.outputs[i]] = output_types[i];
  }
  return types;
}

std::string emit_portable(const Trace& trace, const std::vector<Type>& types, Purpose purpose) {
  const Graph& graph = trace.graph;
  std::shared_ptr<const Settings> current = settings();
  Emitter emitter(*current, purpose);
  hlo::Function main;
  Slots inputs;
  for (size_t i = 0; i < types.size(); ++i) {
    bool baked = graph.inputs[i].kind == Kind::Number;
    std::string sharding = purpose == Purpose::Print ? graph.inputs[i].sharding->hlo() : "";
    if (!sharding.empty()) sharding = "mhlo.sharding = " + hlo::quote(sharding);
    inputs.push_back(baked ? bake(*trace.inputs[i]->number) : Slot{main.add_argument(types[i], sharding)});
  }
  return emitter.module.finish(main.finish(values_of(emitter.emit_graph(graph, inputs))));
}

std::string describe(const Trace& trace) {
  const Graph& graph = trace.graph;
  auto name = [](int id) { return id < 0 ? str("%in", ~id) : str('%', id); };
  std::string text = "IR {\n";
  std::vector<Type> types = graph.input_types();
  for (int i = 0; i < std::ssize(types); ++i) {
    const std::optional<Number>& number = trace.inputs[i]->number;
    text += "  " + name(~i) + " = ";
    text +=
        number ? str(types[i].brief(), " xla::number(", number->real.real() + number->integer, ")\n")
               : str(std::ranges::count(graph.operands, ~i) != 0 ? types[i].brief() + ' ' : "", "xla::device_data()\n");
  }
  for (const Graph::Step& step : graph.steps) {
    const Signature& signature = *step.signature;
    auto result_name = [&](int64_t i) { return name(step.first_result + static_cast<int>(i)); };
    text += str("  ", hlo::join(hlo::range(0, std::ssize(signature.results)), result_name), " = ",
                hlo::join(signature.results, [](auto& result) { return result ? result->type.brief() : "None"; }), ' ',
                signature.op, '(', hlo::join(graph.operands_of(step), name), ')');
    for (const Argument& argument : signature.arguments) {
      if (argument.constant.index() != 0) text += str(", ", argument.name, '=', spell(argument.constant));
    }
    if (signature.view) text += str(", strides=", hlo::list(signature.view->strides), ", offset=", step.offset);
    text += '\n';
  }
  return text + "  return " + hlo::join(graph.outputs, name) + "\n}\n";
}

}  // namespace lazuli::graph
