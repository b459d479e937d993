#include "stablehlo/safeguards.h"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

namespace lazuli::hlo {
namespace {

bool is(const Op& op, std::initializer_list<std::string_view> names) {
  constexpr std::string_view kDialect = "stablehlo.";
  return op.name.starts_with(kDialect) && std::ranges::count(names, std::string_view(op.name).substr(kDialect.size()));
}

bool starts_a_pair(const Op& op) {
  bool rewritten = is(op, {"multiply", "divide", "exponential", "logistic", "power", "sqrt", "rsqrt"}) ||
                   (is(op, {"convert"}) && op.operands[0].dtype() == DType::Bool) ||
                   (is(op, {"dot_general"}) && op.terms == 1);  // XLA turns an outer product into a multiply.
  return rewritten && is_floating(op.results[0].dtype()) && byte_size(op.results[0].dtype()) > 1;
}

// Rewrites one function.
class Safeguards {
 public:
  explicit Safeguards(Block& body) {
    auto count = [&](const Values& values) {
      for (const Value& value : values) next_id_ = std::max(next_id_, value.id() + 1);
    };
    count(body.arguments);
    body.walk([&](const Op& op) {
      count(op.results);
      for (const Block& region : op.regions) count(region.arguments);
      if (is(op, {"constant"}) || (is(op, {"broadcast_in_dim"}) && constants_.contains(op.operands[0].id())))
        constants_.insert(op.results[0].id());
    });
    rewrite(body);
  }

 private:
  struct Rewritten {
    std::vector<Op> ops;
    std::map<DType, Value> negative_zeros;
  };

  void rewrite(Block& block) {
    Rewritten out;
    for (Op& op : block.ops) {
      // The scalar function of a reduction, a scatter or a sort can hold no barrier.
      if (is(op, {"while", "if"}) || !op.name.starts_with("stablehlo.")) {
        for (Block& region : op.regions) rewrite(region);
      }
      if (op.needs_safeguards && is(op, {"dynamic_update_slice"})) op.operands[1] = barrier(out, op.operands[1]);
      if (!op.needs_safeguards || !starts_a_pair(op)) {
        out.ops.push_back(std::move(op));
        continue;
      }
      if (is(op, {"divide"}) && !constants_.contains(op.operands[1].id())) op.operands[1] = hide(out, op.operands[1]);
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

  // A value that equals this one, and of which the compiler knows nothing.
  Value hide(Rewritten& out, const Value& x) {
    Type scalar{x.dtype(), {}};
    Value& zero = out.negative_zeros[x.dtype()];
    if (!zero.defined())
      zero = barrier(out, append(out, "stablehlo.constant", {}, scalar, "value = dense<-0.0> : " + scalar.mlir()));
    Value zeros = append(out, "stablehlo.broadcast_in_dim", {zero}, x.type(), "broadcast_dimensions = " + array({}));
    return append(out, "stablehlo.add", {x, zeros}, x.type());
  }

  std::set<int> constants_;
  int next_id_ = 0;
};

}  // namespace

void add_safeguards(Module& module) {
  Safeguards of_main(module.main.body);
  for (Func& function : module.functions) Safeguards of_function(function.body);
}

}  // namespace lazuli::hlo
