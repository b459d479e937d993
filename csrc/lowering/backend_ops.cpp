// Internal ops of the backend, which have no ATen counterpart.
#include <ranges>

#include "lowering/lowering.h"
#include "stablehlo/custom_call.h"

namespace lazuli::lowering {
namespace {

// The content of an uninitialised storage, and a dtype conversion (results are converted after every lowering).
LOWER("lazuli::empty", [] { return full(result_type(), 0); });
LOWER("lazuli::convert", [](V x) { return x; });
LOWER("lazuli::assign", [](V /*old*/, V value) { return value; });

LOWER("lazuli::assert_async", [](V condition, std::string_view message, bool of_linalg) {
  check(condition, std::string(message), of_linalg ? Check::Kind::LinAlg : Check::Kind::Assertion);
  return condition;
});

LOWER("lazuli::optimization_barrier", [](const Values& values) {
  return Function::current().emit("stablehlo.optimization_barrier", values, types_of(values));
});

// The layouts of the operands, then of the results, are joined in one list, if there are any. The names and values
// of the frontend attributes are joined by NUL.
LOWER("lazuli::custom_call",
      [](const Values& operands, const Values& like_results, std::string_view target, bool has_side_effect,
         std::string_view config, int64_t api_version, const std::optional<Ints>& layouts, std::string_view frontend) {
        CustomCall call{std::string(target), api_version, config.empty() ? "" : quote(config), has_side_effect};
        for (auto text : std::views::split(frontend, '\0'))
          call.frontend_attributes.emplace_back(text.begin(), text.end());
        int64_t next = 0;
        auto layout_of = [&](V x) {
          next += x.rank();
          return pick(*layouts, range(next - x.rank(), next));
        };
        if (layouts) {
          call.operand_layouts = map_vector(operands, layout_of);
          call.result_layouts = map_vector(like_results, layout_of);
        }
        return custom_call(call, operands, types_of(like_results));
      });

}  // namespace
}  // namespace lazuli::lowering
