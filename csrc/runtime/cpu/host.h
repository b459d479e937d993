// The host's memory and processor, which are also the device's on the CPU platform.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

namespace lazuli::runtime {

inline constexpr size_t kHugePage = size_t{2} << 20;

struct HostMemory {
  int64_t total, available;
};

/// In bytes, within the limits of the process and of its control group.
HostMemory host_memory();

/// The bytes that RLIMIT_AS and RLIMIT_DATA still allow. Nothing if neither is set.
std::optional<int64_t> address_space_left();

/// For large memory that is about to be written whole: its first touch then takes a third of the time.
void ask_for_huge_pages(void* start, size_t bytes);

struct MemoryMaps {
  int64_t used, left;
};

/// Linux limits their number, and a compiled program holds three for each of its object files.
MemoryMaps memory_maps();

/// XLA aborts if it cannot start a thread, allocate or map memory while it does these, so they throw beforehand.
void check_room_to_start();
void check_room_to_compile(int64_t module_bytes);

/// Calls `start`, whose new threads inherit SCHED_BATCH, and so preempt no other when they wake. Gloo's socket thread
/// spins while a sender holds the connection's lock, so preempting the sender would cost a whole time slice.
void with_batch_scheduling(const std::function<void()>& start);

int64_t usable_cores();
/// The model, its features and the number of cores that the process may use: what XLA tunes its code for.
std::string describe_processor();

}  // namespace lazuli::runtime
