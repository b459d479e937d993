#include "device/functions/composite.h"

#include <c10/util/strides.h>
#include <torch/csrc/autograd/function.h>

#include <unordered_set>

#include "device/record/recorder.h"

namespace lazuli {
namespace {

using torch::autograd::Edge;

c10::IValue to_value(const graph::Attribute& attribute) {
  return std::visit(
      []<typename T>(const T& value) -> c10::IValue {
        if constexpr (std::is_same_v<T, std::monostate> || std::is_same_v<T, hlo::DType>) {
          return {};
        } else {
          return value;
        }
      },
      attribute);
}

// Names the operands and attributes, as a schema does for an op, so that a kernel can be called with them.
void describe_arguments(OpPlan& plan, const Attributes& attributes) {
  std::vector<c10::Argument> formals;
  Stack prototype(plan.visible_operands);
  for (int position = 0; position < std::ssize(prototype); ++position) {
    formals.emplace_back(hlo::str("operand ", position), c10::TensorType::get());
    plan.arguments.push_back({formals.back().name(), graph::Argument::Kind::Tensor, {}, {position}});
  }
  for (const auto& [key, attribute] : attributes) {
    formals.emplace_back(key, c10::AnyType::get());
    plan.arguments.push_back({key, graph::Argument::Kind::Constant, attribute});
    prototype.push_back(to_value(attribute));
  }
  auto schema = std::make_shared<c10::FunctionSchema>(plan.op, "", std::move(formals), std::vector<c10::Argument>());
  plan.aten = std::make_shared<graph::AtenCall>(graph::AtenCall{std::move(schema), std::move(prototype)});
}

at::Tensor tensor_for(const Edge& edge, const std::string& capture) {
  const torch::autograd::InputMetadata& input = edge.function->input_metadata(edge.input_nr);
  TORCH_CHECK(input.device().is_xla(), "the body of ", capture, " uses a tensor on ", input.device(),
              " that requires a gradient; move it to the xla device outside the composite");
  c10::IntArrayRef sizes = C10_AS_INTARRAYREF_SLOW(input.shape_as_dim_vector());
  return make_empty(sizes, c10::contiguous_strides(sizes), input.dtype().toScalarType());
}

}  // namespace

Tensors record_composite(const Capture& capture, const std::string& name, int64_t version, const Attributes& attributes,
                         bool narrow_attributes, const Tensors& arguments, const Tensors& outputs, const Checks& checks,
                         const Tensors& operands) {
  static auto& memo = *new Memo<OpPlan>;
  graph::Body body = capture.body(arguments, outputs, checks);
  Key key = key_of_body(body, operands, outputs);
  key.add_text(name);
  key.add({version, narrow_attributes});
  for (const auto& [attribute, value] : attributes) {
    key.add_text(attribute);
    key.add_text(graph::to_mlir(value));
  }
  OpPlanPtr plan = memo.get(key, [&] {
    std::shared_ptr<OpPlan> made = plan_of_body(name, body, operands, outputs);
    made->composite = name;
    made->version = version;
    made->narrow_attributes = narrow_attributes;
    made->always_composite = true;
    describe_arguments(*made, attributes);
    return made;
  });
  TORCH_CHECK(operands.size() == arguments.size(), name, " expected ", arguments.size(), " operands, but got ",
              operands.size());
  graph::Arrays arrays;
  for (const at::Tensor& operand : operands) arrays.push_back(read(operand));
  auto results = record_plan(plan, body.bind(std::move(arrays)));
  return {results.begin(), results.end()};
}

Tensors record_inline(const Capture& capture, const Tensors& arguments, const Tensors& outputs, const Checks& checks,
                      const Tensors& operands, const std::map<int64_t, int64_t>& new_keys) {
  graph::Body body = capture.body(arguments, outputs, checks);
  graph::Arrays arrays;
  for (size_t i = 0; i < arguments.size(); ++i) arrays.push_back(read(operands.at(i)));
  auto rekey = [&](int64_t key) { return new_keys.contains(key) ? new_keys.at(key) : key; };
  Tensors results;
  for (ArrayPtr& result : graph::replay(*body.graph, body.bind(std::move(arrays), rekey))) {
    auto layout = std::make_shared<Geometry>(dense_geometry_of(outputs[results.size()]));
    results.push_back(make_tensor(std::move(result), std::move(layout)));
  }
  run_if_eager();
  return results;
}

std::string identity_of(const Capture& capture, const Tensors& arguments, const Tensors& outputs,
                        const Checks& checks) {
  graph::Body body = capture.body(arguments, outputs, checks);
  body.merge_equal_keys();
  std::string identity(key_of_body(body, arguments, outputs).bytes());
  for (const auto& [kind, array] : body.inputs) {
    if (kind == graph::Body::Input::Kind::Number) array->number->append_to(identity);
    if (kind == graph::Body::Input::Kind::Capture) graph::append(identity, reinterpret_cast<uintptr_t>(array.get()));
  }
  return identity;
}

std::vector<std::pair<at::Tensor, at::Tensor>> cut_gradients(const Capture& capture, const Tensors& arguments,
                                                             const Tensors& outputs) {
  namespace impl = torch::autograd::impl;
  std::unordered_set<const torch::autograd::Node*> seen{nullptr};
  for (const at::Tensor& argument : arguments) seen.insert(impl::try_get_grad_accumulator(argument).get());
  std::vector<torch::autograd::Node*> open;
  std::vector<std::pair<at::Tensor, at::Tensor>> cuts;
  auto follow = [&](Edge& edge) {
    torch::autograd::Node* node = edge.function.get();
    if (seen.contains(node)) return;
    // A leaf's node has the greatest number.
    if (node->sequence_nr() >= capture.first_autograd_node() && node->sequence_nr() < at::sequence_number::peek() &&
        node->thread_id() == at::RecordFunction::currentThreadId()) {
      seen.insert(node);
      open.push_back(node);
      return;
    }
    auto known = std::ranges::find(cuts, edge, [](const auto& cut) { return impl::gradient_edge(cut.second); });
    if (known == cuts.end()) {
      known =
          cuts.emplace(cuts.end(), tensor_for(edge, capture.name()).requires_grad_(), tensor_for(edge, capture.name()));
      impl::set_gradient_edge(known->second, edge);
    }
    edge = impl::gradient_edge(known->first);
  };
  for (const at::Tensor& output : outputs) {
    if (output.grad_fn() && seen.insert(output.grad_fn().get()).second) open.push_back(output.grad_fn().get());
  }
  while (!open.empty()) {
    torch::autograd::Node* node = open.back();
    open.pop_back();
    for (Edge& edge : node->next_edges()) follow(edge);
  }
  return cuts;
}

}  // namespace lazuli
