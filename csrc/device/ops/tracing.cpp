// `torch.jit.trace` does not record `convolution`, but the `_convolution` that it calls on other devices.
#include <torch/library.h>

#include "device/record/recorder.h"

namespace lazuli {
namespace {

void convolution(const c10::OperatorHandle& handle, Stack* stack) {
  static const Operator& kConvolution = Operator::of(handle);
  if (!c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer)) return record_call(kConvolution, *stack);
  const at::Context& flags = at::globalContext();
  torch::jit::push(*stack, flags.benchmarkCuDNN(), flags.deterministicCuDNN(), flags.userEnabledCuDNN(),
                   flags.allowTF32CuDNN(at::Float32Op::CONV));
  find_op("aten::_convolution").callBoxed(stack);
}

TORCH_LIBRARY_IMPL(aten, XLA, m) { m.impl("convolution", torch::CppFunction::makeFromBoxedFunction<&convolution>()); }

}  // namespace
}  // namespace lazuli
