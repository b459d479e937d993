#include "stablehlo/builder.h"

#include <algorithm>

namespace lazuli::hlo {
namespace {

thread_local Function* current_function = nullptr;

// Keeps only the ops that the block's results depend on. `live` has a flag for each value of the function.
void eliminate_dead_code(Block& block, std::vector<bool>& live) {
  auto is_live = [&](const Value& value) -> bool { return live[value.id()]; };
  for (const Value& result : block.results) live[result.id()] = true;
  for (auto op = block.ops.rbegin(); op != block.ops.rend(); ++op) {
    if (std::ranges::none_of(op->results, is_live)) continue;
    for (const Value& operand : op->operands) live[operand.id()] = true;
    for (Block& region : op->regions) eliminate_dead_code(region, live);
  }
  std::erase_if(block.ops, [&](const Op& op) { return std::ranges::none_of(op.results, is_live); });
}

}  // namespace

Function::Function(const Target& target) : target(target), outer_(std::exchange(current_function, this)) {}
Function::~Function() { current_function = outer_; }

Function& Function::current() {
  if (current_function == nullptr) throw std::logic_error("a StableHLO op was built outside a function");
  return *current_function;
}

Values Function::define(const Types& types) {
  return map_vector(types, [&](const Type& type) { return Value(next_id_++, type); });
}

Values Function::as_emitted(const Values& values) const {
  return map_vector(values, [&](const Value& value) {
    if (!value.defined()) throw TypeError("expected a tensor, but got None");
    return Value(value.id(), target.emitted(value.type()));
  });
}

Value Function::add_argument(Type type, std::string attributes) {
  Values value = define({std::move(type)});
  blocks_.front().arguments.push_back(as_emitted(value)[0]);
  function_.argument_attributes.push_back(std::move(attributes));
  return value[0];
}

Values Function::emit(std::string_view op, const Values& operands, const Types& results, std::string_view attributes,
                      const std::vector<Region>& regions) {
  Op made{.name = std::string(op), .operands = as_emitted(operands), .attributes = std::string(attributes)};
  for (const Region& region : regions) {
    Values arguments = define(region.arguments);
    blocks_.push_back({as_emitted(arguments), {}, {}, std::string(region.terminator)});
    Values returned = region.body(arguments);
    blocks_.back().results = as_emitted(returned);
    made.regions.push_back(std::move(blocks_.back()));
    blocks_.pop_back();
  }
  Values values = define(results);
  made.results = as_emitted(values);
  made.location = location;
  made.needs_safeguards = target.needs_safeguards;
  blocks_.back().ops.push_back(std::move(made));
  return values;
}

Func Function::finish(const Values& results, std::vector<std::string> result_attributes) {
  function_.body = std::move(blocks_.front());
  function_.body.results = as_emitted(results);
  function_.result_attributes = std::move(result_attributes);
  std::vector<bool> live(next_id_);
  eliminate_dead_code(function_.body, live);
  return std::move(function_);
}

Value emit(std::string_view op, const Values& operands, const Type& result, std::string_view attributes,
           const std::vector<Region>& regions) {
  return Function::current().emit(op, operands, {result}, attributes, regions).front();
}

}  // namespace lazuli::hlo
