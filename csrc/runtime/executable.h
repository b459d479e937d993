// Compiling and running, under the rules of runtime.h.
#pragma once

#include <set>
#include <span>
#include <vector>

#include "config/settings.h"
#include "runtime/runtime.h"
#include "stablehlo/module.h"

namespace lazuli::runtime {

/// Where a program runs: by default, on this process's first device alone.
struct Placement {
  /// Split over all the devices, with results that have these shardings.
  bool partitioned = false;
  hlo::Shardings results{};
  /// Or as a replica among these ranks, each on its first device, with collectives between them.
  hlo::Ints replicas{};
  /// The positions of the arguments and results that are channels last in memory, and so permuted in the module.
  std::set<size_t> channels_last_arguments{}, channels_last_results{};
};

class Executable {
 public:
  /// With a disk cache, it is one of the last three: a hit, a miss, or a miss that could not be stored.
  enum class Origin : uint8_t { Compiled, Loaded, Missed, MissedAndNotStored };

  /// Bytes on each device: the arguments, and what a run allocates beyond them.
  struct Memory {
    int64_t arguments = 0, allocated = 0;
  };

  struct Options {
    bool deterministic;  // Rules out a GPU's atomics and autotuning.
    CompileOptions custom;
  };

  struct Arguments {
    std::vector<BufferPtr> buffers;
    /// Ctrl-C came while the other processes agreed to run, so it takes effect once this one has started too.
    bool interrupted = false;
  };

  /// Adds the safeguards to the module, and compiles it.
  Executable(hlo::Module module, const std::vector<hlo::Type>& results, const Placement& placement = {},
             const Options& options = {});
  ~Executable();
  Executable(Executable&&) = delete;

  /// Does all the waiting that precedes a run: for the buffers to reach their devices, and for the other processes.
  /// It consumes nothing, so a failure or Ctrl-C loses nothing.
  Arguments prepare(std::vector<BufferPtr> buffers) const;
  /// Starts a run, and usually returns before it ends. Donated arguments are consumed even if it throws.
  std::vector<BufferPtr> execute(const Arguments& arguments, std::span<const int> donated) const;
  Memory memory() const;
  Origin origin() const;
  /// The HLO that each device runs.
  std::string text() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Ours, for XLA's GPU compiler.
CompileOptions cuda_options(const Placement& placement = {}, bool deterministic = false);

/// Conversions of a StableHLO module. They do not start the client.
std::string pretty_text(const std::string& stablehlo, bool with_locations = false);
/// With each CHLO op spelled in StableHLO.
std::string portable_text(const std::string& stablehlo);
/// From text or bytecode, for the current platform. Its ops lose their locations.
hlo::Module read_module(const std::string& stablehlo);
std::string hlo_text(const std::string& stablehlo);
std::string portable_bytecode(const std::string& stablehlo);
/// The sharding that Shardy gives each result of `main`; none at all if it gives none to any.
hlo::Shardings propagate_shardings(const std::string& stablehlo);

/// Makes an `XLA_FFI_Handler*` the custom call `target` on the current platform, the CPU or CUDA.
void register_ffi_handler(const std::string& target, void* handler);

}  // namespace lazuli::runtime
