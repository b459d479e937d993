// The kernels for convolution, batch norm and max pooling. They keep images channels-last, and XLA then does the same
// for the ops between them. Cases without a routine of ours call ATen's, on a slice of the batch for each thread.
#include <ATen/core/function_schema.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/max_pool2d_with_indices.h>
#include <ATen/ops/max_pool2d_with_indices_backward.h>

#include "kernels/cpu/math/convolution.h"
#include "kernels/cpu/math/normalization.h"
#include "kernels/cpu/ops/matrix_views.h"
#include "runtime/cpu/host_call.h"

namespace lazuli::kernels {
namespace {

Dims pixel_dims(int64_t rank) { return joined({0}, dim_range(2, rank)); }
Dims channels_last(int64_t rank) { return joined(pixel_dims(rank), {1}); }

Matrix as_image(const at::Tensor& tensor) {
  return tensor.defined() ? as_matrix(tensor, pixel_dims(tensor.dim()), {1}) : Matrix{};
}

Matrix as_weight(const at::Tensor& tensor) { return as_rows(tensor, tensor.dim() - 1); }

/// A partition of the batch dimension into a slice for each thread.
struct BatchSlices {
  explicit BatchSlices(const at::Tensor& batch)
      : size(batch.size(0)), count(std::min<int64_t>(size, runtime::parallelism())) {}
  at::Tensor of(const at::Tensor& x, int64_t i) const { return x.slice(0, size * i / count, size * (i + 1) / count); }

  int64_t size, count;
};

int64_t for_dim(const at::DimVector& list, int64_t dim) { return list[list.size() == 1 ? 0 : dim]; }

struct ConvolutionArguments {
  explicit ConvolutionArguments(const KernelCall& call)
      : input(call.tensor("input")),
        weight(call.tensor("weight")),
        stride(call["stride"].toDimVector()),
        padding(call["padding"].toDimVector()),
        dilation(call["dilation"].toDimVector()),
        output_padding(call["output_padding"].toDimVector()),
        transposed(call["transposed"].toBool()),
        groups(call["groups"].toInt()) {}

  bool is_depthwise() const { return groups > 1 && weight.size(0) == groups && weight.size(1) == 1; }

  /// oneDNN is faster for other groups, and for products in bfloat16 where the CPU has instructions for it.
  bool uses_own_kernel() const {
    return are_matrix_types({input, weight}) &&
           (is_depthwise() || (groups == 1 && (input.scalar_type() == at::kFloat || !has_bfloat16_gemm())));
  }

  /// oneDNN reads bfloat16 channels in pairs. An odd one's partner is in the next pixel, whose NaN would spread. And
  /// where oneDNN lacks float16, ATen's own loops round each partial sum.
  at::Tensor for_aten(const at::Tensor& x) const {
    const bool is_odd = weight.size(0) / groups % 2 == 1 || weight.size(1) % 2 == 1;
    const bool widens = x.defined() && (x.scalar_type() == at::kHalf || (is_odd && x.scalar_type() == at::kBFloat16));
    return widens ? x.to(at::kFloat) : x;
  }

  /// Whether these arguments are valid, and give an output of this shape.
  bool produces(const at::Tensor& output) const {
    const int64_t rank = input.dim() - 2;
    if (!input.is_floating_point() || rank < 1 || rank > 3 || weight.dim() != input.dim()) return false;
    if (input.numel() == 0 || weight.numel() == 0 || output.numel() == 0) return false;
    for (const auto& [list, least] : {std::pair(stride, 1), {padding, 0}, {dilation, 1}, {output_padding, 0}}) {
      if ((list.size() != 1 && std::ssize(list) != rank) || std::ranges::min(list) < least) return false;
    }
    const int64_t grouped = weight.size(1) * groups;
    if (groups < 1 || weight.size(0) % groups != 0 || input.size(1) != (transposed ? weight.size(0) : grouped))
      return false;
    Dims sizes{input.size(0), transposed ? grouped : weight.size(0)};
    for (int64_t d = 0; d < rank; ++d) {
      const int64_t lost = for_dim(dilation, d) * (weight.size(2 + d) - 1) - 2 * for_dim(padding, d);
      const int64_t steps = input.size(2 + d) - 1;
      if (!transposed && steps < lost) return false;
      sizes.push_back(1 + (transposed ? steps * for_dim(stride, d) + lost + for_dim(output_padding, d)
                                      : (steps - lost) / for_dim(stride, d)));
    }
    return have_sizes({output}, sizes);
  }

  /// For a transposed convolution, this is the convolution from its output to its input.
  Convolution shape(const at::Tensor& output) const {
    Convolution shape{input.size(0), {}, is_depthwise()};
    const int64_t rank = input.dim() - 2;
    for (int64_t d = 0; d < rank; ++d) {
      shape.dimensions.at(3 - rank + d) = {(transposed ? output : input).size(2 + d),
                                           (transposed ? input : output).size(2 + d),
                                           weight.size(2 + d),
                                           for_dim(stride, d),
                                           for_dim(padding, d),
                                           for_dim(dilation, d)};
    }
    return shape;
  }

  at::Tensor input, weight;
  at::DimVector stride, padding, dilation, output_padding;
  bool transposed;
  int64_t groups;
};

/// `rule`, with each `n` expanded to the rank of the input, of which only the batch dimension may be sharded.
ShardingRule by_images(std::string rule) {
  return [rule = std::move(rule)](const KernelCall& call) {
    std::string widened;
    for (const char symbol : rule) (widened += symbol).append(symbol == 'n' ? call.tensor("input").dim() - 1 : 0, '_');
    return widened;
  };
}

bool accepts_convolution(KernelCall& call) {
  if (!ConvolutionArguments(call).produces(call.result()) || !have_sizes({call.tensor("bias")}, call.result().size(1)))
    return false;
  request_layout(call, channels_last, {"input"}, {0});
  request_layout(call, row_major, {"weight"}, {});
  return true;
}

void run_convolution(const KernelCall& call) {
  const ConvolutionArguments conv(call);
  const at::Tensor bias = call.tensor("bias");
  if (conv.uses_own_kernel() && are_matrix_types({bias})) {
    (conv.transposed ? convolve_transposed : convolve)(conv.shape(call.result()), as_image(conv.input),
                                                       as_weight(conv.weight), as_row(bias), as_image(call.result()));
    return;
  }
  const BatchSlices slices(conv.input);
  runtime::parallel_for(slices.count, [&](int64_t i) {
    slices.of(call.result(), i)
        .copy_(at::convolution(conv.for_aten(slices.of(conv.input, i)), conv.for_aten(conv.weight), conv.for_aten(bias),
                               conv.stride, conv.padding, conv.dilation, conv.transposed, conv.output_padding,
                               conv.groups));
  });
}
CPU_KERNEL("aten::convolution aten::_convolution", accepts_convolution, run_convolution, by_images("n,_,_->n"));

bool accepts_convolution_backward(KernelCall& call) {
  const ConvolutionArguments conv(call);
  const at::Tensor grad = call.tensor("grad_output");
  if (!conv.produces(grad) || grad.dtype() != conv.input.dtype() || !have_sizes({call.result(0)}, conv.input.sizes()) ||
      !have_sizes({call.result(1)}, conv.weight.sizes()) || !have_sizes({call.result(2)}, grad.size(1))) {
    return false;
  }
  request_layout(call, channels_last, {"grad_output", "input"}, {0});
  request_layout(call, row_major, {"weight"}, {1});
  return true;
}

void convolution_backward_by_aten(const KernelCall& call, const ConvolutionArguments& conv) {
  const BatchSlices slices(conv.input);
  const at::Tensor grad = call.tensor("grad_output");
  const std::array wanted = {call.result(0).defined(), call.result(1).defined(), call.result(2).defined()};
  std::vector<std::array<at::Tensor, 3>> partials(slices.count);
  runtime::parallel_for(slices.count, [&](int64_t i) {
    auto& [grad_input, grad_weight, grad_bias] = partials[i];
    std::tie(grad_input, grad_weight, grad_bias) =
        at::convolution_backward(conv.for_aten(slices.of(grad, i)), conv.for_aten(slices.of(conv.input, i)),
                                 conv.for_aten(conv.weight), grad.sizes().slice(1, 1), conv.stride, conv.padding,
                                 conv.dilation, conv.transposed, conv.output_padding, conv.groups, wanted);
    if (wanted[0]) slices.of(call.result(0), i).copy_(grad_input);
  });
  runtime::parallel_for(2, [&](int64_t task) {
    const size_t result = 1 + task;
    if (!wanted.at(result)) return;
    const at::Tensor sum = partials[0].at(result).to(c10::promoteTypes(grad.scalar_type(), at::kFloat));
    for (int64_t i = 1; i < slices.count; ++i) sum.add_(partials[i].at(result));
    call.result(result).copy_(sum);
  });
}

void run_convolution_backward(const KernelCall& call) {
  const ConvolutionArguments conv(call);
  if (!conv.uses_own_kernel()) return convolution_backward_by_aten(call, conv);
  const Convolution shape = conv.shape(call.tensor("grad_output"));
  const Matrix grad = as_image(call.tensor("grad_output"));
  const Matrix input = as_image(conv.input);
  if (const Matrix out = as_image(call.result(0))) {
    (conv.transposed ? convolve : convolve_transposed)(shape, grad, as_weight(conv.weight), {}, out);
  }
  if (const Matrix out = as_weight(call.result(1))) {
    convolve_weight_gradient(shape, conv.transposed ? grad : input, conv.transposed ? input : grad, out);
  }
  if (const Matrix out = as_row(call.result(2))) sum_columns(grad, out);
}
CPU_KERNEL("aten::convolution_backward", accepts_convolution_backward, run_convolution_backward,
           by_images("n,n,_->n,_,_"));

// In evaluation, batch norm is elementwise, and XLA fuses it.
bool is_worth_normalizing(const KernelCall& call) {
  const at::Tensor input = call.tensor("input");
  return are_matrix_types({input, call.tensor("weight")}) && input.dim() >= 2 && input.size(1) >= 16 &&
         input.numel() >= 4096;
}

bool accepts_batch_norm(KernelCall& call) {
  if (!call["training"].toBool() || !is_worth_normalizing(call)) return false;
  const at::Tensor bias = call.tensor("bias");
  if (!are_matrix_types({bias}) || !have_sizes({call.tensor("weight"), bias}, call.tensor("input").size(1)))
    return false;
  request_layout(call, channels_last, {"input"}, {0});
  return true;
}
void run_batch_norm(const KernelCall& call) {
  normalize_columns(
      {as_image(call.tensor("input")), as_row(call.tensor("weight")), as_row(call.tensor("bias")), number(call, "eps")},
      as_image(call.result(0)), {as_row(call.result(1)), as_row(call.result(2))}, as_row(call.result(3)));
}
CPU_KERNEL("lazuli::batch_norm", accepts_batch_norm, run_batch_norm);

bool accepts_batch_norm_backward(KernelCall& call) {
  const std::initializer_list<at::Tensor> needed{call.tensor("grad_out"), call.tensor("save_mean"),
                                                 call.tensor("save_invstd")};
  if (!call["train"].toBool() || !is_worth_normalizing(call)) return false;
  if (!std::ranges::all_of(needed, &at::Tensor::defined) || !are_matrix_types(needed)) return false;
  const at::Tensor input = call.tensor("input");
  if (!have_sizes(
          {call.tensor("weight"), call.tensor("save_mean"), call.tensor("save_invstd"), call.result(1), call.result(2)},
          input.size(1)) ||
      !have_sizes({call.tensor("grad_out"), call.result(0)}, input.sizes())) {
    return false;
  }
  request_layout(call, channels_last, {"grad_out", "input"}, {0});
  return true;
}
void run_batch_norm_backward(const KernelCall& call) {
  normalize_columns_backward(
      {as_image(call.tensor("input")), as_row(call.tensor("weight")), {}},
      {as_row(call.tensor("save_mean")), as_row(call.tensor("save_invstd"))},
      {as_image(call.tensor("grad_out")), as_image(call.result(0)), as_row(call.result(1)), as_row(call.result(2))});
}
CPU_KERNEL("aten::native_batch_norm_backward", accepts_batch_norm_backward, run_batch_norm_backward);

bool is_poolable(const at::Tensor& input) { return input.dim() == 4 && are_matrix_types({input}); }

bool accepts_max_pool(KernelCall& call) {
  if (!is_poolable(call.tensor("self"))) return false;
  request_layout(call, channels_last, {"self"}, {0, 1});
  return true;
}
void run_max_pool(const KernelCall& call) {
  const BatchSlices slices(call.result());
  runtime::parallel_for(slices.count, [&](int64_t i) {
    at::Tensor values = slices.of(call.result(0), i);
    at::Tensor indices = slices.of(call.result(1), i);
    at::max_pool2d_with_indices_out(values, indices, slices.of(call.tensor("self"), i),
                                    call["kernel_size"].toDimVector(), call["stride"].toDimVector(),
                                    call["padding"].toDimVector(), call["dilation"].toDimVector(),
                                    call["ceil_mode"].toBool());
  });
}
CPU_KERNEL("aten::max_pool2d_with_indices", accepts_max_pool, run_max_pool, "nc__->nc__,nc__");

bool accepts_max_pool_backward(KernelCall& call) {
  if (!is_poolable(call.tensor("self"))) return false;
  request_layout(call, channels_last, {"grad_output", "self", "indices"}, {0});
  return true;
}
void run_max_pool_backward(const KernelCall& call) {
  const BatchSlices slices(call.result());
  runtime::parallel_for(slices.count, [&](int64_t i) {
    at::Tensor grad_input = slices.of(call.result(), i);
    const at::Tensor indices = slices.of(call.tensor("indices"), i);
    const auto [least, greatest] = indices.aminmax();
    const int64_t pixels = grad_input.size(2) * grad_input.size(3);
    TORCH_CHECK_INDEX(least.item<int64_t>() >= 0 && greatest.item<int64_t>() < pixels,
                      "max_pool2d_with_indices_backward expected indices in the range [0, ", pixels, "), but got ",
                      least.item<int64_t>(), " to ", greatest.item<int64_t>());
    at::max_pool2d_with_indices_backward_out(grad_input, slices.of(call.tensor("grad_output"), i),
                                             slices.of(call.tensor("self"), i), call["kernel_size"].toDimVector(),
                                             call["stride"].toDimVector(), call["padding"].toDimVector(),
                                             call["dilation"].toDimVector(), call["ceil_mode"].toBool(), indices);
  });
}
CPU_KERNEL("aten::max_pool2d_with_indices_backward", accepts_max_pool_backward, run_max_pool_backward,
           "nc__,nc__,nc__->nc__");

}  // namespace
}  // namespace lazuli::kernels
