// The kernels for products with int8 weights, which are widened in registers or in the cache, and never in memory.
#include <ATen/ops/empty.h>

#include "kernels/cpu/math/gemm.h"
#include "kernels/cpu/ops/matrix_views.h"

namespace lazuli::kernels {
namespace {

bool is_int8_matrix(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kChar && tensor.dim() == 2 && tensor.numel() > 0;
}

bool accepts_int8_weight(KernelCall& call, std::string_view input, std::string_view weight) {
  if (!are_matrix_types({call.tensor(input)}) || !is_int8_matrix(call.tensor(weight))) return false;
  request_rows(call, {input});
  request_layout(call, row_major, {}, {0});
  return true;
}

bool accepts_int8_linear(KernelCall& call) {
  return are_matrix_types({call.tensor("bias")}) && accepts_int8_weight(call, "input", "weight");
}
void run_int8_linear(const KernelCall& call) {
  const Matrix out = as_rows(call.result());
  parallel_gemm({as_rows(call.tensor("input")),
                 as_rows(call.tensor("weight")).transposed(),
                 {out, repeat_row(as_row(call.tensor("bias")), out.rows.size)}});
}
CPU_KERNEL("lazuli::int8_weight_linear", accepts_int8_linear, run_int8_linear);

bool accepts_int8_mm(KernelCall& call) { return accepts_int8_weight(call, "self", "mat2"); }
void run_int8_mm(const KernelCall& call) {
  parallel_gemm({as_rows(call.tensor("self")), as_rows(call.tensor("mat2")), {as_rows(call.result())}});
}
CPU_KERNEL("lazuli::int8_weight_mm", accepts_int8_mm, run_int8_mm);

// With many rows the arithmetic counts, and ATen's kernel has VNNI instructions for it.
bool accepts_int_mm(KernelCall& call) {
  constexpr int64_t kMostRows = 32;
  const at::Tensor a = call.tensor("self");
  request_layout(call, row_major, {}, {0});
  return is_int8_matrix(a) && is_int8_matrix(call.tensor("mat2")) && (a.size(0) <= kMostRows || !has_vnni());
}
void run_int_mm(const KernelCall& call) {
  constexpr int64_t kExactDepth = 1024;  // Float32 holds any sum of this many products.
  const Matrix a = as_rows(call.tensor("self"));
  const Matrix b = as_rows(call.tensor("mat2"));
  const at::Tensor part = at::empty(call.result().sizes(), at::kFloat);
  const std::span parts(part.const_data_ptr<float>(), part.numel());
  auto* sums = static_cast<uint32_t*>(call.result().data_ptr());  // They may wrap around.
  std::fill_n(sums, parts.size(), 0);
  for (int64_t k = 0; k < a.cols.size; k += kExactDepth) {
    const int64_t depth = std::min(kExactDepth, a.cols.size - k);
    parallel_gemm({a.slice_cols(k, depth), b.slice_rows(k, depth), {as_rows(part)}});
    std::transform(parts.begin(), parts.end(), sums, sums,
                   [](float x, uint32_t sum) { return sum + static_cast<int32_t>(x); });
  }
}
CPU_KERNEL("aten::_int_mm", accepts_int_mm, run_int_mm);

}  // namespace
}  // namespace lazuli::kernels
