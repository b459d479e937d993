// At a host read, small integer and boolean work runs on the host, op by op, and not as part of a graph. Loops such
// as text generation grow their token ids and masks at every turn, and would otherwise compile for every length.
#pragma once

#include <span>

#include "graph/node.h"

namespace lazuli::graph {

/// Computes a node, on dense row-major arrays, or throws. The device layer sets it.
extern void (*evaluate_on_host)(const Signature& signature, int64_t offset, std::span<void* const> operands,
                                std::span<void* const> results);

/// Computes the small work that `data` need and whose operands are ready. Returns the other nodes that they need, apart
/// from the small ones, which can follow. It needs the executor's turn, with nothing in flight.
std::vector<NodePtr> do_small_work(std::span<const DatumPtr> data);

}  // namespace lazuli::graph
