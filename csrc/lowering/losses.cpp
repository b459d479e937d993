// Elementwise and margin losses, each beside its backward op.
#include "lowering/losses.h"

#include "lowering/indexing.h"

namespace lazuli::lowering {
namespace {

// The chain rule through the reduction: the input's gradient, where `slope` is the derivative of each term.
Value chained(V grad, V slope, int64_t reduction) {
  Value g = convert(grad, slope.dtype());
  return slope * (reduction == kMean ? g / slope.numel() : g);
}

Value error(V x, V target) { return promote(x) - promote(target); }

LOWER("mse_loss", [](V x, V target, int64_t reduction) { return reduced(square(error(x, target)), reduction); });
LOWER("mse_loss_backward",
      [](V grad, V x, V target, int64_t reduction) { return chained(grad, 2 * error(x, target), reduction); });

Value huber(V e, double delta) { return where(abs(e) < delta, 0.5 * e * e, delta * (abs(e) - 0.5 * delta)); }

LOWER("huber_loss", [](V x, V target, int64_t reduction, double delta) {
  return reduced(huber(error(x, target), delta), reduction);
});
LOWER("huber_loss_backward", [](V grad, V x, V target, int64_t reduction, double delta) {
  return chained(grad, clamp(error(x, target), -delta, delta), reduction);
});
LOWER("smooth_l1_loss", [](V x, V target, int64_t reduction, double beta) {
  Value e = error(x, target);
  return reduced(beta == 0 ? abs(e) : huber(e, beta) / beta, reduction);
});
LOWER("smooth_l1_loss_backward", [](V grad, V x, V target, int64_t reduction, double beta) {
  Value e = error(x, target);
  return chained(grad, where(abs(e) >= beta, sign(e), e / beta), reduction);
});

LOWER("binary_cross_entropy", [](V input, V target, Weight weight, int64_t reduction) {
  constexpr double kMinLogarithm = -100;
  Value p = promote(input);
  Value t = reshape(promote(target), p.shape());
  check((p >= 0) & (p <= 1), "all elements of input should be between 0 and 1");
  check((t >= 0) & (t <= 1), "all elements of target should be between 0 and 1");
  return reduced(weighted((t - 1) * max(log1p(-p), kMinLogarithm) - t * max(log(p), kMinLogarithm), weight), reduction);
});
LOWER("binary_cross_entropy_backward", [](V grad, V input, V target, Weight weight, int64_t reduction) {
  constexpr float kMinVariance = 1e-12F;
  Value p = promote(input);
  Value slope = (p - reshape(promote(target), p.shape())) / max((1 - p) * p, kMinVariance);
  return chained(grad, weighted(slope, weight), reduction);
});
LOWER("binary_cross_entropy_with_logits",
      [](V input, V target, Weight weight, Weight positive_weight, int64_t reduction) {
        Value x = unrounded(input);
        Value t = unrounded(target);
        Value log_p = positive_weight ? log_sigmoid(x) * ((unrounded(*positive_weight) - 1) * t + 1) : log_sigmoid(x);
        return reduced(weighted((1 - t) * x - log_p, weight), reduction);
      });

// As a matrix with a row for each sample.
Value samples_of(V x) { return reshape(x, {x.rank() == 2 ? x.size(0) : 1, x.rank() == 0 ? 1 : x.size(-1)}); }

Value chained_by_sample(V grad, V slope, int64_t reduction) {
  Value g = reshape(convert(grad, slope.dtype()), {grad.numel(), 1});
  return reshape(slope * g / (reduction == kMean ? slope.numel() : slope.size(1)), result_type().shape);
}

LOWER("multi_margin_loss_backward",
      [](V grad, V input, V target, double p, V margin, Weight weight, int64_t reduction) {
        Value x = samples_of(widen(input));
        Value index = reshape(target, {x.size(0), 1});
        Value is_target = positions(x.shape(), 1) == index;
        Value z = convert(margin, x.dtype()) - take_along(x, 1, index) + x;
        Value slope = where(~is_target & (z > 0), p == 1 ? full(z.type(), 1) : 2 * z, 0);
        if (weight) slope = weighted(slope, take_slices(at_least_1d(*weight), 0, index));
        return chained_by_sample(grad, where(is_target, -sum(slope, {1}, true), slope), reduction);
      });

// Each target before the first negative one is compared with each class that is no target.
LOWER("multilabel_margin_loss_backward", [](V grad, V input, V target, int64_t reduction, V is_target) {
  Value x = samples_of(widen(input));
  Value index = samples_of(target);
  Value is_listed = cumsum(convert(index < 0, DType::I32), 1) == 0;
  Value times = put_along(full(x.type(), 0), 1, max(index, 0), convert(is_listed, x.dtype()), plus);
  Value is_close = (1 - unsqueeze(x, 2) + unsqueeze(x, 1) > 0) & unsqueeze(samples_of(is_target) == 0, 1);
  Value pairs = where(is_close, unsqueeze(times, 2), 0);
  return chained_by_sample(grad, sum(pairs, {1}) - sum(pairs, {2}), reduction);
});

}  // namespace
}  // namespace lazuli::lowering
