// Everything that the core asks of Python. The bindings fill this struct in at import, and the core imports no module
// of `torch_xla`. Each callback takes the GIL, so its caller must hold no lock that a thread with the GIL may wait for.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace at {
class Tensor;
}
namespace c10 {
struct IValue;
class OperatorHandle;
}  // namespace c10

namespace lazuli {
namespace graph {
struct Compile;
struct Graph;
struct Trace;
}  // namespace graph

/// All that the PJRT client is created from.
struct ClientConfig {
  std::string platform;  // "CPU", "CUDA", ...
  /// The package's version and the user's XLA_FLAGS, on which the disk cache's entries depend.
  std::string version, xla_flags;
  int64_t cpu_devices = 1;
  bool block_cache = true;
  /// For a platform other than the CPU: its library, and the Python module that registers FFI handlers with it, if any.
  std::string plugin_path, plugin_extension;
  /// Changes with that library, and with the libraries and the driver that it uses.
  std::string plugin_identity;
  /// The PyTorch device that addresses its memory, such as "cpu" or "cuda"; or "none", or "auto".
  std::string aten_device;
  bool has_64_bit_types = true, needs_safeguards = true;
  std::map<std::string, std::variant<bool, int64_t, double, std::string, std::vector<int64_t>>> plugin_options;
  /// This process's place in its job. The rest matters only if `size` is above 1.
  int64_t rank = 0, size = 1, timeout_seconds = 0;
  bool uses_coordinator = true;
  std::string host, coordinator_host, coordinator_address, threads;
};

struct Callbacks {
  /// Called before the first xla storage is made, and before the client starts.
  std::function<void()> first_use;
  /// The platform that the client would have if it started now.
  std::function<std::string()> platform;
  /// Waits for the job's other processes, if there are any.
  std::function<ClientConfig()> client_config;
  /// Puts the cause before the text of an error, if that lies with another process.
  std::function<std::string(const std::string& error)> explain_error;
  /// Waits until all processes are about to run the same program. Returns whether Ctrl-C came meanwhile.
  std::function<bool(size_t program_digest, size_t uploads_digest)> agree_on_program;
  /// Waits until these ranks have all come to their group's first collective.
  std::function<void(const std::vector<int64_t>& group)> meet_group;
  /// This process's index on its host, which is another name for its device.
  std::function<int64_t()> local_rank;
  /// Whether a tensor's subclass, such as DTensor, would call a whole op on the plain tensor that it holds.
  std::function<bool(const at::Tensor& tensor)> passes_whole_ops_on;
  /// Called before the error of a failed op is raised. Removes the gradients and the optimizers' state that it lost.
  std::function<void()> drop_lost_state;
  /// Sees the rows, but for one that is padding, of each sparse embedding whose gradient is being computed.
  std::function<void(const at::Tensor& weight, const at::Tensor& indices, int64_t padding)> note_sparse_rows;
  /// The innermost file and line of the user's code.
  std::function<std::pair<std::string, int>()> user_line;
  std::function<void(const std::string& message)> warn_of_fallback;
  std::function<void(const std::string& device, const std::string& error)> warn_of_failed_self_test;
  /// Runs the op's entry in `torch._decomp` on the stack. False if there is none.
  std::function<bool(const c10::OperatorHandle& op, std::vector<c10::IValue>& stack)> decompose;
  /// With `Settings::watch_runs`, sees each graph before it is compiled or run, and stops it by throwing.
  std::function<void(const graph::Graph& graph, std::string_view cause)> before_run;
  /// Sees each new graph that is interpreted, with the run at which it would be compiled.
  std::function<void(const graph::Trace& trace, std::string_view cause, std::optional<int64_t> due)>
      before_first_interpretation;
  std::function<void(const graph::Compile& compile)> after_compile;
};

inline Callbacks& callbacks() {
  static auto* instance = new Callbacks;
  return *instance;
}

}  // namespace lazuli
