// Sharding annotations, as instructions. They are recorded only when programs are partitioned.
#pragma once

#include "graph/ir/node.h"

namespace lazuli::graph {

/// That of its buffer, or the one that it was given; null if XLA has yet to choose.
const hlo::Sharding* known_sharding(const ArrayPtr& given);

/// The array, of this type, after resharding. Data that is still staged on the host is sent to its devices at once.
ArrayPtr reshard(ArrayPtr array, const Type& type, Resharding resharding);
/// The type that it then has.
Type resharded_type(const Type& type, Resharding resharding);

}  // namespace lazuli::graph
