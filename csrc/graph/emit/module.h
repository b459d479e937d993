// Turns a graph into a StableHLO module. Each instruction becomes a custom call, a composite, or its definition.
#pragma once

#include <map>

#include "graph/diagnostics/metrics.h"
#include "graph/ir/graph.h"
#include "graph/ir/kernel.h"
#include "runtime/executable.h"

namespace lazuli::graph {

/// Numbers reach a program packed into one vector for each of these dtypes.
inline constexpr std::array kNumberDTypes{DType::Bool, DType::I64, DType::F32, DType::F64, DType::C64, DType::C128};

/// An op that only falls back is printed as a custom call of its name, and cannot be exported. A probe module is never
/// run: Shardy propagates shardings through it, to tell how each kernel's operands will be sharded. An export has a
/// second module, of just its checks.
enum class Purpose : uint8_t { Run, Probe, Print, Export, ExportInlined, Checks };

/// What the executor must know about a module.
struct Interface {
  struct Check {
    using Kind = lowering::Check::Kind;

    std::string message;
    Kind kind;
    size_t instruction = 0;

    std::exception_ptr error(int64_t offending_value) const;
  };
  struct HostCall {
    std::vector<size_t> instructions;
    std::vector<int64_t> byte_offsets;
    HostFunction function;
    /// For the profiler.
    std::string name;
    /// It has one more operand, a bool, and does nothing unless that is true.
    bool is_guarded = false;
    /// It has one more result, a bool, which says whether it has thrown.
    bool is_checked = false;
  };

  /// Waits for a run, given its result at `checks_position`.
  std::vector<Failure> failed_checks(const runtime::Buffer& result) const;

  /// The graph's outputs, then any checks as int64[checks, 2]: whether each failed, and the offending value; then the
  /// token of any collectives. An accelerator's program ends in whether all have passed, for the next run. That may be
  /// donated any output, so this is also what to wait for.
  std::vector<Type> results;
  std::vector<Check> checks;
  /// That of the last result, if there are no checks.
  size_t checks_position = 0;
  /// By the `site` attribute.
  std::vector<HostCall> host_calls;
  /// Positions among the arguments.
  std::vector<int> donated;
  Calls calls;
  runtime::Placement placement;
  runtime::Executable::Options options{};
  /// The calls that kernels make on shards, which the host calls refer to.
  std::vector<SignaturePtr> shard_signatures;
};

/// A kernel's result is right if its largest error is at most `tolerance` times the definition's largest element.
struct Verification {
  Verification(const Signature& signature, size_t result);

  double tolerance;
  Interface::Check check;
};

struct Module {
  hlo::Module stablehlo;
  Interface interface;
};

/// The arguments are the array inputs, then a vector of numbers for each dtype, then for `Graph::follows_checks` a
/// bool. The dynamic offsets end the int64 vector.
Module emit_to_run(const Graph& graph, const std::vector<bool>& dynamic_offsets, const Settings& settings,
                   bool partitioned);

/// A module for people and for export: no checks, donation or platform's kernels, and numbers as constants. The
/// arguments are the inputs that are not numbers, in order.
std::string emit_portable(const Graph& graph, std::span<const ArrayPtr> inputs, const std::vector<Type>& input_types,
                          Purpose purpose);
/// A module with the same arguments, whose one result is the graph's checks, in 32 bits. Its text, and those checks.
std::pair<std::string, std::vector<Interface::Check>> emit_checks(const Graph& graph, std::span<const ArrayPtr> inputs,
                                                                  const std::vector<Type>& input_types);

}  // namespace lazuli::graph
