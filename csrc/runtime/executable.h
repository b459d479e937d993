// Compiling and running, under the rules of runtime.h.
#pragma once

#include <span>
#include <vector>

#include "runtime/runtime.h"

namespace lazuli::runtime {

class Executable {
 public:
  /// The last three say what came of a look into the disk cache.
  enum class Origin : uint8_t { Compiled, Loaded, Missed, MissedAndNotStored };

  Executable(const std::string& stablehlo, const std::vector<hlo::Type>& results);
  ~Executable();
  Executable(const Executable&) = delete;
  Executable& operator=(const Executable&) = delete;

  /// Starts a run, and usually returns before it ends. Donated arguments are consumed even if it throws.
  std::vector<BufferPtr> execute(std::span<const BufferPtr> arguments, std::span<const int> donated) const;
  /// What a run allocates beyond its arguments.
  int64_t bytes_needed() const;
  Origin origin() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Conversions of a StableHLO module. They do not start the client.
std::string pretty_text(const std::string& stablehlo);
std::string hlo_text(const std::string& stablehlo);
std::string portable_bytecode(const std::string& stablehlo);

/// Makes an `XLA_FFI_Handler*` the custom call `target` on the CPU platform.
void register_ffi_handler(const std::string& target, void* handler);

}  // namespace lazuli::runtime
