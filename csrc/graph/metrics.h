// Counters and timers, by name, for `torch_xla.debug.metrics`.
#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <map>
#include <string>

namespace lazuli::graph {

void count(const std::string& counter, int64_t amount = 1);

/// How often composites were called: by name, types, and whether a kernel ran in place of the decomposition.
using Calls = std::map<std::tuple<std::string, std::string, bool>, int64_t>;
/// Also adds to the counters "Kernel::NAME" and "Composite::NAME".
void count(const Calls& calls);
/// All so far.
Calls composite_calls();

struct Metric {
  int64_t count = 0;
  int64_t total_nanoseconds = 0;
  /// The latest ones: seconds since the epoch, and nanoseconds taken.
  std::deque<std::pair<double, int64_t>> samples;
};

/// Adds its lifetime to a metric.
class Timer {
 public:
  explicit Timer(const char* metric) : metric_(metric) {}
  ~Timer();
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;

 private:
  const char* metric_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

std::map<std::string, int64_t> counters();
std::map<std::string, Metric> metrics();
void clear_counters();
void clear_metrics();

}  // namespace lazuli::graph
