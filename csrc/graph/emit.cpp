#include "graph/emit.h"

#include <algorithm>

#include "graph/emitter.h"
#include "lowering/lowering.h"

namespace lazuli::graph {
namespace {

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
  Packs(const Trace& trace, int64_t offsets) {
    for (DType dtype : kNumberDTypes) {
      int64_t size =
          std::ranges::count_if(trace.inputs, [&](auto& in) { return in->number && in->number->dtype == dtype; });
      if (dtype == DType::I64) size += offsets;
      if (size > 0) packs_[dtype].first = hlo::Function::current().add_argument({dtype, {size}});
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

}  // namespace

Module emit_to_run(const Trace& trace, const std::vector<bool>& moving, const Settings& settings) {
  const Graph& graph = trace.graph;
  std::vector<Type> types = graph.input_types();
  std::vector<std::optional<size_t>> heirs = pair_donations(graph);
  Emitter emitter(settings, Purpose::Run);
  hlo::Function main;
  Slots inputs(graph.inputs.size());
  int position = 0;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (graph.inputs[i].kind != Kind::Array) continue;
    inputs[i].value = main.add_argument(types[i], heirs[i] ? str("tf.aliasing_output = ", *heirs[i], " : i32") : "");
    if (heirs[i]) emitter.interface.donated.push_back(position);
    ++position;
  }
  Packs packs(trace, std::ranges::count(moving, true));
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (graph.inputs[i].kind != Kind::Array) inputs[i].value = packs.next(types[i].dtype);
  }
  auto offset_of = [&](size_t step) -> lowering::Offset {
    if (moving[step]) return packs.next(DType::I64);
    return graph.steps[step].offset;
  };

  hlo::Values results;
  for (const Slot& slot : emitter.emit_graph(graph, inputs, offset_of)) results.push_back(slot.value);
  if (std::optional<Value> flags = emitter.check_flags()) results.push_back(*flags);
  emitter.interface.results = types_of(results);
  return {emitter.module.finish(main.finish(results)), std::move(emitter.interface)};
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
    inputs.push_back(baked ? bake(*trace.inputs[i]->number) : Slot{main.add_argument(types[i])});
  }
  hlo::Values results;
  for (const Slot& slot : emitter.emit_graph(graph, inputs)) results.push_back(slot.value);
  return emitter.module.finish(main.finish(results));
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
