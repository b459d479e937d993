#include "stablehlo/custom_call.h"

#include <algorithm>

#include "stablehlo/movement.h"

namespace lazuli::hlo {

std::vector<Ints> row_major_layouts(const Types& types) {
  return map_vector(types, [](const Type& type) {
    Ints minor_to_major = range(0, type.rank());
    std::ranges::reverse(minor_to_major);
    return minor_to_major;
  });
}

Values custom_call(const CustomCall& call, const Values& operands, const Types& results) {
  auto layout = [](const Ints& dims) {
    return str("dense<", dims.empty() ? "" : list(dims), "> : tensor<", dims.size(), "xindex>");
  };
  auto alias = [&](const std::pair<size_t, size_t>& pair) {
    return str("#stablehlo.output_operand_alias<output_tuple_indices = [", results.size() > 1 ? str(pair.first) : "",
               "], operand_index = ", pair.second, ", operand_tuple_indices = []>");
  };
  std::string attributes =
      str("call_target_name = ", quote(call.target), ", api_version = ", call.api_version, " : i32");
  if (call.has_side_effect) attributes += ", has_side_effect = true";
  if (!call.backend_config.empty()) attributes += ", backend_config = " + call.backend_config;
  if (!call.result_layouts.empty()) {
    attributes += str(", operand_layouts = [", join(call.operand_layouts, layout), "], result_layouts = [",
                      join(call.result_layouts, layout), ']');
  }
  if (!call.aliases.empty()) attributes += ", output_operand_aliases = [" + join(call.aliases, alias) + ']';
  if (const std::vector<std::string>& texts = call.frontend_attributes; !texts.empty()) {
    auto entry = [&](int64_t i) { return quote(texts.at(2 * i)) + " = " + quote(texts.at(2 * i + 1)); };
    attributes += ", mhlo.frontend_attributes = {" + join(range(0, std::ssize(texts) / 2), entry) + '}';
  }
  return Function::current().emit("stablehlo.custom_call", operands, results, attributes);
}

}  // namespace lazuli::hlo
