// Losses, each beside its backward op.
#include "lowering/numerics.h"

namespace lazuli::lowering {
namespace {

using Weight = const OptionalValue&;

// The values of PyTorch's `reduction` argument.
constexpr int64_t kNone = 0;
constexpr int64_t kMean = 1;

Value reduced(V losses, int64_t reduction, Operand total_weight) {
  if (reduction == kNone) return losses;
  Value total = sum(losses, all_dims(losses));
  return reduction == kMean ? total / total_weight : total;
}
Value reduced(V losses, int64_t reduction) { return reduced(losses, reduction, losses.numel()); }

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

int64_t class_dim(V scores) { return scores.rank() == 1 ? 0 : 1; }

// Class indices for scores of shape [C] or [N, C, ...]. A value per sample has the scores' shape with 1 for C.
class Targets {
 public:
  Targets(V scores, V target, Weight weight, int64_t ignore_index) : type_(scores.type()), dim_(class_dim(scores)) {
    Ints shape = replace_at(type_.shape, dim_, 1);
    Value index = reshape(convert(target, DType::I64), shape);
    counts_ = index != ignore_index;
    index_ = where(counts_, index, 0);
    weights_ = weight ? gather(convert(*weight, type_.dtype), {0}, {index_}) : full({type_.dtype, shape}, 1);
  }

  void check() const { check_range(index_, 0, type_.shape[dim_], "target"); }
  Value unless_ignored(V x) const { return where(counts_, x, 0); }
  V weights() const { return weights_; }
  Value total_weight() const { return sum(unless_ignored(weights_), range(0, type_.rank())); }

  // A one-hot encoding: each sample's `value` at its target class, and zero at the others.
  Value place(V value) const {
    DType dtype = index_dtype(type_.shape[dim_]);
    return where(iota({dtype, type_.shape}, dim_) == convert(index_, dtype), value, 0);
  }

  // Each sample's element of `x` at its target class. Samples are batching dimensions, so that shardings propagate.
  Value select(V x) const {
    if (x.numel() == 0) return full({x.dtype(), index_.shape()}, 0);
    Ints batch = other_dims(x.rank(), {dim_});
    std::string dims = batch.empty() ? ""
                                     : str("operand_batching_dims = ", list(batch),
                                           ", start_indices_batching_dims = ", list(batch), ", ");
    return emit(
        "stablehlo.gather", {x, index_}, {x.dtype(), index_.shape()},
        str("dimension_numbers = #stablehlo.gather<collapsed_slice_dims = [", dim_, "], ", dims, "start_index_map = [",
            dim_, "], index_vector_dim = ", x.rank(), ">, slice_sizes = ", array(Ints(x.rank(), 1))));
  }

 private:
  Type type_;
  int64_t dim_;
  Value counts_, index_, weights_;
};

// The gradient of each sample's term, shaped to broadcast against the scores.
Value per_sample(V grad, V scores, int64_t reduction, Operand total_weight) {
  Value g = convert(grad, scores.dtype());
  if (reduction == kMean) return reshape(g, {}) / total_weight;
  return g.numel() == 1 ? reshape(g, {}) : unsqueeze(g, class_dim(scores));
}

LOWER("nll_loss_forward nll_loss2d_forward", [](V input, V target, Weight weight, int64_t reduction,
                                                int64_t ignore_index) {
  Value x = widen(input);
  Targets targets(x, target, weight, ignore_index);
  targets.check();
  Value total = targets.total_weight();
  Value loss = reduced(targets.unless_ignored(-targets.select(x) * targets.weights()), reduction, total);
  return Values{reshape(loss, result_type().shape), reduction == kNone && x.rank() > 1 ? full(total.type(), 0) : total};
});

LOWER("nll_loss_backward nll_loss2d_backward",
      [](V grad, V input, V target, Weight weight, int64_t reduction, int64_t ignore_index, V total_weight) {
        Value x = widen(input);
        Targets targets(x, target, weight, ignore_index);
        Value g = per_sample(grad, x, reduction, convert(total_weight, x.dtype()));
        return targets.place(targets.unless_ignored(-g * targets.weights()));
      });

// Cross entropy is `-sum(mass * log_softmax(x))`, where the mass is the smoothed target times the class weights.

Value logits(V input, V target) {
  return convert(input, target.dtype() == DType::F64 ? DType::F64 : opmath_dtype(input.dtype()));
}
int64_t samples(V x) { return count(x, other_dims(x.rank(), {class_dim(x)})); }

Value class_weighted(V mass, Weight weight) { return weight ? mass * along(*weight, mass, class_dim(mass)) : mass; }

Value uniform_mass(V x, Weight weight, double smoothing) {
  return class_weighted(full(x.type(), smoothing / static_cast<double>(x.size(class_dim(x)))), weight);
}

Value probability_mass(V x, V target, Weight weight, double smoothing) {
  Value mass = class_weighted(convert(target, x.dtype()), weight);
  return smoothing == 0 ? mass : (1 - smoothing) * mass + uniform_mass(x, weight, smoothing);
}

Value cross_entropy(V input, V target, Weight weight, int64_t reduction, int64_t ignore_index, double smoothing) {
  Value x = logits(input, target);
  Ints classes{class_dim(x)};
  Softmax softmax(x, classes);
  auto loss_of = [&](V mass) { return -sum(mass * softmax.log_probabilities(), classes, true); };
  if (is_floating(target.dtype()))
    return reduced(loss_of(probability_mass(x, target, weight, smoothing)), reduction, samples(x));
  Targets targets(x, target, weight, ignore_index);
  targets.check();
  Value losses = (log(softmax.total) - (targets.select(x) - softmax.shift)) * targets.weights();
  if (smoothing != 0) losses = (1 - smoothing) * losses + loss_of(uniform_mass(x, weight, smoothing));
  return reduced(targets.unless_ignored(losses), reduction, targets.total_weight());
}

LOWER("lazuli::cross_entropy_loss",
      [](V input, V target, Weight weight, int64_t reduction, int64_t ignore_index, double smoothing) {
        return reshape(cross_entropy(input, target, weight, reduction, ignore_index, smoothing), result_type().shape);
      });

LOWER("lazuli::cross_entropy_loss_backward",
      [](V grad, V input, V target, Weight weight, int64_t reduction, int64_t ignore_index, double smoothing) {
        Value x = logits(input, target);
        Ints classes{class_dim(x)};
        Value p = Softmax(x, classes).probabilities();
        auto slope_of = [&](V mass) { return p * sum(mass, classes, true) - mass; };
        if (is_floating(target.dtype())) {
          return per_sample(grad, x, reduction, samples(x)) * slope_of(probability_mass(x, target, weight, smoothing));
        }
        Targets targets(x, target, weight, ignore_index);
        Value slope = p * targets.weights() - targets.place(targets.weights());
        if (smoothing != 0) slope = (1 - smoothing) * slope + slope_of(uniform_mass(x, weight, smoothing));
        return targets.unless_ignored(per_sample(grad, x, reduction, targets.total_weight())) * slope;
      });

}  // namespace
}  // namespace lazuli::lowering
