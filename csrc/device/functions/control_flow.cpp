#include "device/functions/control_flow.h"

#include "device/record/recorder.h"
#include "stablehlo/movement.h"

namespace lazuli {
namespace {

using Flow = graph::ControlFlow;

std::vector<std::optional<Geometry>> results_of(const Flow& flow, const Tensors& outputs) {
  std::vector<std::optional<Geometry>> results;
  for (const at::Tensor& output : outputs) {
    Geometry geometry = dense_geometry_of(output);
    bool stacked = flow.kind == Flow::Kind::Scan && results.size() >= flow.carried;
    if (stacked)
      geometry = Geometry::contiguous({geometry.type.dtype, hlo::concat({flow.length}, geometry.type.shape)});
    results.emplace_back(std::move(geometry));
  }
  if (flow.kind == Flow::Kind::While) results.emplace_back(Geometry::contiguous({hlo::DType::I64, {}}));
  return results;
}

}  // namespace

Tensors record_control_flow(const Capture& capture, Flow flow, const Tensors& arguments,
                            const std::vector<Tensors>& outputs, const std::vector<Checks>& checks,
                            const Tensors& operands) {
  static auto& memo = *new Memo<OpPlan>;
  Key key;
  key.add({static_cast<int64_t>(flow.kind), static_cast<int64_t>(flow.carried), flow.length, flow.reverse, flow.first});
  graph::Arrays arrays;
  for (const at::Tensor& operand : operands) arrays.push_back(read(operand));
  std::vector<graph::Body> bodies;
  for (const Tensors& each : outputs) {
    const graph::Body& body =
        bodies.emplace_back(capture.body(arguments, each, checks.empty() ? Checks() : checks.at(bodies.size())));
    key.add_text(key_of_body(body, operands, each).bytes());
    for (const graph::Body::Input& input : std::span(body.inputs).subspan(arguments.size()))
      arrays.push_back(input.array);
  }
  OpPlanPtr plan = memo.get(key, [&] {
    auto made = std::make_shared<OpPlan>();
    made->op = capture.name();
    made->operands = hlo::map_vector(operands, geometry_of);
    made->visible_operands = operands.size();
    made->results = results_of(flow, outputs.back());
    for (size_t i = 0; i < bodies.size(); ++i) {
      std::shared_ptr<OpPlan> alone = plan_of_body(made->op, bodies[i], arguments, outputs[i]);
      made->operands.insert(made->operands.end(), alone->operands.begin() + std::ssize(arguments),
                            alone->operands.end());
      made->checks = made->checks || alone->checks;
      made->may_fail = made->may_fail || alone->may_fail;
      flow.bodies.push_back(bodies[i].graph);
    }
    made->definition = std::move(flow);
    return made;
  });
  auto results = record_plan(plan, std::move(arrays));
  return {results.begin(), results.end()};
}

Tensors residuals_of(const Capture& forward, const Capture& backward, const Tensors& incoming,
                     const Tensors& gradients) {
  graph::Body gradient = backward.body(incoming, gradients);
  std::vector<hlo::Type> types = gradient.graph->input_types(types_of(gradients));
  Tensors used;
  for (size_t i = incoming.size(); i < types.size(); ++i) {
    if (forward.owns(gradient.inputs[i].array)) used.push_back(make_tensor(gradient.inputs[i].array, types[i]));
  }
  // A value varies if it depends on a placeholder or on a random key.
  graph::Body origins = forward.body({}, used);
  std::vector<bool> results;
  auto varies = [&](int id) -> bool {
    return id >= 0 ? results[id] : forward.owns(origins.inputs[~id].array) || origins.inputs[~id].array->is_random_key;
  };
  for (const graph::Graph::Instruction& instruction : origins.graph->instructions) {
    bool any = std::ranges::any_of(origins.graph->operands_of(instruction), varies);
    results.resize(results.size() + instruction.signature->results.size(), any);
  }
  Tensors residuals;
  for (size_t i = 0; i < used.size(); ++i) {
    if (varies(origins.graph->outputs[i])) residuals.push_back(used[i]);
  }
  return residuals;
}

}  // namespace lazuli
