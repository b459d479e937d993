#include "runtime/cpu/host_call.h"

#include <ATen/Parallel.h>
#include <c10/core/StreamGuard.h>
#include <dlfcn.h>
#include <torch/csrc/stable/c/shim.h>
#include <xla/ffi/api/ffi.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace lazuli::runtime {
namespace {

namespace ffi = xla::ffi;

std::atomic<HostDispatcher> host_dispatcher = nullptr;
std::atomic<int> max_threads = 1;

thread_local bool in_host_call = false;
thread_local c10::Device device = at::kCPU;
thread_local ffi::ThreadPool* pool = nullptr;  // Null outside a host call, and inside a loop.

Bytes bytes_of(const ffi::AnyBuffer& buffer) {
  return {static_cast<std::byte*>(buffer.untyped_data()), buffer.size_bytes()};
}

void dispatch(int64_t site, ffi::RemainingArgs arguments, ffi::RemainingRets returns) {
  std::vector<Bytes> operands;
  std::vector<Bytes> results;
  for (size_t i = 0; i < arguments.size(); ++i) operands.push_back(bytes_of(*arguments.get<ffi::AnyBuffer>(i)));
  for (size_t i = 0; i < returns.size(); ++i) results.push_back(bytes_of(**returns.get<ffi::AnyBuffer>(i)));
  in_host_call = true;
  host_dispatcher.load()(site, operands, results);
  in_host_call = false;
}

ffi::Error handle(ffi::ThreadPool threads, int64_t site, ffi::RemainingArgs arguments, ffi::RemainingRets returns) {
  pool = &threads;
  dispatch(site, arguments, returns);
  pool = nullptr;
  return ffi::Error::Success();
}

// To PyTorch, the id of a CUDA stream that it has not made is the stream's address.
ffi::Error handle_on_cuda(void* stream, int32_t ordinal, int64_t site, ffi::RemainingArgs arguments,
                          ffi::RemainingRets returns) {
  device = {at::kCUDA, static_cast<c10::DeviceIndex>(ordinal)};
  c10::StreamGuard on_stream(c10::Stream(c10::Stream::UNSAFE, device, reinterpret_cast<c10::StreamId>(stream)));
  dispatch(site, arguments, returns);
  device = at::kCPU;
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER(kHandler, handle,
                       ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attr<int64_t>("site").RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER(kCudaHandler, handle_on_cuda,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::PlatformStream<void*>>()
                           .Ctx<ffi::DeviceOrdinal>()
                           .Attr<int64_t>("site")
                           .RemainingArgs()
                           .RemainingRets());

// A worker that starts late finds no index left, and so never touches `task`, which may be gone by then.
struct Loop {
  Loop(int64_t count, const std::function<void(int64_t)>& task) : count(count), task(&task) {}

  void work() {
    for (int64_t i = next++; i < count; i = next++) {
      try {
        (*task)(i);
      } catch (...) {
        std::call_once(failed, [&] { error = std::current_exception(); });
      }
      ++done;
    }
  }

  int64_t count;
  const std::function<void(int64_t)>* task;
  std::atomic<int64_t> next = 0;
  std::atomic<int64_t> done = 0;
  std::once_flag failed;
  std::exception_ptr error;
};

}  // namespace

void serve_host_calls(HostDispatcher dispatcher, int threads) {
  host_dispatcher = dispatcher;
  max_threads = threads;
}

bool inside_host_call() { return in_host_call; }
c10::Device host_call_device() { return device; }
void* host_call_handler() { return reinterpret_cast<void*>(kHandler); }
void* cuda_host_call_handler() { return reinterpret_cast<void*>(kCudaHandler); }

int thread_limit() { return max_threads; }

// OpenMP and MKL keep a thread count for each thread. They come with libtorch, where it has them.
void set_aten_threads(int openmp, int mkl) {
  using Setter = void (*)(int);
  static void* const kTorch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  static const auto kSetOpenMp = reinterpret_cast<Setter>(dlsym(kTorch, "omp_set_num_threads"));
  static const auto kSetMkl = reinterpret_cast<Setter>(dlsym(kTorch, "MKL_Set_Num_Threads_Local"));
  at::internal::lazy_init_num_threads();
  if (kSetOpenMp != nullptr && openmp > 0) kSetOpenMp(openmp);
  if (kSetMkl != nullptr) kSetMkl(mkl);
}

int parallelism() {
  if (pool == nullptr) return in_host_call || at::in_parallel_region() ? 1 : at::get_num_threads();
  return static_cast<int>(std::clamp<int64_t>(pool->num_threads(), 1, max_threads));
}

void parallel_for(int64_t count, const std::function<void(int64_t)>& task) {
  int64_t helpers = std::min<int64_t>(count, parallelism()) - 1;
  if (helpers <= 0) {
    for (int64_t i = 0; i < count; ++i) task(i);
    return;
  }
  auto loop = std::make_shared<Loop>(count, task);
  if (pool == nullptr) {  // `at::parallel_for` is a template, and would need OpenMP in this build.
    auto work = [](int64_t /*begin*/, int64_t /*end*/, void* shared) {
      // oneDNN divides work among as many threads as OpenMP allows, although a nested region gets one. OpenMP restores
      // the number when the region ends.
      if (at::in_parallel_region()) set_aten_threads(1, 0);
      static_cast<Loop*>(shared)->work();
    };
    torch_parallel_for(0, helpers + 1, 1, work, &*loop);
    if (loop->error) std::rethrow_exception(loop->error);
    return;
  }
  ffi::ThreadPool* threads = std::exchange(pool, nullptr);
  for (int64_t i = 0; i < helpers; ++i) {
    threads->Schedule([loop] {
      set_aten_threads(1, 1);
      loop->work();
    });
  }
  loop->work();
  while (loop->done < count) std::this_thread::yield();  // At most one task per helper is left.
  pool = threads;
  if (loop->error) std::rethrow_exception(loop->error);
}

}  // namespace lazuli::runtime
