// Calls from a compiled program back into this process, on the CPU platform. One XLA FFI handler serves them all:
// the custom call's `site` attribute tells the dispatcher which is meant.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace lazuli::runtime {

constexpr std::string_view kHostCallTarget = "lazuli_host_call";

using Bytes = std::span<std::byte>;
using HostDispatcher = void (*)(int64_t site, std::span<const Bytes> operands, std::span<const Bytes> results);

void set_host_dispatcher(HostDispatcher dispatcher);
/// Whether this thread is running a host call, where waiting for the device would wait for itself.
bool inside_host_call();
/// The handler, as an `XLA_FFI_Handler*`.
void* host_call_handler();

/// The most threads that a host call may use.
int thread_limit();
void set_thread_limit(int threads);
/// Sets a function that each of `parallel_for`'s helper threads calls before its tasks.
void prepare_helper_threads_with(void (*prepare)());

}  // namespace lazuli::runtime
