// A kernel replaces an instruction's definition in either tier. This header also decides, from the settings,
// which instructions are composites and which kernels are tried for them.
#pragma once

#include <span>

#include "config/settings.h"
#include "graph/ir/signature.h"

namespace lazuli::graph {

/// Takes the address of each visible operand's first element, and of each result that is not None.
using HostFunction = std::function<void(std::span<void* const> operands, std::span<void* const> results)>;

/// How a kernel runs one signature.
struct Replacement {
  /// The visible operands, as offered or with other dense strides.
  std::vector<Geometry> operands{};
  std::vector<std::optional<Geometry>> results{};
  /// What runs: a function in this process, the custom call that XLA knows as `target`, or the StableHLO that another
  /// definition emits: a lowering, or a body that takes the visible operands and then `constants`.
  HostFunction function{};
  std::string target{};
  Definition definition{};
  std::vector<Number> constants{};
  /// Or else the op stays a composite, under this name.
  std::string composite{};
  /// Whether the function is PyTorch's or a user's, and so may throw for bad data.
  bool may_throw = false;
  /// For a function: pairs of a result and the operand that it overwrites, in order. Both have the same strides.
  std::vector<std::pair<size_t, size_t>> overwrites{};
};

class Kernel {
 public:
  virtual ~Kernel() = default;
  /// Called before a compile, or an interpreted call. `offered` are the strides in which the operands can be had
  /// without a copy.
  virtual std::optional<Replacement> accept(const Signature& signature, const std::vector<Geometry>& offered) const = 0;
  /// Whether it is tried where the first operand is the result of `producer`'s own lowering. That is null if unknown.
  virtual bool may_follow(const Signature* /*producer*/) const { return true; }
  /// Whether its replacements are custom calls or StableHLO, which cannot be interpreted.
  virtual bool needs_xla() const { return false; }
  /// The sharding rule, as graph/spmd/splitting.h describes. By default, nothing may be split.
  virtual std::string split(const Signature& /*signature*/) const { return {}; }
};

/// Registers a kernel for schemas separated by spaces, as in "aten::mm aten::mm.dtype". Call it only while the
/// library loads. Returns true, so that it can initialise a static.
bool register_builtin_kernel(const std::string& platform, std::string_view schemas, const KernelPtr& kernel);
/// The platform of kernels that stand in for ATen's on small arrays. XLA never sees them, so that it can fuse the ops.
inline constexpr const char* kInterpreter = "interpreter";
/// The composites that have a kernel, built in or a user's, on the current platform.
std::set<std::string> composites_with_kernels();

/// What the profiler calls a call of a kernel or a fallback.
std::string span_name(const Signature& signature);

bool is_composite(const Settings& settings, const Signature& signature);
/// The kernels to try for this signature on the current platform: the users', newest first, then the built-in one.
std::vector<const Kernel*> kernels_for(const Settings& settings, const Signature& signature,
                                       const Signature* producer = nullptr);
/// Whether one of those is a user's.
bool has_user_kernel(const Settings& settings, const Signature& signature);
/// Whether it or one of its bodies may call a fallback, or a function of the user's.
bool calls_out(const Settings& settings, const Signature& signature);
/// Null for an op that checks its data, and while kernels are verified, so that ATen alone computes their references.
const Kernel* interpreter_kernel_for(const Settings& settings, const Signature& signature);
/// Those that users have registered for exports, newest first.
std::vector<const Kernel*> export_kernels_for(const Settings& settings, const Signature& signature);
/// Equal for settings under which this graph is compiled to the same program.
std::string effect_on(const Settings& settings, const Graph& graph);

}  // namespace lazuli::graph
