// Layer, group, batch, RMS and weight normalization. They differ in the dimensions that the statistics reduce and in
// those that the affine parameters span. Statistics keep their reduced dimensions until they are returned.
#include <algorithm>

#include "lowering/numerics.h"

namespace lazuli::lowering {
namespace {

using Parameter = const OptionalValue&;

struct Moments {
  Value mean, variance;

  static Moments of(V x, const Ints& dims, bool of_rows = false) {
    if (target().reads_norms_once && x.numel() > 0 && count(x, dims) > 1)
      return of_rows ? by_welford(x, dims) : around_a_sample(x, dims);
    Value centre = lowering::mean(x, dims, true);
    return {centre, lowering::mean(square(x - centre), dims, true)};
  }

  // Merges the means, the sums of squared deviations and the counts of two parts. XLA fuses the ops before such a
  // reduction into it only if that is along rows.
  static Moments by_welford(V x, const Ints& dims) {
    auto merge = [](const Values& a, const Values& b) {
      Value total = a[2] + b[2];
      Value share = b[2] / binary("stablehlo.maximum", total, 1);
      Value gap = b[0] - a[0];
      return Values{a[0] + gap * share, a[1] + b[1] + gap * (a[2] * share) * gap, total};
    };
    Value zero = constant(x.dtype(), 0);
    Values merged = reduce({x, full(x.type(), 0), full(x.type(), 1)}, {zero, zero, zero}, dims, merge, true);
    return {merged[0], divide(merged[1], count(x, dims))};
  }

  // Two sums in one pass, around the mean of a sixteenth of the elements. Whatever the data, that is within four
  // standard deviations of the whole mean, so the subtraction cancels at most four bits.
  static Moments around_a_sample(V x, const Ints& dims) {
    constexpr int64_t kParts = 16;
    int64_t longest = std::ranges::max(dims, {}, [&](int64_t dim) { return x.size(dim); });
    Value guess = lowering::mean(slice(x, longest, 0, (x.size(longest) + kParts - 1) / kParts), dims, true);
    Value offsets = x - guess;
    Value offset = lowering::mean(offsets, dims, true);
    return {guess + offset, max(lowering::mean(square(offsets), dims, true) - square(offset), 0)};
  }
};

Value affine(V x, Parameter weight, Parameter bias) {
  return bias ? weighted(x, weight) + convert(*bias, x.dtype()) : weighted(x, weight);
}

OptionalValue per_channel(Parameter parameter, V x) { return parameter ? along(*parameter, x, 1) : parameter; }
Ints trailing_dims(V x, const Ints& shape) { return range(x.rank() - std::ssize(shape), x.rank()); }
Ints leading_dims(V x, const Ints& shape) { return range(0, x.rank() - std::ssize(shape)); }
Value as_result(V x, size_t index) { return has_result(index) ? reshape(x, result_type(index).shape) : Value(); }

// The gradient of `x`, given that of `normal = (x - mean(x)) * rstd(x)`.
Value input_gradient(V grad, V normal, V rstd, const Ints& dims) {
  return rstd * (grad - mean(grad, dims, true) - normal * mean(grad * normal, dims, true));
}

// The results of a backward op. The parameters are shared along `dims`.
Values gradients(V grad_input, V grad, V normal, const Ints& dims) {
  return {as_result(grad_input, 0), as_result(sum(grad * normal, dims), 1), as_result(sum(grad, dims), 2)};
}

LOWER("native_layer_norm", [](V input, const Ints& shape, Parameter weight, Parameter bias, double eps) {
  Value x = widen(input);
  auto [centre, variance] = Moments::of(x, trailing_dims(x, shape), true);
  Value rstd = rsqrt(variance + eps);
  // Eager gives 0 as the mean of an empty row.
  Value reported = x.numel() == 0 ? full(centre.type(), 0) : centre;
  return Values{affine((x - centre) * rstd, weight, bias), as_result(reported, 1), as_result(rstd, 2)};
});

LOWER("native_layer_norm_backward",
      [](V grad_output, V input, const Ints& shape, V centre, V saved_rstd, Parameter weight) {
        Value grad = widen(grad_output);
        Value rstd = convert(saved_rstd, grad.dtype());
        Value normal = (widen(input) - convert(centre, grad.dtype())) * rstd;
        return gradients(input_gradient(weighted(grad, weight), normal, rstd, trailing_dims(input, shape)), grad,
                         normal, leading_dims(input, shape));
      });

Value inverse_rms(V x, const Ints& dims, double eps) { return rsqrt(mean(square(x), dims, true) + eps); }

LOWER("lazuli::rms_norm", [](V input, const Ints& shape, Parameter weight, double eps) {
  Value x = widen(input);
  return weighted(x * inverse_rms(x, trailing_dims(x, shape), eps), weight);
});

LOWER("lazuli::rms_norm_backward", [](V grad_output, V input, const Ints& shape, Parameter weight, double eps) {
  Value x = widen(input);
  Ints dims = trailing_dims(x, shape);
  Value rstd = inverse_rms(x, dims, eps);
  Value normal = x * rstd;
  Value grad = convert(grad_output, x.dtype());
  Value grad_normal = weighted(grad, weight);
  return Values{rstd * (grad_normal - normal * mean(grad_normal * normal, dims, true)),
                sum(grad * normal, leading_dims(x, shape))};
});

// [N, C, ...] as [N, groups, C / groups, ...].
Value grouped(V x, int64_t groups) {
  return reshape(x, concat({x.size(0), groups, x.size(1) / groups}, pick(x.shape(), range(2, x.rank()))));
}

LOWER("native_group_norm", [](V input, Parameter weight, Parameter bias, int64_t /*N*/, int64_t /*C*/, int64_t /*HxW*/,
                              int64_t groups, double eps) {
  Value x = grouped(widen(input), groups);
  auto [centre, variance] = Moments::of(x, range(2, x.rank()));
  Value rstd = rsqrt(variance + eps);
  Value normal = reshape((x - centre) * rstd, input.shape());
  return Values{affine(normal, per_channel(weight, normal), per_channel(bias, normal)), as_result(centre, 1),
                as_result(rstd, 2)};
});

LOWER("native_group_norm_backward", [](V grad_output, V input, V centre, V saved_rstd, Parameter weight, int64_t /*N*/,
                                       int64_t /*C*/, int64_t /*HxW*/, int64_t groups) {
  Value x = grouped(widen(input), groups);
  Ints per_group = concat({x.size(0), groups}, Ints(x.rank() - 2, 1));
  Value rstd = reshape(convert(saved_rstd, x.dtype()), per_group);
  Value normal = (x - reshape(convert(centre, x.dtype()), per_group)) * rstd;
  Value grad = widen(grad_output);
  Value grad_normal = grouped(weighted(grad, per_channel(weight, grad)), groups);
  return gradients(input_gradient(grad_normal, normal, rstd, range(2, x.rank())), grad, reshape(normal, input.shape()),
                   other_dims(input.rank(), {1}));
});

LOWER("lazuli::batch_norm", [](V input, Parameter weight, Parameter bias, Parameter running_mean, Parameter running_var,
                               bool training, double eps) {
  Value x = widen(input);
  auto [centre, variance] = training ? Moments::of(x, other_dims(x.rank(), {1}))
                                     : Moments{along(running_mean.value(), x, 1), along(running_var.value(), x, 1)};
  Value rstd = rsqrt(variance + eps);
  return Values{affine(x - centre, weighted(rstd, per_channel(weight, x)), per_channel(bias, x)), as_result(centre, 1),
                as_result(rstd, 2), as_result(variance, 3)};
});

LOWER("native_batch_norm_backward",
      [](V grad_output, V input, Parameter weight, Parameter running_mean, Parameter running_var, Parameter saved_mean,
         Parameter saved_rstd, bool training, double eps) {
        Value x = widen(input);
        Value grad = convert(grad_output, x.dtype());
        Ints dims = other_dims(x.rank(), {1});
        Value rstd = training ? along(saved_rstd.value(), x, 1) : rsqrt(along(running_var.value(), x, 1) + eps);
        Value normal = (x - along((training ? saved_mean : running_mean).value(), x, 1)) * rstd;
        // The weight is constant along `dims`, so the input's and the parameters' gradients share their sums.
        Value gain = weighted(rstd, per_channel(weight, x));
        return gradients(training ? input_gradient(grad, normal, gain, dims) : grad * gain, grad, normal, dims);
      });

LOWER("_weight_norm_interface", [](V direction, V gain, int64_t dim) {
  Value v = widen(direction);
  Value norm = sqrt(sum(square(v), other_dims(v.rank(), {dim}), true));
  return Values{v * (along(gain, v, dim) / norm), as_result(norm, 1)};
});

LOWER("_weight_norm_interface_backward", [](V grad_output, V direction, V gain, V saved_norm, int64_t dim) {
  Value grad = widen(grad_output);
  Value norm = along(saved_norm, grad, dim);
  Value unit = widen(direction) / norm;
  Value grad_gain = sum(grad * unit, other_dims(grad.rank(), {dim}), true);
  return Values{(grad - unit * grad_gain) * (along(gain, grad, dim) / norm), as_result(grad_gain, 1)};
});

}  // namespace
}  // namespace lazuli::lowering
