// The part of the emitter that keeps collectives in their order, and in their places among the other work.
#include "graph/emit/emitter.h"
#include "lowering/lowering.h"

namespace lazuli::graph {

std::vector<bool> packs_inputs_for_a_collective(const Graph& graph) {
  size_t count = graph.instructions.size();
  std::vector<bool> packs(count);
  auto communicates = [](const Graph::Instruction& each) { return each.signature->communicates; };
  if (std::ranges::none_of(graph.instructions, communicates)) return packs;
  std::vector<bool> only_of_inputs(count);
  for (size_t i = 0; i < count; ++i) {
    const Signature& signature = *graph.instructions[i].signature;
    only_of_inputs[i] = !signature.has_products && !signature.may_fail && graph.guards_of(i).empty() &&
                        std::ranges::all_of(graph.operands_of(graph.instructions[i]),
                                            [&](int id) { return id < 0 || only_of_inputs[graph.producer(id)]; });
  }
  for (size_t i = count; i-- > 0;) {
    const Graph::Instruction& instruction = graph.instructions[i];
    if (!packs[i] && !(communicates(instruction) && instruction.signature->bodies().empty())) continue;
    for (int id : graph.operands_of(instruction)) {
      if (id >= 0 && only_of_inputs[graph.producer(id)]) packs[graph.producer(id)] = true;
    }
  }
  return packs;
}

void Emitter::read_after_collectives(Slot& input) const {
  if (!token_.defined() || input.value.rank() == 0) return;
  hlo::Values both{input.value, token_};
  input = {.value = hlo::Function::current().emit("stablehlo.optimization_barrier", both, types_of(both))[0],
           .value_number = input.value_number};
}

// A collective may overlap the work since the one before it. If it began sooner, all of a sharded model's weights could
// be gathered at once.
hlo::Values Emitter::run_collective(const lowering::Lowering& lowering, lowering::LoweringCall& call) {
  std::ranges::copy_if(hlo::Values{token_, earlier_product_}, std::back_inserter(call.after), &hlo::Value::defined);
  hlo::Values results = lowering::run(lowering, call);
  interface.placement.replicas = call.replicas;
  token_ = call.after[0];
  earlier_product_ = std::exchange(product_, {});
  return results;
}

}  // namespace lazuli::graph
