#include "runtime/cpu/host.h"

#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <iterator>

namespace lazuli::runtime {
namespace {

// The number after the word `key` in a file, or its first word if there is no key.
std::optional<int64_t> read_number(const char* path, std::string_view key = {}) {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) continue;
  int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

int64_t stack_bytes(int64_t threads) {
  pthread_attr_t attributes;
  size_t stack = 0;
  pthread_getattr_default_np(&attributes);
  pthread_attr_getstacksize(&attributes, &stack);
  pthread_attr_destroy(&attributes);
  return threads * static_cast<int64_t>(stack);
}

void check_address_space(const char* doing, int64_t needed) {
  std::optional<int64_t> left = address_space_left();
  TORCH_CHECK_WITH(OutOfMemoryError, !left || *left >= needed, "the xla device is out of memory: XLA needs up to ",
                   needed >> 20, " MiB of address space to ", doing,
                   ", and RLIMIT_AS (ulimit -v) or RLIMIT_DATA leaves ", *left >> 20, " MiB");
}

}  // namespace

int64_t usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 0;
}

std::optional<int64_t> address_space_left() {
  std::optional<int64_t> left;
  for (auto [resource, field] : {std::pair(RLIMIT_AS, "VmSize:"), std::pair(RLIMIT_DATA, "VmData:")}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) != 0 || limit.rlim_cur > rlim_t{INT64_MAX}) continue;
    int64_t rest = static_cast<int64_t>(limit.rlim_cur) - 1024 * read_number("/proc/self/status", field).value_or(0);
    left = std::clamp<int64_t>(rest, 0, left.value_or(INT64_MAX));
  }
  return left;
}

void ask_for_huge_pages(void* start, size_t bytes) {
  size_t before = -reinterpret_cast<uintptr_t>(start) % kHugePage;
  if (bytes >= 2 * kHugePage)
    madvise(static_cast<char*>(start) + before, (bytes - before) / kHugePage * kHugePage, MADV_HUGEPAGE);
}

MemoryMaps memory_maps() {
  std::ifstream maps("/proc/self/maps");
  int64_t used = std::count(std::istreambuf_iterator<char>(maps), {}, '\n');
  return {used, read_number("/proc/sys/vm/max_map_count").value_or(INT32_MAX) - used};
}

void check_room_to_start() {
  constexpr int64_t kArenas = int64_t{256} << 20;  // Which glibc takes for the new threads, as long as it can.
  check_address_space("start", stack_bytes(8 + 2 * usable_cores()) + kArenas);
}

void check_room_to_compile(int64_t module_bytes) {
  constexpr int64_t kLeastBytes = int64_t{32} << 20;
  constexpr int64_t kBytesForEachByte = 256;
  check_address_space("compile a graph",
                      stack_bytes(1 + usable_cores()) + kLeastBytes + kBytesForEachByte * module_bytes);
}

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
  return {total, std::min(available, address_space_left().value_or(available))};
}

void with_batch_scheduling(const std::function<void()>& start) {
  sched_param none{};
  // A sandbox may refuse, which only costs time.
  if (sched_getscheduler(0) != SCHED_OTHER || sched_setscheduler(0, SCHED_BATCH, &none) != 0) return start();
  auto restore = c10::make_scope_exit([&] { sched_setscheduler(0, SCHED_OTHER, &none); });
  start();
}

std::string describe_processor() {
  std::string description = std::to_string(usable_cores());
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line) && !line.empty();) {  // The first core's.
    for (const char* field : {"vendor_id", "cpu family", "model", "flags", "Features", "CPU implementer", "CPU part"}) {
      if (line.starts_with(field)) description += '\n' + line;
    }
  }
  return description;
}

}  // namespace lazuli::runtime
