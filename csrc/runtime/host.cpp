#include "runtime/host.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <string>

namespace lazuli::runtime {
namespace {

// The number after the word `key` in a file, or its first word if there is no key.
std::optional<int64_t> read_number(const char* path, std::string_view key = {}) {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) continue;
  int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

}  // namespace

HostMemory host_memory() {
  int64_t total = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  int64_t available = total;
  if (auto kilobytes = read_number("/proc/meminfo", "MemAvailable:")) {
    available = 1024 * (*kilobytes + read_number("/proc/meminfo", "SwapFree:").value_or(0));
  }
  if (auto limit = read_number("/sys/fs/cgroup/memory.max")) {
    total = std::min(total, *limit);
    available = std::min(available, *limit - read_number("/sys/fs/cgroup/memory.stat", "anon").value_or(0));
  }
  return {total, available};
}

std::string describe_processor() {
  cpu_set_t cores;
  std::string description = std::to_string(sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 0);
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line) && !line.empty();) {  // The first core's.
    for (const char* field : {"vendor_id", "cpu family", "model", "flags", "Features", "CPU implementer", "CPU part"}) {
      if (line.starts_with(field)) description += '\n' + line;
    }
  }
  return description;
}

}  // namespace lazuli::runtime
