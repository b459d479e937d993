#include "stablehlo/guarded.h"

#include <algorithm>
#include <ranges>

#include "stablehlo/elementwise.h"
#include "stablehlo/movement.h"

namespace lazuli::hlo {
namespace {

bool is_update(const Op& op) { return op.name == "stablehlo.dynamic_update_slice" || op.name == "stablehlo.scatter"; }

// The ops from `old` to `updated`, if they are updates of a part, and the changes of shape around those.
std::vector<Op> partial_updates(const Value& updated, const Value& old, std::span<const Op> ops) {
  std::vector<Op> chain;
  int id = updated.id();
  auto is_old = [&] { return id == old.id() || (old.transposition && id == old.transposition->source.id()); };
  for (const Op& op : std::views::reverse(ops)) {
    if (op.results.empty() || op.results[0].id() != id) continue;
    bool moves = op.name == "stablehlo.reshape" || op.name == "stablehlo.transpose";
    if (!moves && !is_update(op)) return {};
    chain.insert(chain.begin(), op);
    id = op.operands[0].id();
  }
  return is_old() && std::ranges::any_of(chain, is_update) ? chain : std::vector<Op>();
}

}  // namespace

Value guarded(const Value& enabled, const Value& updated, const Value& old, size_t earlier_ops) {
  Function& function = Function::current();
  std::vector<Op> chain = partial_updates(updated, old, function.ops().subspan(earlier_ops));
  if (chain.empty()) return where(enabled, updated, old);
  Value value = chain.front().operands[0];
  for (Op& op : chain) {
    op.operands[0] = value;
    if (op.name == "stablehlo.scatter") {
      op.operands[1] = where(enabled, op.operands[1], -1);  // An update that is out of bounds is skipped.
    } else if (is_update(op)) {
      Value part = dynamic_slice(value, {op.operands.begin() + 2, op.operands.end()}, op.operands[1].shape());
      op.operands[1] = where(enabled, op.operands[1], part);
    }
    value = emit(op.name, op.operands, op.results[0].type(), op.attributes);
    function.latest().regions = std::move(op.regions);
  }
  return {value.id(), updated.type()};
}

}  // namespace lazuli::hlo
