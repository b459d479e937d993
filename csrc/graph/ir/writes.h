// Writes to storages, and how they are taken back. In eager an op that raises stops its thread, so no later write
// happens. Here the thread goes on recording until it gets the error, so each write remembers the value that it
// replaces: it is a node with that value among its operands.
//
// A write that is launched with the failing op, or is queued behind it, has a *guard*, and gives the old value if the
// op has failed. A write that is still pending when the failure is found is undone on the host.
#pragma once

#include "graph/ir/graph.h"

namespace lazuli::graph {

struct Content {
  ArrayPtr array;                          // Null until the first write.
  std::shared_ptr<const Geometry> layout;  // Dense, and covers the storage. It may be null while `array` is.
  bool untyped = false;                    // Uploaded as bytes, and not yet used as anything else.
};

/// What a tensor's storage points at.
struct Storage {
  Content content;  // Guarded by `state_mutex`.
  uint64_t created_at = next_sequence_number();
  std::shared_ptr<Storage> self{};  // The tensor's reference.
};

/// Whether a write of `value` over `old` may have to be taken back. Throws if it would lose the storage.
bool may_be_undone(const Storage& storage, const ArrayPtr& old, const ArrayPtr& value);
/// Marks the node of `value` as a write. False unless it has the storage's `old` array as an operand.
bool mark_write(const Storage& storage, const ArrayPtr& old, const ArrayPtr& value);
/// An assignment is the write of a value that was not computed from the old one. It takes both, and gives the second.
bool is_assignment(const Signature& signature);
/// Looks through assignments. Needs `state_mutex`.
const ArrayPtr& assigned_value(const ArrayPtr& array);

/// Gives a guard to each write that an earlier op of the trace could stop. If runs overlap, and the trace has checks,
/// as the run before it then has in a loop, that run can stop its writes too.
void guard_writes(Trace& trace);

/// Whether a run that has not been waited for can still fail.
void set_checks_in_flight(bool any);

// These need `state_mutex`.

/// Between these two, the thread has an error that it has not been given.
void stop_thread(uint64_t thread);
void resume_thread(uint64_t thread);
bool is_stopped(uint64_t thread);
/// Takes back the pending writes that the thread has recorded from this sequence number on, to storages that existed
/// then. Poisons their results, those of its pending checks and backward passes, and all that depends on a poisoned
/// array. Returns whether there were such writes.
bool undo_since(uint64_t thread, uint64_t sequence, const std::exception_ptr& poison);

}  // namespace lazuli::graph
