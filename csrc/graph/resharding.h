// The steps that say how a datum is spread over the devices. They are recorded only when programs are partitioned.
#pragma once

#include "graph/node.h"

namespace lazuli::graph {

/// That of its buffer, or the one that it was given; null if XLA has yet to choose.
const hlo::Sharding* known_sharding(const DatumPtr& datum);

/// The datum, of this type, after the step. Data that still waits on the host is sent to its devices at once.
DatumPtr reshard(DatumPtr datum, const Type& type, Resharding resharding);
/// The type that it then has.
Type resharded_type(const Type& type, Resharding resharding);

}  // namespace lazuli::graph
