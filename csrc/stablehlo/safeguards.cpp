#include "stablehlo/safeguards.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

namespace lazuli::hlo {
namespace {

bool is(const Op& op, std::initializer_list<std::string_view> names) {
  constexpr std::string_view kDialect = "stablehlo.";
  return op.name.starts_with(kDialect) && std::ranges::count(names, std::string_view(op.name).substr(kDialect.size()));
}

bool is_wide_float(const Value& x) { return is_floating(x.dtype()) && byte_size(x.dtype()) > 1; }

// Adds the values that arithmetic reads, directly or through ops that only move or choose elements.
void find_exposed(const Block& block, bool results_are_exposed, std::set<int>& exposed) {
  auto expose = [&](const Values& values) {
    for (const Value& value : values) exposed.insert(value.id());
  };
  if (results_are_exposed) expose(block.results);
  for (const Op& op : std::views::reverse(block.ops)) {
    for (const Block& region : op.regions) find_exposed(region, true, exposed);
    bool moves = is(op, {"reshape", "transpose", "broadcast_in_dim", "slice", "concatenate", "pad", "reverse", "gather",
                         "convert", "select", "maximum", "minimum"});
    bool only_loads = is(op, {"compare", "convolution", "custom_call"}) || (is(op, {"dot_general"}) && op.terms > 1);
    if (moves ? exposed.contains(op.results[0].id()) : !only_loads) expose(op.operands);
  }
}

bool starts_a_pair(const Op& op, const std::set<int>& exposed) {
  bool is_mask = is(op, {"convert"}) && op.operands[0].dtype() == DType::Bool;  // Even a dot may become its multiply.
  bool rewritten = is(op, {"multiply", "divide", "exponential", "logistic", "power", "sqrt", "rsqrt"}) ||
                   (is(op, {"dot_general"}) && op.terms == 1);  // XLA turns an outer product into a multiply.
  return (is_mask || (rewritten && exposed.contains(op.results[0].id()))) && is_wide_float(op.results[0]);
}

// Rewrites one function.
class Safeguards {
 public:
  Safeguards(Block& body, bool is_main) : next_id_(body.unused_id()) {
    body.walk([&](const Op& op) {
      if (is(op, {"constant"}) || (is(op, {"broadcast_in_dim"}) && constants_.contains(op.operands[0].id())))
        constants_.insert(op.results[0].id());
    });
    find_exposed(body, !is_main, exposed_);
    rewrite(body);
  }

 private:
  struct Rewritten {
    std::vector<Op> ops;
    std::map<DType, Value> zeros;
  };

  void rewrite(Block& block) {
    Rewritten out;
    for (Op& op : block.ops) {
      // The scalar function of a reduction, a scatter or a sort can hold no barrier.
      if (is(op, {"while", "if"}) || !op.name.starts_with("stablehlo.")) {
        for (Block& region : op.regions) rewrite(region);
      }
      if (op.needs_safeguards && is(op, {"dynamic_update_slice"})) op.operands[1] = barrier(out, op.operands[1]);
      if (op.needs_safeguards && is(op, {"divide"}) && is_wide_float(op.results[0]) &&
          !constants_.contains(op.operands[1].id()))
        op.operands[1] = hide(out, op.operands[1]);
      if (!op.needs_safeguards || !starts_a_pair(op, exposed_)) {
        out.ops.push_back(std::move(op));
        continue;
      }
      Value unhidden(next_id_++, op.results[0].type());
      Values results = std::exchange(op.results, {unhidden});
      std::string location = op.location;
      out.ops.push_back(std::move(op));
      hide(out, unhidden);
      out.ops.back().results = std::move(results);
      out.ops.back().location = std::move(location);
    }
    block.ops = std::move(out.ops);
  }

  Value append(Rewritten& out, const char* name, Values operands, const Type& type, std::string attributes = {}) {
    out.ops.push_back({name, std::move(operands), {Value(next_id_++, type)}, std::move(attributes)});
    return out.ops.back().results[0];
  }

  Value barrier(Rewritten& out, const Value& x) { return append(out, "stablehlo.optimization_barrier", {x}, x.type()); }

  // A value that equals this one, and of which the compiler knows nothing. It would fold `0 + -0.0` to -0.0.
  Value hide(Rewritten& out, const Value& x) {
    Type scalar{x.dtype(), {}};
    Value& zero = out.zeros[x.dtype()];
    if (!zero.defined())
      zero = barrier(out, append(out, "stablehlo.constant", {}, scalar, "value = dense<0.0> : " + scalar.mlir()));
    Value zeros = append(out, "stablehlo.broadcast_in_dim", {zero}, x.type(), "broadcast_dimensions = " + array({}));
    return append(out, "stablehlo.subtract", {x, zeros}, x.type());
  }

  std::set<int> constants_, exposed_;
  int next_id_;
};

}  // namespace

void add_safeguards(Module& module) {
  Safeguards of_main(module.main.body, true);
  for (Func& function : module.functions) Safeguards of_function(function.body, false);
}

}  // namespace lazuli::hlo
