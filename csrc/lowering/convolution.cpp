// Convolution in any number of dimensions. It relates three tensors: an input image, a kernel and an output feature
// map. Each op here, transposed or not, forward or backward, computes one of the three from the other two.
#include "lowering/stencil.h"

namespace lazuli::lowering {
namespace {

struct Convolution {
  std::string_view lhs, rhs, result;  // StableHLO's letters for the two leading dimensions of each.
  Ints strides, low, lhs_dilation, rhs_dilation;
  int64_t feature_groups = 1, batch_groups = 1;
};

// The padding at the high end is whatever gives the result its shape.
Value convolve(V lhs, V rhs, const Type& result, const Convolution& how) {
  const Ints& shape = result.shape;
  if (lhs.numel() == 0 || rhs.numel() == 0) return full(result, 0);
  // XLA's CPU compiler has groups only in float32 and float16. Otherwise it fills the kernel with zeros, through which
  // a NaN would reach the other groups.
  if (target().has_xla_cpu_compiler && how.feature_groups > 1 && lhs.dtype() == DType::BF16) {
    return convert(convolve(widen(lhs), rhs, {DType::F32, shape}, how), result.dtype);
  }
  if (target().has_xla_cpu_compiler && how.feature_groups > 1 && lhs.dtype() == DType::F64) {
    Convolution single = how;
    int64_t groups = std::exchange(single.feature_groups, 1);
    auto convolve_group = [&](int64_t g) {
      auto part = [&](V x, int64_t dim) {
        return slice(x, dim, g * x.size(dim) / groups, (g + 1) * x.size(dim) / groups);
      };
      return convolve(part(lhs, 1), part(rhs, 0), {result.dtype, replace_at(shape, 1, shape[1] / groups)}, single);
    };
    return concatenate(map_vector(range(0, groups), convolve_group), 1);
  }
  Ints spatial = range(0, lhs.rank() - 2);
  auto layout = [&](std::string_view leading) { return str('[', leading, ", ", list(spatial).substr(1)); };
  std::string padding = join(spatial, [&](int64_t i) {
    int64_t reach = (shape[i + 2] - 1) * how.strides[i] + (rhs.size(i + 2) - 1) * how.rhs_dilation[i];
    int64_t high = reach - (lhs.size(i + 2) - 1) * how.lhs_dilation[i] - how.low[i];
    return list({how.low[i], high < 0 && high > -how.strides[i] ? 0 : high});
  });
  // The SPMD partitioner miscompiles many halo exchanges, so spatial dimensions stay replicated. It also miscompiles
  // grouped convolutions, of which only a true batch dimension may be sharded.
  auto guard = [&](V x, bool has_batch) {
    bool grouped = how.feature_groups * how.batch_groups > 1;
    return replicate_dims(x, range(!grouped ? 2 : has_batch && how.batch_groups == 1 ? 1 : 0, x.rank()));
  };
  Value convolved =
      emit("stablehlo.convolution", {guard(lhs, true), guard(convert(rhs, lhs.dtype()), false)}, result,
           str("dimension_numbers = #stablehlo.conv<", layout(how.lhs), 'x', layout(how.rhs), "->", layout(how.result),
               ">, window_strides = ", array(how.strides), ", padding = dense<[", padding, "]> : tensor<",
               spatial.size(), "x2xi64>, lhs_dilation = ", array(how.lhs_dilation),
               ", rhs_dilation = ", array(how.rhs_dilation), ", feature_group_count = ", how.feature_groups,
               ", batch_group_count = ", how.batch_groups, ", ", precision_config(lhs.dtype())));
  return guard(convolved, true);
}

class ConvolutionOps {
 public:
  ConvolutionOps(V kernel, const Ints& stride, const Ints& padding, const Ints& dilation, int64_t groups)
      : kernel_(kernel),
        ones_(kernel.rank() - 2, 1),
        stride_(per_dim(stride, kernel.rank() - 2)),
        padding_(per_dim(padding, kernel.rank() - 2)),
        dilation_(per_dim(dilation, kernel.rank() - 2)),
        groups_(groups) {}

  Value features(V image, const Type& type) const {
    return convolve(image, kernel_, type, {"b, f", "o, i", "b, f", stride_, padding_, ones_, dilation_, groups_});
  }

  Value image(V features, const Type& type) const {
    Ints window = trailing(kernel_.shape(), std::ssize(ones_));
    // XLA would give cuDNN a forward convolution, with a transposed copy of the weight.
    bool is_pointwise = window == ones_ && stride_ == ones_ && padding_ == Ints(ones_.size(), 0) && groups_ == 1;
    if (target().has_cudnn && is_pointwise && is_floating(type.dtype) &&
        trailing(features.shape(), std::ssize(ones_)) == trailing(type.shape, std::ssize(ones_))) {
      Ints order = channels_last_order(type.rank());
      Value matrix = reshape(convert(kernel_, features.dtype()), {kernel_.size(0), kernel_.size(1)});
      return transpose(dot_general(transpose(features, order), matrix, {{type.rank() - 1}}, {{0}}, type.dtype),
                       inverse_permutation(order));
    }
    int64_t per_group = kernel_.size(0) / groups_;
    Value swapped = transpose(reshape(kernel_, concat({groups_, per_group, kernel_.size(1)}, window)),
                              concat({0, 2, 1}, range(3, kernel_.rank() + 1)));
    swapped = reshape(swapped, concat({groups_ * kernel_.size(1), per_group}, window));
    Ints low;
    for (size_t i = 0; i < window.size(); ++i) low.push_back((window[i] - 1) * dilation_[i] - padding_[i]);
    // XLA mistakes an unpadded window of 2 over an input dilated by 2 for its own way of writing groups, and aborts
    // when it swaps the operands. One more output pads it.
    Type padded = type;
    for (size_t i = 0; i < window.size(); ++i) {
      if (window[i] == 2 && stride_[i] == 2 && low[i] == 0) ++padded.shape[i + 2];
    }
    Value result = convolve(features, reverse(swapped, range(2, kernel_.rank())), padded,
                            {"b, f", "o, i", "b, f", ones_, low, stride_, dilation_, groups_});
    return slice(result, Ints(type.rank(), 0), type.shape, Ints(type.rank(), 1));
  }

  Value kernel(V image, V features) const {
    // XLA's CPU compiler has groups in the batch only by filling with zeros, so each group's batch becomes features.
    if (target().has_xla_cpu_compiler && groups_ > 1 && image.numel() > 0) {
      Ints spatial = trailing(image.shape(), std::ssize(ones_));
      Value split = reshape(image, concat({image.size(0), groups_, kernel_.size(1)}, spatial));
      Value inputs = reshape(transpose(split, concat({2, 1, 0}, range(3, split.rank()))),
                             concat({kernel_.size(1), groups_ * image.size(0)}, spatial));
      Ints swap = concat({1, 0}, range(2, image.rank()));
      Value swapped = convolve(inputs, transpose(features, swap), {image.dtype(), pick(kernel_.shape(), swap)},
                               {"b, f", "o, i", "b, f", dilation_, padding_, ones_, stride_, groups_});
      return transpose(swapped, swap);
    }
    return convolve(image, features, {image.dtype(), kernel_.shape()},
                    {"f, b", "i, o", "f, b", dilation_, padding_, ones_, stride_, 1, groups_});
  }

 private:
  Value kernel_;
  Ints ones_, stride_, padding_, dilation_;
  int64_t groups_;
};

LOWER("convolution _convolution", [](V x, V weight, const OptionalValue& bias, const Ints& stride, const Ints& padding,
                                     const Ints& dilation, bool transposed, const Ints&, int64_t groups) {
  ConvolutionOps ops(weight, stride, padding, dilation, groups);
  Type type{bias && !target().fuses_bias ? opmath_dtype(x.dtype()) : x.dtype(), result_type().shape};
  Value y = transposed ? ops.image(x, type) : ops.features(x, type);
  return bias ? y + broadcast_in_dim(convert(*bias, y.dtype()), type.shape, {1}) : y;
});

LOWER("convolution_backward", [](V grad, V x, V weight, const std::optional<Ints>&, const Ints& stride,
                                 const Ints& padding, const Ints& dilation, bool transposed, const Ints&,
                                 int64_t groups) {
  ConvolutionOps ops(weight, stride, padding, dilation, groups);
  Type like_input{grad.dtype(), x.shape()};
  return Values{transposed ? ops.features(grad, like_input) : ops.image(grad, like_input),
                transposed ? ops.kernel(grad, x) : ops.kernel(x, grad), sum(widen(grad), other_dims(grad.rank(), {1}))};
});

}  // namespace
}  // namespace lazuli::lowering
