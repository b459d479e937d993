// Assertions, and the linear algebra that is better recorded as other ops.
#include <ATen/native/LinearAlgebraUtils.h>
#include <ATen/ops/_linalg_check_errors_native.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/linalg_lu_factor_ex.h>
#include <ATen/ops/linalg_svd.h>
#include <ATen/ops/where.h>

#include <cfloat>

#include "device/ops/whole_op.h"
#include "device/record/recorder.h"

namespace lazuli {
namespace {

using at::Tensor;

void require_async(const Tensor& condition, std::string_view message, bool of_linalg) {
  static const c10::OperatorHandle kOp = find_op("lazuli::assert_async");
  call_op(kOp, {condition, std::string(message), of_linalg});
}

void assert_async(const Tensor& self, std::string_view message) {
  TORCH_CHECK(self.numel() == 1, "Boolean value of Tensor with ",
              self.numel() == 0 ? "no values" : "more than one value", " is ambiguous");
  require_async(self.to(at::kBool), message.empty() ? "Assertion is failed" : message, false);
}

// Where a host read costs little, the error comes at the call, so that a program can catch it and try another way.
void check_errors(const Tensor& info, std::string_view name, bool is_matrix) {
  if (runtime::device_type() == "CPU" && !graph::ActiveScope::current())
    return at::native::_linalg_check_errors(info, name, is_matrix);
  bool is_cholesky = name.find("cholesky") != std::string_view::npos;
  require_async(info.eq(0),
                hlo::str(name, ": the input matrix is ", is_cholesky ? "not positive-definite" : "singular"), true);
}

// The diagonal of U, with the sign of each row exchange; then the factors, which ATen's derivatives expect to be those
// of the transpose where that would have spared LAPACK a copy.
std::tuple<Tensor, Tensor, Tensor> factors_of_determinant(const Tensor& a, const char* name) {
  at::native::squareCheckInputs(a, name);
  at::native::checkFloatingOrComplex(a, name, false);
  auto [lu, pivots, info] = at::linalg_lu_factor_ex(a.is_contiguous() && !a.is_complex() ? a.mT() : a);
  Tensor diagonal = lu.diagonal(0, -2, -1);
  return {at::where(pivots.eq(at::arange(1, a.size(-1) + 1, pivots.options())), diagonal, diagonal.neg()), lu, pivots};
}

std::tuple<Tensor, Tensor, Tensor> det(const Tensor& a) {
  auto [diagonal, lu, pivots] = factors_of_determinant(a, "linalg.det");
  return {diagonal.prod(-1), lu, pivots};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> slogdet(const Tensor& a) {
  auto [diagonal, lu, pivots] = factors_of_determinant(a, "linalg.slogdet");
  return {diagonal.sgn().prod(-1), diagonal.abs().log().sum(-1), lu, pivots};
}

// The solution of least norm, from the singular values. Two of the drivers give residuals only if the rank is full, and
// are left to LAPACK where that decides a shape; so are calls that it would refuse.
void lstsq(const c10::OperatorHandle& handle, Stack* stack) {
  Arguments arguments = torch::jit::last(*stack, 4);
  Tensor a = arguments[0].toTensor();
  Tensor b = arguments[1].toTensor();
  std::string driver = arguments[3].isNone() ? "gelsy" : arguments[3].toStringRef();
  bool has_values = driver == "gelsd" || driver == "gelss";
  bool is_vector = a.dim() >= 2 && b.dim() >= 1 && at::native::linalg_solve_is_vector_rhs(a, b);
  if (is_vector) b = b.unsqueeze(-1);
  if (a.dim() < 2 || b.dim() != a.dim() || !a.is_xla() || !b.is_xla() || a.dtype() != b.dtype() || a.numel() == 0 ||
      b.numel() == 0 || a.size(-2) != b.size(-2) ||
      !at::is_expandable_to(b.sizes().slice(0, a.dim() - 2), a.sizes().slice(0, a.dim() - 2)) ||
      (has_values ? a.size(-2) > a.size(-1) : driver != "gels" && driver != "gelsy"))
    return record_call(Operator::of(handle), *stack);

  auto [u, s, vh] = at::linalg_svd(a, false);
  double epsilon = s.dtype() == at::kDouble ? DBL_EPSILON : FLT_EPSILON;
  double rcond =
      arguments[2].toOptional<double>().value_or(epsilon * static_cast<double>(std::max(a.size(-2), a.size(-1))));
  Tensor counts = s.gt(s.narrow(-1, 0, 1).mul(driver == "gels" ? 0 : rcond < 0 ? epsilon : rcond));
  if (driver == "gels") require_async(counts, "linalg.lstsq: the input matrix does not have full rank", true);
  Tensor x = vh.mH().matmul(at::where(counts, s.reciprocal(), 0).unsqueeze(-1).mul(u.mH().matmul(b)));
  Tensor none = s.new_empty({0});
  Tensor residuals = driver == "gels" && a.size(-2) > a.size(-1) ? a.matmul(x).sub(b).abs().square().sum(-2) : none;
  torch::jit::drop(*stack, 4);
  torch::jit::push(*stack, (is_vector ? x.squeeze(-1) : x).clone(), residuals,
                   driver == "gels" ? none.to(at::kLong) : counts.sum(-1), has_values ? s : none.clone());
}

TORCH_LIBRARY_FRAGMENT(lazuli, m) {
  auto same = [](const Tensor& condition, std::string_view /*message*/, bool /*of_linalg*/) {
    return condition.clone();
  };
  m.def("assert_async(Tensor condition, str message, bool of_linalg) -> Tensor", torch::dispatch(c10::kMeta, same));
  m.impl("assert_async", c10::kCPU, same);
}

TORCH_LIBRARY_IMPL(aten, XLA, m) {
  m.impl("_assert_async",
         [](const Tensor& self) { assert_async(self, "Expected Tensor with single nonzero value, but got zero"); });
  m.impl("_assert_async.msg", assert_async);
  m.impl("_linalg_check_errors", check_errors);
  m.impl("_linalg_det", det);
  m.impl("_linalg_slogdet", slogdet);
  m.impl("linalg_lstsq", torch::CppFunction::makeFromBoxedFunction<&lstsq>());
}

}  // namespace
}  // namespace lazuli
