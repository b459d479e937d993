// `torch.autocast("xla")`: CUDA's policies, taken from PyTorch's own lists so that they follow its releases.
#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include <span>

#include "graph/aten/arguments.h"

namespace lazuli {
namespace {

enum class Policy : uint8_t { LowPrecision, Float32, Float32Result, Promote };

bool is_eligible(const at::Tensor& tensor) { return at::autocast::is_eligible(tensor, at::kXLA); }

at::ScalarType target_dtype(Policy policy, Arguments arguments) {
  if (policy == Policy::Float32) return at::kFloat;
  at::ScalarType low = at::autocast::get_autocast_dtype(at::kXLA);
  at::ScalarType widest = low;
  if (policy == Policy::Promote) {
    for (const c10::IValue& argument : arguments) {
      for_each_tensor(argument, [&](const at::Tensor& t) {
        if (is_eligible(t) && t.scalar_type() != low) widest = at::kFloat;
      });
    }
  }
  return widest;
}

template <Policy kPolicy>
void cast_and_call(const c10::OperatorHandle& op, Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastXLA);
  std::span<c10::IValue> arguments = std::span(*stack).last(op.schema().arguments().size());
  if constexpr (kPolicy == Policy::Float32Result) {
    c10::IValue& dtype = arguments[op.schema().argumentIndexWithName("dtype").value()];
    if (dtype.isNone() && is_eligible(arguments[0].toTensor())) dtype = at::kFloat;
  } else {
    at::ScalarType target = target_dtype(kPolicy, Arguments(arguments.data(), arguments.size()));
    for (c10::IValue& argument : arguments) {
      argument =
          map_tensors(argument, [&](const at::Tensor& t) { return at::autocast::cached_cast(target, t, at::kXLA); });
    }
  }
  op.callBoxed(stack);
}

template <Policy kPolicy>
void apply(torch::Library& library, std::initializer_list<const char*> names) {
  for (const char* name : names)
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&cast_and_call<kPolicy>>());
}

#define OP_NAME(op, ...) #op __VA_OPT__("." #__VA_ARGS__),
#define SECOND_ARGUMENT(function, name, ...) name,

TORCH_LIBRARY_IMPL(_, AutocastXLA, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, AutocastXLA, m) {
  // NOLINTBEGIN(bugprone-suspicious-missing-comma): OP_NAME joins literals.
  apply<Policy::LowPrecision>(m, {AT_FORALL_LOWER_PRECISION_FP(OP_NAME)});
  apply<Policy::Float32>(m, {AT_FORALL_FP32(OP_NAME) AT_FORALL_DIFFERENT_REDISPATCH_SIGNATURE(SECOND_ARGUMENT)});
  apply<Policy::Float32Result>(m, {AT_FORALL_FP32_SET_OPT_DTYPE(OP_NAME)});
  apply<Policy::Promote>(m, {AT_FORALL_PROMOTE(OP_NAME)});
  // NOLINTEND(bugprone-suspicious-missing-comma)

  // On CUDA these reach cuDNN's op, which is on the list.
  apply<Policy::LowPrecision>(m, {"lstm.input", "lstm.data", "gru.input", "gru.data", "rnn_tanh.input", "rnn_tanh.data",
                                  "rnn_relu.input", "rnn_relu.data"});
  // On CUDA, only the last step of cross entropy is on the list, and its log-softmax runs in low precision.
  apply<Policy::Float32>(m, {"cross_entropy_loss"});
  // CUDA refuses these in low precision.
  apply<Policy::Float32>(m, {"binary_cross_entropy", "ctc_loss.IntList", "ctc_loss.Tensor", "polar", "quantile",
                             "quantile.scalar", "nanquantile", "nanquantile.scalar", "stft", "stft.center"});
  apply<Policy::Float32>(m, {"fft_fft", "fft_ifft", "fft_fft2", "fft_ifft2", "fft_fftn", "fft_ifftn", "fft_rfft",
                             "fft_irfft", "fft_rfft2", "fft_irfft2", "fft_rfftn", "fft_irfftn", "fft_hfft", "fft_ihfft",
                             "fft_hfft2", "fft_ihfft2", "fft_hfftn", "fft_ihfftn"});
  apply<Policy::Float32>(
      m, {"cholesky", "cholesky_inverse", "cholesky_solve", "det", "geqrf", "inverse", "logdet", "lu_solve", "orgqr",
          "ormqr", "pinverse", "qr", "slogdet", "svd", "triangular_solve", "_lu_with_info"});
  apply<Policy::Float32>(m, {"linalg_cholesky",
                             "linalg_cholesky_ex",
                             "linalg_cond",
                             "linalg_cond.p_str",
                             "linalg_det",
                             "linalg_eig",
                             "linalg_eigh",
                             "linalg_eigvals",
                             "linalg_eigvalsh",
                             "linalg_householder_product",
                             "linalg_inv",
                             "linalg_inv_ex",
                             "linalg_ldl_factor",
                             "linalg_ldl_factor_ex",
                             "linalg_ldl_solve",
                             "linalg_lstsq",
                             "linalg_lu",
                             "linalg_lu_factor",
                             "linalg_lu_factor_ex",
                             "linalg_lu_solve",
                             "linalg_matrix_rank",
                             "linalg_matrix_rank.tol_tensor",
                             "linalg_matrix_rank.atol_rtol_float",
                             "linalg_matrix_rank.atol_rtol_tensor",
                             "linalg_pinv",
                             "linalg_pinv.rcond_tensor",
                             "linalg_pinv.atol_rtol_float",
                             "linalg_pinv.atol_rtol_tensor",
                             "linalg_qr",
                             "linalg_slogdet",
                             "linalg_solve",
                             "linalg_solve_ex",
                             "linalg_solve_triangular",
                             "linalg_svd",
                             "linalg_svdvals",
                             "linalg_tensorinv",
                             "linalg_tensorsolve"});
}

}  // namespace
}  // namespace lazuli
