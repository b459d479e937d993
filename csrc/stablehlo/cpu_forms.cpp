#include "stablehlo/cpu_forms.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <set>

#include "stablehlo/elementwise.h"

namespace lazuli::hlo {
namespace {

using Form = Value (*)(const Value& x, DType result);

constexpr double kShift = 64;  // Enough to make any denormal number normal, as a power of 2 or of e.

double least_normal(const Value& x) {
  return x.dtype() == DType::F32 ? std::numeric_limits<float>::min() : std::numeric_limits<double>::min();
}

Value either(const Value& condition, const Value& like, double a, double b) {
  return where(condition, constant(like.dtype(), a), b);
}

// The sum is exact, since it is nearer to zero than `x`.
Value exp_of_any(const Value& x, DType /*result*/) {
  Value tiny = x < std::log(least_normal(x)) + 1;
  return exp(x + either(tiny, x, kShift, 0)) * either(tiny, x, std::exp(-kShift), 1);
}

Value log_of_any(const Value& x, DType /*result*/) {
  Value tiny = x < least_normal(x);
  return log(x * either(tiny, x, std::exp2(kShift), 1)) - either(tiny, x, kShift * std::numbers::ln2, 0);
}

Value rsqrt_of_any(const Value& x, DType /*result*/) {
  target().needs_safeguards = true;  // XLA would make it its own again.
  return 1 / sqrt(x);
}

[[maybe_unused]] Value truncate_as_x86(const Value& x, DType result) {
  Value wide = is_low_precision(x.dtype()) ? convert(x, DType::F32) : x;
  double limit = std::exp2(8 * static_cast<double>(byte_size(result)) - 1);
  return where(wide < limit, convert(wide, result), lowest(result));
}

// Null if the op stays.
Form form_of(const Op& op) {
  if (op.operands.size() != 1 || op.results.size() != 1 || !is_floating(op.operands[0].dtype())) return nullptr;
  DType result = op.results[0].dtype();
#ifdef __x86_64__
  if (op.name == "stablehlo.convert" && (result == DType::I32 || result == DType::I64)) return truncate_as_x86;
#endif
  if (result != DType::F32 && result != DType::F64) return nullptr;
  if (op.name == "stablehlo.exponential") return exp_of_any;
  if (op.name == "stablehlo.rsqrt") return rsqrt_of_any;
  return op.name == "stablehlo.log" ? log_of_any : nullptr;
}

// Appends the form's ops, on the operand of `op`, and so that they define its result.
void splice(Form form, const Op& op, int& next_id, std::vector<Op>& ops) {
  Function function(kCpuPlatform);
  function.location = op.location;
  function.target.needs_safeguards = false;  // No rewrite sees through a select.
  Block body = function.finish({form(function.add_argument(op.operands[0].type()), op.results[0].dtype())}).body;
  auto renumber = [&](Value& value) {
    if (value.id() == body.arguments[0].id()) {
      value = op.operands[0];
    } else {
      value = value.id() == body.results[0].id() ? op.results[0] : Value(next_id + value.id(), value.type());
    }
  };
  for (Op& each : body.ops) {
    std::ranges::for_each(each.operands, renumber);
    std::ranges::for_each(each.results, renumber);
    ops.push_back(std::move(each));
  }
  next_id += body.results[0].id();
}

bool is_small_update(const Op& op) {
  bool scatters = op.name == "stablehlo.scatter";
  return (scatters || op.name == "stablehlo.dynamic_update_slice") &&
         is_small_part(op.operands[scatters ? 2 : 1].numel(), op.operands[0].numel());
}

void replace_in(Block& block, int& next_id) {
  std::vector<Op> ops;
  std::set<int> broadcasts, reshapes;
  auto barrier = [&](const Value& x, const Value& result) {
    ops.push_back({"stablehlo.optimization_barrier", {x}, {result}});
    return result;
  };
  auto keep_from_its_users = [&](Op op) {
    Value result = std::exchange(op.results[0], {next_id++, op.results[0].type()});
    Value made = op.results[0];
    ops.push_back(std::move(op));
    barrier(made, result);
  };
  for (Op& op : block.ops) {
    for (Block& region : op.regions) replace_in(region, next_id);
    auto reads = [&](const std::set<int>& ids) { return ids.contains(op.operands[0].id()); };
    bool is_reshape = op.name == "stablehlo.reshape" || op.name == "stablehlo.transpose";
    if (is_reshape) reshapes.insert(op.results[0].id());
    if (op.name == "stablehlo.broadcast_in_dim" || (is_reshape && reads(broadcasts)))
      broadcasts.insert(op.results[0].id());

    if (Form form = form_of(op)) {
      splice(form, op, next_id, ops);
    } else if (is_small_update(op) && !reads(broadcasts)) {  // Those have nothing to copy.
      if (reads(reshapes)) op.operands[0] = barrier(op.operands[0], {next_id++, op.results[0].type()});
      keep_from_its_users(std::move(op));
    } else if (op.name == "stablehlo.sine" || op.name == "stablehlo.cosine") {
      keep_from_its_users(std::move(op));
    } else {
      ops.push_back(std::move(op));
    }
  }
  block.ops = std::move(ops);
}

}  // namespace

void use_cpu_forms(Module& module) {
  auto replace = [](Func& function) {
    int next_id = function.body.unused_id();
    replace_in(function.body, next_id);
  };
  replace(module.main);
  std::ranges::for_each(module.functions, replace);
}

}  // namespace lazuli::hlo
