// The part of the emitter that emits branches and loops.
#include "graph/emit/emitter.h"
#include "lowering/random.h"

namespace lazuli::graph {

using hlo::Value;
using hlo::Values;

// Brings the checks inside a region out of it, as two more values: the number of the first that failed, counting from
// 1, and its offending value. There are none where nothing can fail.
class Emitter::CarriedChecks {
 public:
  CarriedChecks(Emitter& emitter, const Signature& signature) : flags_(emitter.flags_), first_(flags_.size()) {
    const Settings& settings = emitter.settings_;  // A kernel that emits may have checks of its own.
    if (emitter.reports_checks() && (signature.may_fail || settings.verify_kernels || !settings.kernels.empty()))
      none_failed = {hlo::constant(DType::I64, 0), hlo::constant(DType::I64, 0)};
  }

  /// The two values, given those before the checks that have been emitted since the last call.
  Values after(Values state) {
    for (; next_ < flags_.size(); next_ += 2) {
      Value is_first = (state[0] == 0) & (flags_[next_] != 0);
      state = {where(is_first, number_of(next_), state[0]), where(is_first, flags_[next_ + 1], state[1])};
    }
    return state;
  }

  /// Removes the two values from the end of `values`, and returns them.
  Values take(Values& values) const {
    Values state(values.end() - std::ssize(none_failed), values.end());
    values.resize(values.size() - state.size());
    return state;
  }

  /// Outside the region again, makes the checks' flags from the two values.
  void report(const Values& state) {
    for (size_t i = first_; i < flags_.size(); i += 2) {
      flags_[i] = convert(state[0] == number_of(i), DType::I64);
      flags_[i + 1] = state[1];
    }
  }

  Values none_failed;

 private:
  static int64_t number_of(size_t flag) { return static_cast<int64_t>(flag / 2 + 1); }

  Values& flags_;
  size_t first_, next_ = first_;
};

Slots Emitter::emit_control_flow(const Signature& signature, const Slots& operands) {
  const ControlFlow& flow = *signature.get<ControlFlow>();
  Slots visible(operands.begin(), operands.begin() + static_cast<int64_t>(signature.visible_operands));
  hlo::Types types = hlo::map_vector(signature.results, [](const auto& result) { return result->type; });
  hlo::Override inside(in_region_, true);
  auto iterate = [&](size_t body, const Values& arguments, const Value& iteration) {
    auto fold = [&](const Slot& key) { return Slot{lowering::fold_key(key.value, iteration)}; };
    Slots slots = hlo::map_vector(arguments, [](const Value& value) { return Slot{value}; });
    return values_of(emit_graph(*flow.bodies[body], inputs_of_body(signature, body, slots, operands, fold)));
  };

  Values results;
  if (flow.kind == ControlFlow::Kind::Cond) {
    CarriedChecks checks(*this, signature);
    auto branch = [&](size_t body) {
      Slots made = emit_graph(*flow.bodies[body], inputs_of_body(signature, body, visible, operands, std::identity()));
      return hlo::concat(values_of(made), checks.after(checks.none_failed));
    };
    results = if_else(
        reshape(convert(operands[0].value, DType::Bool), {}), hlo::concat(types, types_of(checks.none_failed)),
        [&] { return branch(0); }, [&] { return branch(1); });
    checks.report(checks.take(results));
  } else if (flow.kind == ControlFlow::Kind::While) {
    // The state is the carry, the count, the condition and the checks. The step computes the next condition, whose
    // checks could not leave a region of its own. A failure ends the loop, which its garbage might never do.
    auto with_condition = [&](Values carry, const Value& count) {
      Value holds = reshape(iterate(0, carry, count)[0], {});
      return hlo::concat(std::move(carry), {count, holds});
    };
    Values start = with_condition(values_of(visible), hlo::constant(DType::I64, 0));
    CarriedChecks checks(*this, signature);
    auto goes_on = [&](Values state) {
      Values failure = checks.take(state);
      return failure.empty() ? state.back() : state.back() & (failure[0] == 0);
    };
    results = while_loop(hlo::concat(start, checks.none_failed), goes_on, [&](Values state) {
      Values failure = checks.take(state);
      Value count = state[visible.size()];
      state.resize(visible.size());
      state = with_condition(iterate(1, state, count), count + 1);
      return hlo::concat(state, checks.after(failure));
    });
    checks.report(checks.take(results));
  } else {
    // The checks come first in the carry.
    CarriedChecks checks(*this, signature);
    int64_t extra = std::ssize(checks.none_failed);
    auto carried = static_cast<int64_t>(flow.carried);
    Values all = values_of(visible);
    auto step = [&](const Value& index, const Values& now) {
      Values next = iterate(0, {now.begin() + extra, now.end()}, flow.first == 0 ? index : index + flow.first);
      return hlo::concat(checks.after({now.begin(), now.begin() + extra}), next);
    };
    results = for_each_row(flow.length, flow.reverse,
                           hlo::concat(checks.none_failed, Values(all.begin(), all.begin() + carried)),
                           {all.begin() + carried, all.end()}, {types.begin() + carried, types.end()}, step);
    checks.report(results);
    results.erase(results.begin(), results.begin() + extra);
  }
  return spread(signature, results);
}

}  // namespace lazuli::graph
