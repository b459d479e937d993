// The lazy graph. A LazyArray is immutable, and is pending (a result of a node), computed (a device buffer), or
// poisoned (lost to a failure). Tensors own arrays, a pending array owns its node, and a node owns its operands. So
// dead code is freed at once, unless it can fail, and an array's reference count tells whether anything outside a graph
// still uses it.
//
// `state_mutex` guards each array's state. It is a leaf lock: nothing waits, or takes the GIL, while holding it.
#pragma once

#include <c10/util/SmallVector.h>

#include <exception>
#include <mutex>

#include "graph/ir/signature.h"
#include "runtime/runtime.h"

namespace lazuli::graph {

struct Node;
struct Storage;
using NodePtr = std::shared_ptr<Node>;

/// A line of the user's code.
struct Source {
  std::string file;
  int line = 0;
  std::string prefix{};  // Of the op's name in the HLO.
};
using SourcePtr = std::shared_ptr<const Source>;

/// The nodes that a capture records. Its arrays describe a body, and are never run by themselves.
struct Scope {
  /// Which storages the ops inside may write.
  enum class Writes : uint8_t { ItsOwn, Anything };

  Scope(std::string name, Writes writes);

  std::string name;
  Writes writes;
  uint64_t start;  // The sequence number of the first node that can be inside.
  bool open = true;
  /// The nodes that can fail, until a body takes them.
  std::vector<NodePtr> checks{};
};
using ScopePtr = std::shared_ptr<Scope>;

/// Puts all that this thread records into a scope, for its lifetime.
class ActiveScope {
 public:
  explicit ActiveScope(ScopePtr scope);
  ~ActiveScope();
  ActiveScope(ActiveScope&&) = delete;

  /// Null outside any.
  static const ScopePtr& current();

 private:
  ScopePtr outer_;
};

/// Scratch space for one traversal of the graph.
struct Visit {
  uint64_t walk = 0;
  int id = 0;
  int uses = 0;
};

struct LazyArray {
  std::shared_ptr<Node> node;
  runtime::BufferPtr buffer;
  std::exception_ptr poison;
  std::unique_ptr<const Number> number;
  bool is_random_key = false;
  /// Among the results of its node, and then among the outputs of the compiled run that has this number, if any.
  int result_index = 0;
  uint64_t run = 0;
  ScopePtr scope;
  Visit visit;
};
using ArrayPtr = std::shared_ptr<LazyArray>;
using Arrays = c10::SmallVector<ArrayPtr, 3>;

/// A result of a node that became a storage's content, in place of an operand.
struct Write {
  int result, operand;
  uint64_t created_at;  // The storage's.
  std::weak_ptr<Storage> storage;
};

struct Node {
  Node() = default;
  ~Node();  // Frees a chain of any length without recursion.
  Node(Node&&) = delete;

  // These three need `state_mutex`.
  std::exception_ptr poisoned_operand() const;
  /// Whether it has a result that is pending, or awaits its check.
  bool must_run() const;
  /// Poisons the results that are pending, so that it never runs.
  void lose(const std::exception_ptr& poison);

  SignaturePtr signature;
  Arrays operands;
  c10::SmallVector<std::weak_ptr<LazyArray>, 1> results;
  int64_t offset = 0;  // Of a strided read or write.
  uint64_t sequence = 0;
  uint64_t thread = 0;  // That recorded it, and so gets the error if it fails.
  SourcePtr source;
  Visit visit;
  c10::SmallVector<Write, 1> writes;
  /// It can fail, and so is kept until it has run, even if nothing refers to its results.
  bool awaits_check = false;
  /// A backward pass recorded it. Its results are then no gradients if an op before it has failed.
  bool differentiates = false;
};

std::mutex& state_mutex();
/// The sequence number that the next node will get.
uint64_t next_sequence_number();
/// Identifies this thread. Autograd's threads stand for the one that recorded the op that they are differentiating.
uint64_t user_thread();

ArrayPtr make_number(Number number);
ArrayPtr make_random_key(int64_t key);
ArrayPtr make_array(runtime::BufferPtr buffer);
/// An argument of a body.
ArrayPtr make_placeholder(ScopePtr scope);

/// Records a node. Returns its results, with null for None. Throws if an operand is known to be lost.
Arrays record(SignaturePtr signature, Arrays operands, int64_t offset = 0);

/// Hands over the nodes recorded outside any scope since the last call, oldest first. Needs `state_mutex`.
std::vector<NodePtr> take_pending();
/// The same, and keeps them.
std::vector<NodePtr> peek_pending();
/// Those, and the nodes that were handed over and are still alive: a launch that has not started, or has failed to.
std::vector<NodePtr> nodes_not_run();
/// Frees what is left of those that have run.
void forget_handed_over();
/// The nodes that await their checks, oldest first. These two need `state_mutex`.
const std::vector<NodePtr>& pending_checks();
/// Lets go of these, and of those that have been lost.
void settle_checks(std::span<const NodePtr> nodes = {});
bool anything_pending();

/// Whether so much is pending that it should be launched before `next` is recorded. In a loop that never syncs, this is
/// true at the same op of an iteration each time, so that the graphs are equal and compile once.
bool should_launch_before(const Signature& next);
/// Counts memory that pending nodes may be keeping alive.
void count_upload(int64_t bytes);

}  // namespace lazuli::graph
