// Calls from a compiled program back into this process. One XLA FFI handler for each platform serves them all: the
// custom call's `site` attribute tells the dispatcher which is meant.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string_view>

namespace c10 {
struct Device;
}

namespace lazuli::runtime {

constexpr std::string_view kHostCallTarget = "lazuli_host_call";

using Bytes = std::span<std::byte>;
using HostDispatcher = void (*)(int64_t site, std::span<const Bytes> operands, std::span<const Bytes> results);

/// Call it before a run, with the function that serves its host calls and the most threads that each may use.
void serve_host_calls(HostDispatcher dispatcher, int threads);
/// Whether this thread is running a host call, where waiting for the device would wait for itself.
bool inside_host_call();
/// Where the buffers of this thread's host call are; the CPU outside one.
c10::Device host_call_device();
/// The handlers, as `XLA_FFI_Handler*`. On CUDA, PyTorch's current stream is XLA's during a call.
void* host_call_handler();
void* cuda_host_call_handler();

int thread_limit();
/// Sets how many threads ATen's kernels use on this thread. 0 makes MKL follow OpenMP.
void set_aten_threads(int openmp, int mkl);

/// How many threads a `parallel_for` started here would use: 1 inside another loop. They are XLA's in a host call, and
/// otherwise ATen's, since a second pool would spin on the cores that the first needs.
int parallelism();
/// Calls `task(i)` for each i in [0, count), handing indices out in order to whichever thread is free, the caller
/// included. Returns when all have ended, and rethrows the first exception. ATen calls in a task use one thread.
void parallel_for(int64_t count, const std::function<void(int64_t)>& task);

}  // namespace lazuli::runtime
