// The host's memory, which is also the device's on the CPU platform.
#pragma once

#include <cstdint>

namespace lazuli::runtime {

struct HostMemory {
  int64_t total, available;
};

/// In bytes, within the limit of the process's control group.
HostMemory host_memory();

}  // namespace lazuli::runtime
