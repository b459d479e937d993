// The ops that tell Shardy, XLA's partitioner, how to split a program.
#pragma once

#include "stablehlo/builder.h"
#include "stablehlo/sharding.h"

namespace lazuli::hlo {

/// For an argument or a result of the main function.
std::string sharding_attribute(const Sharding* sharding, int64_t rank);

/// Whether the partitioner will see what this thread emits.
inline thread_local bool partitioning = false;

Value constrain(const Value& x, const Sharding* sharding);
/// Leaves the partitioner free to split only the other dimensions: for ops that it would get wrong.
Value keep_whole(const Value& x, const Ints& dims);
/// From the padded type in which a sharded tensor is stored to its own, and back.
Value without_padding(const Value& stored, const Type& type, const Sharding* sharding);
Value with_padding(const Value& x, const Sharding* sharding);

/// How the devices' values of one result make a whole.
struct Assembly {
  const Sharding* sharding;
  /// The axes along which the values are terms of a sum. Along the rest that `sharding` leaves out, they are equal.
  Ints summed{};
};

/// Runs `body` on each device's shards of the operands. It returns values of the `local_results` types. Sizes divide.
Values per_device(const Mesh* mesh, const Values& operands, const Shardings& shardings, const Types& local_results,
                  const std::vector<Assembly>& assemblies, const std::function<Values(const Values&)>& body);

}  // namespace lazuli::hlo
