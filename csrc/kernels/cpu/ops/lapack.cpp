// Matrix factorizations run in ATen's kernels, which call LAPACK, or cuSOLVER where PyTorch addresses a GPU's memory.
// They are far faster than the lowerings' loops, and choose the signs that eager does.
#include "graph/aten/aten_call.h"
#include "kernels/api/adapter.h"
#include "runtime/aten_device.h"

namespace lazuli::kernels {
namespace {

constexpr std::string_view kFactorizations =
    "aten::linalg_lu_factor_ex aten::linalg_lu aten::linalg_lu_solve aten::_linalg_solve_ex aten::linalg_inv_ex "
    "aten::geqrf aten::linalg_qr aten::linalg_householder_product aten::ormqr aten::_linalg_eigh aten::_linalg_svd";

void run_in_aten(const KernelCall& call) {
  Stack stack = call.arguments();
  c10::DispatchKeySet device(dispatch_key_of(stack[0].toTensor().device()));
  c10::Dispatcher::singleton().findSchema(call.schema().operator_name()).value().redispatchBoxed(device, &stack);
  copy_results(call.schema().name(), flatten_returns(stack), call.results());
}

// PyTorch's CUDA kernel trusts the pivots.
bool accepts_on_cuda(KernelCall& call) {
  return runtime::aten_device().value_or(at::kCPU).is_cuda() && call.schema().name() != "aten::linalg_lu_solve";
}

[[maybe_unused]] const bool kFactorizationsRegistered =
    graph::register_builtin_kernel(
        "CPU", kFactorizations,
        adapt_kernel({[](KernelCall& /*call*/) { return true; }, run_in_aten}, Threads::OfAten)) &&
    graph::register_builtin_kernel("CUDA", kFactorizations,
                                   adapt_kernel({accepts_on_cuda, run_in_aten}, Threads::OfAten));

}  // namespace
}  // namespace lazuli::kernels
