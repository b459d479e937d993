// XLA's CPU runtime has the processor flush denormal numbers to zero: on each thread of its pools, and during each run.
// Eager keeps them, unless `torch.set_flush_denormal` says otherwise. No option turns the flushing off, but each time
// XLA sets the rounding mode next, with a function of the C library's, which ours can replace.
#pragma once

#include <string_view>

namespace lazuli::runtime {

/// Call it before a client is made of jaxlib's library, or of the CPU's plugin.
void keep_denormals();

/// Makes the CPU platform treat denormal numbers as this thread does.
void follow_denormal_mode();

/// The `XLA_FFI_Handler*` that `follow_denormal_mode` calls, to reach the threads of XLA's pool.
constexpr std::string_view kDenormalModeTarget = "lazuli_denormal_mode";
void* denormal_mode_handler();

}  // namespace lazuli::runtime
