// The row-wise kernels: softmax, cross entropy, layer and RMS norm, GELU and sum.
#include "kernels/cpu/math/rowwise.h"

#include <ATen/core/Reduction.h>
#include <ATen/core/function_schema.h>

#include "kernels/cpu/math/normalization.h"
#include "kernels/cpu/ops/matrix_views.h"

namespace lazuli::kernels {
namespace {

/// Checks that the operands have one shape and are large enough, and requests their layouts and the first result's.
bool accepts_rows(KernelCall& call, std::initializer_list<std::string_view> operands, int64_t inner = 1,
                  int64_t min_elements = kMinElements) {
  const at::Tensor first = call.tensor(*operands.begin());
  if (inner < 1 || first.dim() < inner || !are_matrix_types({call.result()})) return false;
  const int64_t columns = c10::multiply_integers(first.sizes().slice(first.dim() - inner));
  if (!are_worth_a_kernel(columns, first.numel(), min_elements)) return false;
  auto fits = [&](auto name) {
    return are_matrix_types({call.tensor(name)}) && have_sizes({call.tensor(name)}, first.sizes());
  };
  if (!std::ranges::all_of(operands, fits)) return false;
  request_rows(call, operands, inner);
  request_layout(call, row_major, {}, {0});
  return true;
}

bool along_rows(const KernelCall& call) {
  return call["dim"].toInt() == -1 || call["dim"].toInt() == call.result().dim() - 1;
}

bool accepts_softmax(KernelCall& call) { return along_rows(call) && accepts_rows(call, {"self"}); }
template <bool kLogarithmic>
void run_softmax(const KernelCall& call) {
  softmax(as_rows(call.tensor("self")), kLogarithmic, as_rows(call.result()));
}
CPU_KERNEL("aten::_softmax", accepts_softmax, run_softmax<false>, "..._->..._");
CPU_KERNEL("aten::_log_softmax", accepts_softmax, run_softmax<true>, "..._->..._");

bool accepts_softmax_backward(KernelCall& call) {
  return along_rows(call) && accepts_rows(call, {"grad_output", "output"});
}
template <bool kLogarithmic>
void run_softmax_backward(const KernelCall& call) {
  softmax_backward(as_rows(call.tensor("grad_output")), as_rows(call.tensor("output")), kLogarithmic,
                   as_rows(call.result()));
}
CPU_KERNEL("aten::_softmax_backward_data", accepts_softmax_backward, run_softmax_backward<false>, "..._,..._->..._");
CPU_KERNEL("aten::_log_softmax_backward_data", accepts_softmax_backward, run_softmax_backward<true>, "..._,..._->..._");

bool accepts_cross_entropy(KernelCall& call) {
  const at::Tensor logits = call.tensor("self");
  // A small one is no faster in XLA, and takes ATen a dozen ops.
  if (logits.dim() != 2 || logits.size(1) < (logits.numel() < kMinElements ? 2 : kMinColumns)) return false;
  const at::Tensor target = call.tensor("target");
  if (target.scalar_type() != at::kLong || !have_sizes({target}, logits.size(0))) return false;
  if (!have_sizes({call.tensor("weight")}, logits.size(1))) return false;
  if (!are_matrix_types({logits, call.tensor("weight"), call.result()})) return false;
  request_layout(call, row_major, {"target"}, {0});
  return true;
}

CrossEntropy cross_entropy_of(const KernelCall& call) {
  return {.logits = as_rows(call.tensor("self")),
          .targets = call.tensor("target").const_data_ptr<int64_t>(),
          .weight = as_row(call.tensor("weight")),
          .mean = call["reduction"].toInt() == at::Reduction::Mean,
          .ignore_index = call["ignore_index"].toInt(),
          .smoothing = number(call, "label_smoothing")};
}

/// A mean divides by the weight of all the targets, which no shard knows.
std::string unless_mean(const KernelCall& call, const char* rule) {
  return call["reduction"].toInt() == at::Reduction::Mean ? "" : rule;
}

void run_cross_entropy(const KernelCall& call) { cross_entropy(cross_entropy_of(call), as_rows(call.result(), 0)); }
CPU_KERNEL("lazuli::cross_entropy_loss", accepts_cross_entropy, run_cross_entropy,
           [](const KernelCall& call) { return unless_mean(call, "n_,n,_->n"); });

bool accepts_cross_entropy_backward(KernelCall& call) {
  return are_matrix_types({call.tensor("grad_output")}) && accepts_cross_entropy(call);
}
void run_cross_entropy_backward(const KernelCall& call) {
  const at::Tensor grad = call.tensor("grad_output").expand({call.result().size(0)});
  cross_entropy_backward(cross_entropy_of(call), as_rows(grad, 0), as_rows(call.result()));
}
CPU_KERNEL("lazuli::cross_entropy_loss_backward", accepts_cross_entropy_backward, run_cross_entropy_backward,
           [](const KernelCall& call) { return unless_mean(call, "n,n_,n,_->n_"); });

// XLA's code is as fast for the tanh form.
bool is_exact_gelu(const KernelCall& call) {
  return call["approximate"].toStringView() == "none" && call.result().is_contiguous();
}

bool accepts_gelu(KernelCall& call) { return is_exact_gelu(call) && accepts_rows(call, {"self"}); }
void run_gelu(const KernelCall& call) { gelu(as_rows(call.tensor("self")), as_rows(call.result())); }
CPU_KERNEL("aten::gelu", accepts_gelu, run_gelu, "...->...");

bool accepts_gelu_backward(KernelCall& call) {
  return is_exact_gelu(call) && accepts_rows(call, {"self", "grad_output"});
}
void run_gelu_backward(const KernelCall& call) {
  gelu_backward(as_rows(call.tensor("grad_output")), as_rows(call.tensor("self")), as_rows(call.result()));
}
CPU_KERNEL("aten::gelu_backward", accepts_gelu_backward, run_gelu_backward, "...,...->...");

/// The dimensions that a sum keeps, if it is over the first few, as the gradient of a broadcast is. Otherwise 0.
int64_t kept_dims(const KernelCall& call) {
  if (call["dim"].isNone()) return 0;
  const int64_t rank = call.tensor("self").dim();
  Dims dims(call["dim"].toDimVector());
  for (int64_t& dim : dims) dim += dim < 0 ? rank : 0;
  std::ranges::sort(dims);
  return !dims.empty() && dims == dim_range(0, std::ssize(dims)) ? rank - std::ssize(dims) : 0;
}

// XLA does not vectorize a sum over leading dimensions.
bool accepts_any_sum(KernelCall& call) {
  const at::Tensor x = call.tensor("self");
  return call.result().numel() < x.numel() && x.dtype() == call.result().dtype() &&
         accepts_rows(call, {"self"}, kept_dims(call), 0);
}
bool accepts_sum(KernelCall& call) { return call.tensor("self").numel() >= kMinElements && accepts_any_sum(call); }
void run_sum(const KernelCall& call) {
  sum_columns(as_rows(call.tensor("self"), kept_dims(call)), as_row(call.result()));
}
std::string split_sum(const KernelCall& call) {
  const std::string kept = std::string("abcdefghijklmnopqrstuvwxyz").substr(0, std::max<int64_t>(kept_dims(call), 0));
  return kept.empty() ? "" : "..." + kept + "->" + kept;
}
CPU_KERNEL("aten::sum.dim_IntList", accepts_sum, run_sum, split_sum);
INTERPRETER_KERNEL("aten::sum.dim_IntList", accepts_any_sum, run_sum);

int64_t normalized_dims(const KernelCall& call) { return std::ssize(call["normalized_shape"].toListRef()); }

/// `rule`, with each `_` standing for all the normalized dimensions.
ShardingRule by_rows(std::string rule) {
  return [rule = std::move(rule)](const KernelCall& call) {
    std::string widened;
    for (const char symbol : rule) widened.append(symbol == '_' ? normalized_dims(call) : 1, symbol);
    return widened;
  };
}

/// `parameters` have a value for each column of the operands, and `statistics` one for each row.
bool accepts_norm(KernelCall& call, std::initializer_list<std::string_view> operands,
                  std::initializer_list<at::Tensor> parameters, std::initializer_list<at::Tensor> statistics = {}) {
  const int64_t inner = normalized_dims(call);
  // Even a small norm is several loops in XLA.
  if (!are_matrix_types(parameters) || !are_matrix_types(statistics) || !accepts_rows(call, operands, inner, 1))
    return false;
  const at::Tensor input = call.tensor("input");
  const int64_t columns = c10::multiply_integers(input.sizes().slice(input.dim() - inner));
  return have_numel(parameters, columns) && have_numel(statistics, input.numel() / columns);
}

bool accepts_layer_norm(KernelCall& call) {
  if (!accepts_norm(call, {"input"}, {call.tensor("weight"), call.tensor("bias")}, {call.result(1), call.result(2)}))
    return false;
  request_layout(call, row_major, {"weight", "bias"}, {1, 2});
  return true;
}
void run_layer_norm(const KernelCall& call) {
  const int64_t inner = normalized_dims(call);
  normalize_rows({as_rows(call.tensor("input"), inner), as_row(call.tensor("weight")), as_row(call.tensor("bias")),
                  number(call, "eps")},
                 as_rows(call.result(0), inner), {as_row(call.result(1)), as_row(call.result(2))});
}
CPU_KERNEL("aten::native_layer_norm", accepts_layer_norm, run_layer_norm, by_rows("..._,_,_->..._,..._,..._"));

bool accepts_layer_norm_backward(KernelCall& call) {
  if (!accepts_norm(call, {"input", "grad_out"}, {call.tensor("weight"), call.result(1), call.result(2)},
                    {call.tensor("mean"), call.tensor("rstd")})) {
    return false;
  }
  request_layout(call, row_major, {"weight", "mean", "rstd"}, {1, 2});
  return true;
}
void run_layer_norm_backward(const KernelCall& call) {
  const int64_t inner = normalized_dims(call);
  normalize_rows_backward({as_rows(call.tensor("input"), inner), as_row(call.tensor("weight")), {}},
                          {as_row(call.tensor("mean")), as_row(call.tensor("rstd"))},
                          {as_rows(call.tensor("grad_out"), inner), as_rows(call.result(0), inner),
                           as_row(call.result(1)), as_row(call.result(2))});
}
CPU_KERNEL("aten::native_layer_norm_backward", accepts_layer_norm_backward, run_layer_norm_backward,
           by_rows("..._,..._,..._,..._,_,_->..._,_,_"));

Normalization rms_norm_of(const KernelCall& call) {
  return {as_rows(call.tensor("input"), normalized_dims(call)), as_row(call.tensor("weight")), {}, number(call, "eps")};
}

bool accepts_rms_norm(KernelCall& call) {
  if (!accepts_norm(call, {"input"}, {call.tensor("weight")})) return false;
  request_layout(call, row_major, {"weight"}, {});
  return true;
}
void run_rms_norm(const KernelCall& call) {
  normalize_rows(rms_norm_of(call), as_rows(call.result(), normalized_dims(call)), {});
}
CPU_KERNEL("lazuli::rms_norm", accepts_rms_norm, run_rms_norm, by_rows("..._,_->..._"));

bool accepts_rms_norm_backward(KernelCall& call) {
  if (!accepts_norm(call, {"input", "grad_output"}, {call.tensor("weight")})) return false;
  request_layout(call, row_major, {"weight"}, {1});
  return true;
}
void run_rms_norm_backward(const KernelCall& call) {
  const int64_t inner = normalized_dims(call);
  normalize_rows_backward(
      rms_norm_of(call), {},
      {as_rows(call.tensor("grad_output"), inner), as_rows(call.result(0), inner), as_row(call.result(1)), {}});
}
CPU_KERNEL("lazuli::rms_norm_backward", accepts_rms_norm_backward, run_rms_norm_backward,
           by_rows("..._,..._,_->..._,_"));

}  // namespace
}  // namespace lazuli::kernels
