// The one home of the core's settings. Python parses the environment and calls `change_settings`; the core only reads.
// A `Settings` is an immutable snapshot, so a compile sees one consistent state while other threads change it.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <variant>
#include <vector>

namespace lazuli {
namespace graph {
class Kernel;
}

/// A kernel that a user has registered for a composite's name.
struct UserKernel {
  uint64_t id;  // Never reused, unlike the kernel's address.
  std::string composite, platform;
  std::shared_ptr<const graph::Kernel> kernel;
};

/// Options for the platform's compiler, by name.
using CompileOptions = std::map<std::string, std::variant<bool, int64_t, double, std::string>>;

enum class CompilePolicy : uint8_t { Auto, Always, Never };

struct Settings {
  /// Equal for snapshots that agree on the settings that change compiled programs, which are the next seven.
  uint64_t generation = 0;

  /// The composite list: short names, such as "gelu", each of which covers its backward op too.
  std::set<std::string, std::less<>> composites;
  bool all_composites = false;
  std::vector<UserKernel> kernels;  // Oldest first.
  bool builtin_kernels = true;
  /// Run each kernel beside its decomposition, and fail on a difference.
  bool verify_kernels = false;
  std::string matmul_precision = "default";  // For accelerators: "default", "high" or "highest".
  CompileOptions compile_options;            // The user's, which win over ours.

  CompilePolicy compile_policy = CompilePolicy::Auto;
  bool compile_requested = false;  // Inside `torch_xla.compile`.
  bool eager = false;              // Run each op as soon as it is recorded.
  bool verify_replay = false;      // Run a replayed step's code again, and fail if it records anything else.
  bool strict = false;             // Make a fallback to the CPU an error.
  /// Run each program on all the devices, and not on this process's first alone.
  bool spmd = false;
  bool source_locations = false;  // Have each node remember the user's source line.
  bool constant_numbers = false;  // Compile Python's numbers into programs, so that each new value recompiles.
  bool watch_runs = false;        // Call `Callbacks::before_run`.
  size_t max_cached_programs = 512;
  std::string disk_cache_folder;  // Empty for no disk cache.
  bool disk_cache_read_only = false;
  int64_t disk_cache_bytes = 0;
};

std::shared_ptr<const Settings> settings();
/// `change` edits a copy, with no lock held. It is called again if another thread changed the settings meanwhile.
void change_settings(const std::function<void(Settings&)>& change);

}  // namespace lazuli
