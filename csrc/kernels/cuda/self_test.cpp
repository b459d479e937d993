#include "kernels/cuda/self_test.h"

#include "graph/diagnostics/metrics.h"
#include "lowering/random.h"
#include "runtime/executable.h"

namespace lazuli::kernels {

using hlo::DType;

bool passes_self_test(const std::function<hlo::Value()>& agrees) {
  graph::Timer timer("KernelSelfTestTime", "xla::self-test");
  hlo::Module module;
  {
    hlo::Function main(runtime::target());
    main.target.precision = "HIGHEST";
    module.main = main.finish({agrees()});
  }
  bool passed = false;
  try {
    runtime::Executable test(std::move(module), {{DType::Bool, {}}});
    runtime::download(*test.execute(test.prepare({}), {})[0], &passed);
  } catch (const runtime::Error&) {
    passed = false;
  }
  if (!passed) graph::count("FailedKernelSelfTest");
  return passed;
}

hlo::Value test_data(const hlo::Type& type, uint64_t seed) {
  hlo::Value uniform = lowering::random_uniform(hlo::constant(DType::U64, seed << 32), {DType::F32, type.shape});
  return convert(4 * uniform - 2, type.dtype);
}

}  // namespace lazuli::kernels
