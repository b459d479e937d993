// The host's memory and processor, which are also the device's on the CPU platform.
#pragma once

#include <cstdint>
#include <string>

namespace lazuli::runtime {

struct HostMemory {
  int64_t total, available;
};

/// In bytes, within the limit of the process's control group.
HostMemory host_memory();

/// The model, its features and the number of cores that the process may use: what XLA tunes its code for.
std::string describe_processor();

}  // namespace lazuli::runtime
