// A Linear and its cross entropy, a chunk of rows at a time. The chunk's gradient takes the place of its logits.
#include <ATen/core/Reduction.h>
#include <ATen/ops/empty.h>

#include "kernels/cpu/math/gemm.h"
#include "kernels/cpu/math/rowwise.h"
#include "kernels/cpu/ops/matrix_views.h"
#include "lowering/chunk_sizes.h"

namespace lazuli::kernels {
namespace {

bool has_gradients(const KernelCall& call) { return call.results().size() > 1; }

bool accepts_joined_loss(KernelCall& call) {
  const at::Tensor input = call.tensor("input");
  const at::Tensor weight = call.tensor("linear_weight");
  if (!are_matrix_types({input, weight, call.tensor("weight")})) return false;
  request_rows(call, {"input"});
  request_layout(call, row_major, {"target"}, {});
  if (!has_gradients(call)) return true;
  request_rows(call, {"logits"});
  request_layout(call, row_major, {"grad_output"}, {0, 1});
  return are_matrix_types({call.tensor("grad_output"), call.tensor("logits")});
}

// A gradient that is summed over the chunks, in float32.
class ChunkSum {
 public:
  explicit ChunkSum(const at::Tensor& result)
      : result_(result),
        sums_(result.defined() && result.dtype() != at::kFloat ? at::empty(result.sizes(), at::kFloat) : result) {}

  Matrix matrix() const { return as_rows(sums_); }
  void finish() const {
    if (!sums_.is_same(result_)) simd().copy(matrix(), as_rows(result_));
  }

 private:
  at::Tensor result_, sums_;
};

void run_joined_loss(const KernelCall& call) {
  const bool backward = has_gradients(call);
  auto gradient = [&](size_t index) { return backward ? call.result(index) : at::Tensor(); };
  const Matrix input = as_rows(call.tensor("input"));
  const Matrix weight = as_rows(call.tensor("linear_weight"));
  const Matrix known = backward ? as_rows(call.tensor("logits")) : Matrix{};
  const int64_t rows = input.rows.size;
  const int64_t classes = weight.rows.size;
  const int64_t reduction = call["reduction"].toInt();
  CrossEntropy loss{.logits = {nullptr, input.element, {rows}, {classes}},
                    .targets = call.tensor("target").const_data_ptr<int64_t>(),
                    .weight = as_row(call.tensor("weight")),
                    .mean = reduction == at::Reduction::Mean,
                    .ignore_index = call["ignore_index"].toInt(),
                    .smoothing = number(call, "label_smoothing")};
  const double divisor = divisor_of(loss);
  loss.mean = false;

  const int64_t step = block_size(rows, lowering::logit_rows_per_chunk(classes, input.cols.size));
  const at::Tensor memory = at::empty({step, classes}, call.tensor("input").scalar_type());
  const Scratch losses(rows);
  const Scratch grads(rows);
  if (backward) {
    Matrix given = as_row(call.tensor("grad_output"));
    if (given.cols.size == 1) given.cols = {rows, 0};
    simd().copy(given, grads.matrix());
    simd().rescale(grads.data(), 0, static_cast<float>(1 / divisor), grads.data(), rows);
  }
  const at::Tensor& total = call.results().back();
  const ChunkSum grad_weight(gradient(1));
  const ChunkSum grad_bias(gradient(2));
  for (int64_t first = 0; first < rows; first += step, loss.targets += step) {
    const int64_t count = std::min(step, rows - first);
    const Matrix x = input.slice_rows(first, count);
    const Matrix chunk = as_rows(memory).slice_rows(0, count);
    auto column = [&](const Scratch& each) { return each.matrix().slice_cols(first, count).transposed(); };
    if (!known) parallel_gemm({x, weight.transposed(), {chunk, repeat_row(as_row(call.tensor("bias")), count)}});
    loss.logits = known ? known.slice_rows(first, count) : chunk;
    if (total.defined()) cross_entropy(loss, column(losses));
    if (!backward) continue;
    cross_entropy_backward(loss, column(grads), chunk);
    if (gradient(0).defined()) parallel_gemm({chunk, weight, {as_rows(gradient(0)).slice_rows(first, count)}});
    if (const Matrix sums = grad_weight.matrix())
      parallel_gemm({chunk.transposed(), x, {sums, first == 0 ? Matrix{} : sums}});
    if (const Matrix sums = grad_bias.matrix()) {
      const Scratch part(classes);
      sum_columns(chunk, first == 0 ? sums : part.matrix());
      if (first != 0) add_to(sums, part.matrix());
    }
  }
  grad_weight.finish();
  grad_bias.finish();
  if (!total.defined()) return;
  if (reduction == at::Reduction::None) return simd().copy(losses.matrix(), as_row(total));
  fill(as_row(total), static_cast<float>(std::accumulate(losses.data(), losses.data() + rows, 0.0) / divisor));
}

CPU_KERNEL("lazuli::linear_cross_entropy lazuli::linear_cross_entropy_backward", accepts_joined_loss, run_joined_loss);

}  // namespace
}  // namespace lazuli::kernels
