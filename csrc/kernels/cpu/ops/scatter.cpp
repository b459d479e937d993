// The kernels that add or write whole rows by index, as an embedding's gradient, a mixture of experts and message
// passing do. XLA's scatter is a serial loop, with a step for each index.
#include <ATen/core/List.h>

#include "kernels/cpu/math/rowwise.h"
#include "kernels/cpu/ops/matrix_views.h"
#include "stablehlo/movement.h"

namespace lazuli::kernels {
namespace {

constexpr int64_t kLeastIndices = 256;
constexpr int64_t kLeastRowLength = 16;

// A small part of a tensor is better updated in place.
bool accepts_scatter(KernelCall& call, const at::Tensor& index, std::string_view source) {
  const at::Tensor self = call.tensor("self");
  const at::Tensor rows = call.tensor(source);
  if (self.dim() < 2 || rows.dim() != self.dim() || !are_matrix_types({self, rows}) || rows.dtype() != self.dtype())
    return false;
  if (index.scalar_type() != at::kLong || !have_sizes({index}, rows.size(0)) ||
      rows.sizes().slice(1) != self.sizes().slice(1))
    return false;
  if (rows.size(0) < kLeastIndices || rows.numel() < kLeastRowLength * rows.size(0) ||
      hlo::is_small_part(rows.numel(), self.numel()))
    return false;
  request_rows(call, {"self", source}, self.dim() - 1);
  request_layout(call, row_major, {}, {0});
  return true;
}

void run_scatter(const KernelCall& call, const at::Tensor& index, std::string_view source, bool adds, float alpha = 1) {
  const int64_t inner = call.result().dim() - 1;
  const Matrix out = as_rows(call.result(), inner);
  const auto given = index.accessor<const int64_t, 1>();
  std::vector<int64_t> places(index.numel());
  for (int64_t i = 0; i < index.numel(); ++i) places[i] = given[i] < 0 ? given[i] + out.rows.size : given[i];
  scatter_rows(as_rows(call.tensor(source), inner), places.data(), -1, adds ? std::optional(alpha) : std::nullopt,
               as_rows(call.tensor("self"), inner), out);
}

bool is_along_first(const KernelCall& call) {
  return call["dim"].toInt() == 0 || call["dim"].toInt() == -call.result().dim();
}

bool accepts_slices(KernelCall& call) {
  return is_along_first(call) && accepts_scatter(call, call.tensor("index"), "source");
}
void run_index_add(const KernelCall& call) {
  run_scatter(call, call.tensor("index"), "source", true, number(call, "alpha"));
}
CPU_KERNEL("aten::index_add", accepts_slices, run_index_add);

void run_index_copy(const KernelCall& call) { run_scatter(call, call.tensor("index"), "source", false); }
CPU_KERNEL("aten::index_copy", accepts_slices, run_index_copy);

// Undefined unless there is one index, of the first dimension.
at::Tensor only_index(const KernelCall& call) {
  const auto indices = call["indices"].toOptionalTensorList();
  return indices.size() == 1 ? indices.get(0).value_or(at::Tensor()) : at::Tensor();
}

bool accepts_index_put(KernelCall& call) {
  const at::Tensor index = only_index(call);
  return index.defined() && accepts_scatter(call, index, "values");
}
void run_index_put(const KernelCall& call) {
  run_scatter(call, only_index(call), "values", call["accumulate"].toBool());
}
CPU_KERNEL("aten::index_put aten::_index_put_impl aten::_unsafe_index_put", accepts_index_put, run_index_put);

// The index must repeat along each row.
bool accepts_scatter_add(KernelCall& call) {
  const at::Tensor index = call.tensor("index");
  return is_along_first(call) && index.dim() == 2 && index.numel() > 0 && index.stride(1) == 0 &&
         have_sizes({call.tensor("src")}, index.sizes()) && accepts_scatter(call, index.select(1, 0), "src");
}
void run_scatter_add(const KernelCall& call) { run_scatter(call, call.tensor("index").select(1, 0), "src", true); }
CPU_KERNEL("aten::scatter_add", accepts_scatter_add, run_scatter_add);

bool accepts_embedding_backward(KernelCall& call) {
  const at::Tensor grad = call.tensor("grad_output");
  const at::Tensor index = call.tensor("indices");
  if (call["scale_grad_by_freq"].toBool() || index.scalar_type() != at::kLong || grad.dim() == 0) return false;
  if (!are_matrix_types({grad, call.result()}) || !are_worth_a_kernel(grad.size(-1), grad.numel())) return false;
  request_rows(call, {"grad_output"});
  request_layout(call, row_major, {"indices"}, {0});
  return call.result().size(-1) == grad.size(-1) && have_numel({index}, grad.numel() / grad.size(-1));
}
void run_embedding_backward(const KernelCall& call) {
  scatter_rows(as_rows(call.tensor("grad_output")), call.tensor("indices").const_data_ptr<int64_t>(),
               call["padding_idx"].toInt(), 1.0F, {}, as_rows(call.result()));
}
CPU_KERNEL("aten::embedding_dense_backward", accepts_embedding_backward, run_embedding_backward, "...d,...->_d");

}  // namespace
}  // namespace lazuli::kernels
