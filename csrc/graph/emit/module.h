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
/// run: Shardy propagates shardings through it, to tell how each kernel's operands will be sharded.
enum class Purpose : uint8_t { Run, Probe, Print, Export, ExportInlined };

/// What the executor must know about a module.
struct Interface {
  struct Check {
    /// For Mismatch, a kernel that fails verification, the offending value is a float's bits.
    enum class Kind : uint8_t { Index, Mismatch, Other };
    size_t instruction;
    std::string message;
    Kind kind;

    std::exception_ptr error(int64_t offending_value) const;
  };
  struct HostCall {
    std::vector<size_t> instructions;
    std::vector<int64_t> byte_offsets;
    HostFunction function;
    /// For the profiler.
    std::string name;
  };

  /// Waits for a run, given its last result.
  std::vector<Failure> failed_checks(const runtime::Buffer& last_result) const;

  /// The graph's outputs, then any checks as int64[checks, 2]: whether each failed, and the offending value. Without
  /// checks, an accelerator's program ends in a scalar to wait for, since the next run may be donated any output.
  std::vector<Type> results;
  std::vector<Check> checks;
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

/// The arguments are the array inputs, then a vector of numbers for each dtype. The dynamic offsets end the int64 one.
Module emit_to_run(const Graph& graph, const std::vector<bool>& dynamic_offsets, const Settings& settings,
                   bool partitioned);

/// A module for people and for export: no checks, donation or platform's kernels, and numbers as constants. The
/// arguments are the inputs that are not numbers, in order.
std::string emit_portable(const Graph& graph, std::span<const ArrayPtr> inputs, const std::vector<Type>& input_types,
                          Purpose purpose);

}  // namespace lazuli::graph
