// The CTC loss, by the forward-backward algorithm in log space. A sequence's states are its targets, with a blank
// before, between and after them. At each step an alignment stays, moves on, or skips a blank between different
// targets.
#include "lowering/indexing.h"
#include "lowering/numerics.h"

namespace lazuli::lowering {
namespace {

Value log_sum(V x, int64_t dim) {
  Value largest = amax(x, {dim}, true);
  Value shift = where(is_finite(largest), largest, 0);
  Value total = log(sum(exp(x - shift), {dim}));
  return total + reshape(shift, total.shape());
}

// Each sequence's states, moved `by` places to the right.
Value shifted(V x, int64_t by) { return pad(x, lowest(x.dtype()), {0, by}, {0, -by}); }

// The gradient is ATen's, which supposes that the input is a log-softmax.
LOWER("lazuli::ctc_loss", [](V log_probs, V targets, V input_lengths, V target_lengths, int64_t blank,
                             bool zero_infinity, bool with_gradient) {
  Value x = widen(log_probs);
  int64_t steps = x.size(0);
  check_range(targets, 0, x.size(2), "target");
  check_range(input_lengths, 0, steps + 1, "input length", false);
  check_range(target_lengths, 0, targets.size(1) + 1, "target length", false);
  Value never = lowest(x.dtype());
  Value labels = pad(targets, constant(targets.dtype(), blank), {0, 1}, {0, 1}, {0, 1});
  Value state = positions(labels.shape(), 1);
  Value last = 2 * unsqueeze(target_lengths, 1);
  Value length = unsqueeze(input_lengths, 1);
  Value may_skip = labels != shifted(labels, 2);
  Value at_end = where((state == last) | (state == last - 1), 0, never);
  Value classes = broadcast_to(labels, concat({steps}, labels.shape()));
  Value emissions = where(state <= last, take_along(x, 2, classes), never);

  auto forward = [&](V t, const Values& now) {
    V before = now[0];
    Value alpha =
        log_sum(stack({before, shifted(before, 1), where(may_skip, shifted(before, 2), never)}, 0), 0) + now[1];
    return Values{where(t < length, alpha, before), alpha};
  };
  Values alphas = for_each_row(steps, false, {where(state == 0, 0, never)}, {emissions}, {emissions.type()}, forward);
  Value losses = -log_sum(alphas[0] + at_end, 1);
  if (!with_gradient) return Values{losses, {}};

  auto backward = [&](V t, const Values& now) {
    V after = now[0];
    Value onward = log_sum(stack({after, shifted(after, -1), shifted(where(may_skip, after, never), -2)}, 0), 0);
    Value beta = where(t < length - 1, onward, at_end);
    return Values{beta + now[1], beta};
  };
  Value betas = for_each_row(steps, true, {at_end}, {emissions}, {emissions.type()}, backward)[1];
  Value total = unsqueeze(losses, 1);
  Value gradient = exp(x) - put_along(full(x.type(), 0), 2, classes, exp(alphas[1] + betas + total), plus);
  gradient = where(total == highest(x.dtype()), zero_infinity ? 0 : std::numeric_limits<double>::quiet_NaN(), gradient);
  return Values{losses, where(positions({steps, 1, 1}, 0) < length, gradient, 0)};
});

}  // namespace
}  // namespace lazuli::lowering
