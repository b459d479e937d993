// Ops of the `sdy` dialect, which tell Shardy, XLA's SPMD partitioner, how to shard a program.
#pragma once

#include "stablehlo/builder.h"
#include "stablehlo/sharding.h"

namespace lazuli::hlo {

/// The `sdy.sharding` attribute of an argument or a result of the main function.
std::string sharding_attribute(const Sharding* sharding, int64_t rank);

Value constrain(const Value& x, const Sharding* sharding);
/// Forces `dims` to be replicated and leaves the others open. A workaround for ops that the partitioner miscompiles.
Value replicate_dims(const Value& x, const Ints& dims);
/// Convert from the padded type in which an unevenly sharded tensor is stored to its logical type, and back.
Value without_padding(const Value& stored, const Type& type, const Sharding* sharding);
Value with_padding(const Value& x, const Sharding* sharding);

/// How the per-device values of one result of `manual_computation` make up the global tensor.
struct ResultSharding {
  const Sharding* sharding;
  /// The mesh axes along which the values are partial sums. Along others that `sharding` omits, they are equal.
  Ints summed{};
};

/// An `sdy.manual_computation`, like JAX's shard_map: runs `body` on each device's shards of the operands, which must
/// be sharded evenly. `body` returns values of the `local_results` types.
Values manual_computation(const Mesh* mesh, const Values& operands, const Shardings& shardings,
                          const Types& local_results, const std::vector<ResultSharding>& assemblies,
                          const std::function<Values(const Values&)>& body);

}  // namespace lazuli::hlo
