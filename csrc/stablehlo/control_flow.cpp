#include "stablehlo/control_flow.h"

#include "stablehlo/elementwise.h"
#include "stablehlo/movement.h"

namespace lazuli::hlo {
namespace {

Values start_of_row(const Value& x, const Value& index) {
  Values starts(x.rank(), constant(index.dtype(), 0));
  starts[0] = index;
  return starts;
}

}  // namespace

Values if_else(const Value& condition, const Types& results, const std::function<Values()>& if_true,
               const std::function<Values()>& if_false) {
  auto region = [](const auto& branch) { return Region{{}, [&branch](const Values& /*none*/) { return branch(); }}; };
  return Function::current().emit("stablehlo.if", {condition}, results, {}, {region(if_true), region(if_false)});
}

Values while_loop(const Values& state, const std::function<Value(const Values&)>& condition,
                  const std::function<Values(const Values&)>& body) {
  Types types = types_of(state);
  auto test = [&](const Values& values) { return Values{condition(values)}; };
  return Function::current().emit("stablehlo.while", state, types, {}, {{types, test}, {types, body}});
}

Values repeat(int64_t count, Values state, const std::function<Values(const Value&, const Values&)>& step) {
  if (count == 0) return state;
  auto body = [&](const Values& now) {
    return concat(step(now.back(), {now.begin(), now.end() - 1}), {now.back() + 1});
  };
  state.push_back(constant(DType::I32, 0));
  state = while_loop(state, [&](const Values& now) { return now.back() < count; }, body);
  state.pop_back();
  return state;
}

Value row_at(const Value& x, const Value& index) {
  Value row = dynamic_slice(x, start_of_row(x, index), replace_at(x.shape(), 0, 1));
  return reshape(row, pick(x.shape(), range(1, x.rank())));
}

Value with_row(const Value& x, const Value& index, const Value& row) {
  return dynamic_update_slice(x, unsqueeze(row, 0), start_of_row(x, index));
}

Values for_each_row(int64_t length, bool reverse, const Values& carry, const Values& xs, const Types& stacked,
                    const std::function<Values(const Value&, const Values&)>& step) {
  Values state = concat(carry, map_vector(stacked, [](const Type& type) { return full(type, 0); }));
  state.push_back(constant(DType::I64, 0));
  auto body = [&](const Values& now) {
    Value index = reverse ? length - 1 - now.back() : now.back();
    Values arguments(now.begin(), now.begin() + std::ssize(carry));
    for (const Value& x : xs) arguments.push_back(row_at(x, index));
    Values next = step(index, arguments);
    for (size_t i = carry.size(); i < next.size(); ++i) next[i] = with_row(now[i], index, next[i]);
    next.push_back(now.back() + 1);
    return next;
  };
  state = while_loop(state, [&](const Values& now) { return now.back() < length; }, body);
  state.pop_back();
  return state;
}

}  // namespace lazuli::hlo
