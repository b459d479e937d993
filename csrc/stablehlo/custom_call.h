// `stablehlo.custom_call`: a call of something that XLA or a plugin knows by name.
#pragma once

#include "stablehlo/builder.h"

namespace lazuli::hlo {

struct CustomCall {
  std::string target;
  int64_t api_version = 0;
  /// An attribute in MLIR's syntax: a quoted string, or for XLA's FFI a dictionary. Empty for none.
  std::string backend_config{};
  bool has_side_effect = false;
  /// Each one's dimensions, minor to major. With none at all, the compiler chooses.
  std::vector<Ints> operand_layouts{}, result_layouts{};
  /// Pairs of a result and the operand that it overwrites. XLA copies an operand first if anything else still needs it.
  std::vector<std::pair<size_t, size_t>> aliases{};
  /// Names and their values, in turn.
  std::vector<std::string> frontend_attributes{};
};

std::vector<Ints> row_major_layouts(const Types& types);
Values custom_call(const CustomCall& call, const Values& operands, const Types& results);

}  // namespace lazuli::hlo
