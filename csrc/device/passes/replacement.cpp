#include "device/passes/replacement.h"

#include "device/record/capture.h"
#include "device/record/op_plan.h"
#include "graph/aten/clean_state.h"

namespace lazuli {
namespace {

using Types = std::vector<std::optional<hlo::Type>>;

// Null if the formula declines.
graph::SignaturePtr record_formula(const std::string& name, Key key, const Types& types, const Formula& formula) {
  static auto& memo = *new Memo<graph::SignaturePtr>(256);
  key.add_text(name);
  for (const std::optional<hlo::Type>& type : types) key.add_text(type ? type->brief() : "");
  return *memo.get(key, [&] {
    CleanState clean;
    Capture capture(name);
    capture.enter();
    Tensors operands = hlo::map_vector(types, [&](const std::optional<hlo::Type>& type) {
      return type ? capture.argument(meta_tensor(Geometry::contiguous(*type))) : at::Tensor();
    });
    Tensors results = formula(operands);
    for (Tensors* tensors : {&operands, &results}) std::erase_if(*tensors, std::not_fn(&at::Tensor::defined));
    if (results.empty()) return std::make_shared<graph::SignaturePtr>();
    graph::Body body = capture.body(operands, results, capture.take_checks());
    TORCH_INTERNAL_ASSERT(body.inputs.size() == operands.size(), name, " has a number among its operands");
    // One op stays itself, so that it can work in place.
    const graph::Graph& made = *body.graph;
    auto is_next_input = [next = 0](int id) mutable { return id == ~next++; };
    if (made.instructions.size() == 1 && made.result_count == 1 && made.outputs == std::vector{0} &&
        made.operands.size() == operands.size() && std::ranges::all_of(made.operands, is_next_input) &&
        made.instructions[0].signature->aten)
      return std::make_shared<graph::SignaturePtr>(made.instructions[0].signature);
    std::shared_ptr<OpPlan> plan = plan_of_body(name, body, operands, results);
    share_id(*plan, key_of_body(body, operands, results));
    return std::make_shared<graph::SignaturePtr>(std::move(plan));
  });
}

}  // namespace

Replacement::Replacement(const std::string& name, Key key, const ValueIds& operands, const graph::Rewrite& rewrite,
                         const Formula& formula) {
  Types types;
  for (std::optional<int> id : operands) {
    types.push_back(id ? std::optional(rewrite.type_of(*id)) : std::nullopt);
    if (id) operands_.push_back(*id);
  }
  signature_ = record_formula(name, std::move(key), types, formula);
}

bool is_replaced(const Settings& settings, const graph::Signature& signature) {
  return std::ranges::any_of(settings.kernels, [&](const UserKernel& kernel) {
    return kernel.platform == runtime::device_type() &&
           (kernel.composite == signature.composite || kernel.composite + "_backward" == signature.composite);
  });
}

std::vector<int> defined_results(const graph::Rewrite& rewrite, size_t instruction) {
  std::vector<int> ids;
  for (int index = 0; const std::optional<Geometry>& result : rewrite.signature(instruction).results) {
    if (result) ids.push_back(rewrite.result(instruction, index));
    ++index;
  }
  return ids;
}

void forward_values(graph::Rewrite& rewrite, size_t instruction, std::vector<int> values) {
  std::vector<int> results = defined_results(rewrite, instruction);
  Types types = hlo::map_vector(results, [&](int id) { return std::optional(rewrite.graph().type_of(id)); });
  rewrite.replace(instruction, record_formula("lazuli::identity", {}, types, std::identity()), std::move(values),
                  std::move(results));
}

}  // namespace lazuli
