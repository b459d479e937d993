// Losses over classes: negative log likelihood, cross entropy, and that of a Linear's logits.
#include <array>

#include "lowering/chunk_sizes.h"
#include "lowering/chunks.h"
#include "lowering/losses.h"

namespace lazuli::lowering {
namespace {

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
  Value losses = (log(softmax.total) - (targets.select(x) - softmax.shift)) * targets.weights();
  if (smoothing != 0) losses = (1 - smoothing) * losses + loss_of(uniform_mass(x, weight, smoothing));
  return reduced(targets.unless_ignored(losses), reduction, targets.total_weight());
}

Value cross_entropy_backward(V grad, V input, V target, Weight weight, int64_t reduction, int64_t ignore_index,
                             double smoothing) {
  Value x = logits(input, target);
  Ints classes{class_dim(x)};
  Value p = Softmax(x, classes).probabilities();
  auto slope_of = [&](V mass) { return p * sum(mass, classes, true) - mass; };
  if (is_floating(target.dtype()))
    return per_sample(grad, x, reduction, samples(x)) * slope_of(probability_mass(x, target, weight, smoothing));
  Targets targets(x, target, weight, ignore_index);
  Value slope = p * targets.weights() - targets.place(targets.weights());
  if (smoothing != 0) slope = (1 - smoothing) * slope + slope_of(uniform_mass(x, weight, smoothing));
  return targets.unless_ignored(per_sample(grad, x, reduction, targets.total_weight())) * slope;
}

LOWER("lazuli::cross_entropy_loss",
      [](V input, V target, Weight weight, int64_t reduction, int64_t ignore_index, double smoothing) {
        if (!is_floating(target.dtype())) Targets(input, target, weight, ignore_index).check();
        return reshape(cross_entropy(input, target, weight, reduction, ignore_index, smoothing), result_type().shape);
      });
LOWER("lazuli::cross_entropy_loss_backward", cross_entropy_backward);

// The gradients of the input, the weight and the bias, and the loss.
Values linear_cross_entropy(V grad, V input, V matrix, const OptionalValue& bias, const OptionalValue& known, V target,
                            Weight weight, int64_t reduction, int64_t ignore_index, double smoothing,
                            std::array<bool, 4> wanted) {
  int64_t rows = target.numel();
  int64_t classes = matrix.size(0);
  DType wide = opmath_dtype(input.dtype());
  Value x = reshape(input, {rows, matrix.size(1)});
  Value index = flatten(target);
  Targets targets(full({wide, {rows, classes}}, 0), index, weight, ignore_index);
  if (wanted[3]) targets.check();
  Value g = flatten(convert(grad, wide));
  if (reduction == kMean) g = g / targets.total_weight();

  Types state{x.type(), {wide, matrix.shape()}, {wide, {classes}}, {wide, {rows, 1}}};
  for (size_t i = 0; i < state.size(); ++i) state[i] = wanted.at(i) ? state[i] : Type{wide, {}};
  auto step = [&](const Chunk& chunk, Values sums) {
    Value part = chunk.of(x, 0);
    Value t = chunk.of(index, 0);
    Value z = known ? chunk.of(reshape(*known, {rows, classes}), 0) : convert(linear(part, matrix, bias), x.dtype());
    Value dz = convert(cross_entropy_backward(chunk.of(g, 0), z, t, weight, kNone, ignore_index, smoothing), x.dtype());
    Value once = chunk.unless_repeated(dz, 0);
    if (wanted[0]) sums[0] = chunk.put(sums[0], dot_general(dz, matrix, {{1}}, {{0}}), 0);
    if (wanted[1]) sums[1] = chunk.add(sums[1], wide_dot(once, part, {{0}}, {{0}}));
    if (wanted[2]) sums[2] = chunk.add(sums[2], sum(widen(once), {0}));
    if (wanted[3]) sums[3] = chunk.put(sums[3], cross_entropy(z, t, weight, kNone, ignore_index, smoothing), 0);
    return sums;
  };
  // A loop holds the weight's gradient twice, which is as much as the logits of one row for each feature.
  int64_t features = x.size(1);
  Values sums = fold_chunks(rows, rows <= features ? rows : logit_rows_per_chunk(classes, features), state, step);
  if (wanted[0]) sums[0] = reshape(sums[0], input.shape());
  if (wanted[3]) sums[3] = reduced(reshape(sums[3], target.shape()), reduction, targets.total_weight());
  return sums;
}

LOWER("lazuli::linear_cross_entropy", [](V input, V matrix, const OptionalValue& bias, V target, Weight weight,
                                         int64_t reduction, int64_t ignore_index, double smoothing) {
  return linear_cross_entropy(constant(DType::F32, 1), input, matrix, bias, {}, target, weight, reduction, ignore_index,
                              smoothing, {false, false, false, true})[3];
});
LOWER("lazuli::linear_cross_entropy_backward",
      [](V grad, V input, V matrix, const OptionalValue& bias, const OptionalValue& known, V target, Weight weight,
         int64_t reduction, int64_t ignore_index, double smoothing) {
        return linear_cross_entropy(grad, input, matrix, bias, known, target, weight, reduction, ignore_index,
                                    smoothing, {has_result(0), has_result(1), has_result(2), has_result(3)});
      });

}  // namespace
}  // namespace lazuli::lowering
