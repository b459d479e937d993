#include "graph/emit/channels_last.h"

namespace lazuli::graph {
namespace {

void add_weights(const Graph& graph, std::set<hlo::Ints>& shapes) {
  for (const Graph::Instruction& instruction : graph.instructions) {
    const Signature& signature = *instruction.signature;
    for (const GraphPtr& body : signature.bodies()) add_weights(*body, shapes);
    bool is_backward = signature.op == "aten::convolution_backward";
    if (!is_backward && signature.op != "aten::convolution" && signature.op != "aten::_convolution") continue;
    const Type& weight = signature.operands[is_backward ? 2 : 1].type;
    bool orders_differ = weight.shape[1] > 1 && weight.numel() > weight.shape[0] * weight.shape[1];
    if (orders_differ) shapes.insert(weight.shape);
  }
}

}  // namespace

std::set<hlo::Ints> channels_last_shapes(const Graph& graph) {
  std::set<hlo::Ints> shapes;
  add_weights(graph, shapes);
  std::vector<Type> types = graph.input_types();
  for (size_t i = 0; i < types.size(); ++i) {
    if (graph.inputs[i].channels_last) shapes.insert(types[i].shape);
  }
  return shapes;
}

}  // namespace lazuli::graph
