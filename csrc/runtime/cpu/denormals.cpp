#include "runtime/cpu/denormals.h"

#include <ATen/Context.h>
#include <xla/ffi/api/ffi.h>

#include <atomic>
#include <cfenv>
#include <latch>
#include <limits>

#include "runtime/cpu/patched_imports.h"
#include "runtime/executable.h"
#include "stablehlo/custom_call.h"

namespace lazuli::runtime {
namespace {

std::atomic<bool> flushes = false;
std::shared_ptr<std::latch> threads_left;

int set_rounding_mode(int mode) {
  if (!flushes) at::Context::setFlushDenormal(false);
  return std::fesetround(mode);
}

// No task ends before all have begun, so each thread takes one.
xla::ffi::Error set_mode_of_pool(xla::ffi::ThreadPool pool, xla::ffi::RemainingRets /*unused*/) {
  threads_left = std::make_shared<std::latch>(pool.num_threads());
  for (int64_t i = 0; i < pool.num_threads(); ++i) {
    pool.Schedule([all = threads_left] {
      at::Context::setFlushDenormal(flushes);
      all->arrive_and_wait();
    });
  }
  return xla::ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER(kSetModeOfPool, set_mode_of_pool,
                       xla::ffi::Ffi::Bind().Ctx<xla::ffi::ThreadPool>().RemainingRets());

const Executable* compile_mode_setter() {
  hlo::Function main(hlo::kCpuPlatform);
  hlo::Types results{{hlo::DType::Bool, {}}};
  hlo::Module module;
  module.main = main.finish(custom_call({std::string(kDenormalModeTarget), 4, "{}", true}, {}, results));
  return new Executable(std::move(module), results);
}

}  // namespace

void keep_denormals() {
  for (std::string_view library : {kJaxlibLibrary, kCpuPluginLibrary})
    redirect_import("fesetround", reinterpret_cast<void*>(set_rounding_mode), library);
}

void follow_denormal_mode() {
  volatile float least = std::numeric_limits<float>::denorm_min();
  bool wanted = least == 0;
  if (wanted == flushes) return;
  flushes = wanted;
  static const Executable* const kSetter = compile_mode_setter();
  wait(*kSetter->execute({}, {})[0]);
  threads_left->wait();
}

void* denormal_mode_handler() { return reinterpret_cast<void*>(kSetModeOfPool); }

}  // namespace lazuli::runtime
