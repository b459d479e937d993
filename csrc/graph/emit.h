// Turns a graph into a StableHLO module. Each step becomes a kernel's custom call, a composite, or its bare body.
#pragma once

#include <map>

#include "graph/graph.h"
#include "graph/metrics.h"
#include "graph/settings.h"
#include "runtime/executable.h"

namespace lazuli::graph {

/// Numbers reach a program packed into one vector for each of these dtypes.
inline constexpr std::array kNumberDTypes{DType::Bool, DType::I64, DType::F32, DType::F64, DType::C64, DType::C128};

/// An op that only falls back is printed as a custom call of its name, and cannot be exported. A probe is never run:
/// it asks Shardy how the values of a partitioned program will be sharded.
enum class Purpose : uint8_t { Run, Probe, Print, Export, ExportInlined };

/// What the executor must know about a module.
struct Interface {
  struct Check {
    /// A kernel's mismatch has a double's bits as its culprit.
    enum class Kind : uint8_t { Index, Mismatch, Other };
    size_t step;
    std::string message;
    Kind kind;
  };
  struct HostCall {
    std::vector<size_t> steps;
    std::vector<int64_t> byte_offsets;
    HostFunction function;
    /// For the profiler.
    std::string name;
  };

  /// The graph's outputs. If there are checks, an int64[checks, 2] follows: whether each failed, and the culprit.
  std::vector<Type> results;
  std::vector<Check> checks;
  /// By the `site` attribute.
  std::vector<HostCall> host_calls;
  /// Positions among the arguments.
  std::vector<int> donated;
  Calls calls;
  runtime::Placement placement;
  /// The calls that kernels make on shards, which the host calls refer to.
  std::vector<SignaturePtr> shard_signatures;
};

struct Module {
  std::string text;
  Interface interface;
};

/// The arguments are the array inputs, then each pack of numbers that is not empty. The int64 pack ends with the
/// offsets of the steps that are `moving`.
Module emit_to_run(const Trace& trace, const std::vector<bool>& moving, const Settings& settings, bool partitioned);

/// A module for people and for export: no kernels, checks or donation, and numbers as constants. The arguments are
/// the inputs that are not numbers, in order.
std::string emit_portable(const Trace& trace, const std::vector<Type>& input_types, Purpose purpose);
/// The types of a graph's inputs, of which some may be nothing but outputs.
std::vector<Type> input_types(const Graph& graph, const std::vector<Type>& output_types);

/// The trace as ATen ops, one to a line.
std::string describe(const Trace& trace);

}  // namespace lazuli::graph
