// The part of the emitter that reports checks, and skips the writes that follow a failed one.
#include "graph/emit/emitter.h"
#include "lowering/lowering.h"
#include "stablehlo/guarded.h"

namespace lazuli::graph {

using hlo::Value;

void Emitter::add_check(Interface::Check check, const Value& failed, const Value& offending_value) {
  check.instruction = path_[0];
  interface.checks.push_back(std::move(check));
  flags_.push_back(convert(failed, DType::I64));
  flags_.push_back(offending_value);
}

std::optional<Value> Emitter::check_flags() const {
  if (flags_.empty()) return std::nullopt;
  return reshape(stack(flags_, 0), {std::ssize(flags_) / 2, 2});
}

void Emitter::follow(const Value& passed) { passed_[0] = {passed, true}; }

void Emitter::note_checks() {
  for (; noted_flags_ < flags_.size(); noted_flags_ += 2) {
    Passed& passed = passed_[thread_];
    Value ok = flags_[noted_flags_] == 0;
    passed = {passed.value.defined() ? passed.value & ok : ok, false};
  }
}

Value Emitter::passed() {
  if (!reports_checks() || in_region_) return {};
  note_checks();
  Passed& passed = passed_[thread_];
  // Otherwise XLA would evaluate all the checks again in each fusion that asks.
  if (passed.value.defined() && !passed.is_stored)
    passed = {hlo::unary("stablehlo.optimization_barrier", passed.value), true};
  return passed.value;
}

void Emitter::apply_guards(const Signature& signature, const Slots& operands, Slots& results, size_t earlier_ops) {
  if (guards_.empty() || guards_itself(signature) || signature.get<Resharding>() != nullptr) return;
  Value ok = passed();
  for (const Graph::Guard& guard : guards_) {
    Slot& result = results[guard.result];
    if (!ok.defined() || result.is_guarded) continue;
    Value value = guarded(ok, result.value, operands[guard.operand].value, earlier_ops);
    if (result.is_manual()) value = constrain(value, hlo::Sharding::unmarked());
    result = {.value = value, .sharding = result.sharding};
  }
}

}  // namespace lazuli::graph
