// A capture records a function on placeholder tensors, which have no values, and yields its `graph::Body`.
#pragma once

#include <ATen/SequenceNumber.h>

#include "device/tensor/storage.h"
#include "graph/ir/body.h"

namespace lazuli {

/// The nodes of a function that can fail. Its body keeps them, whether or not its outputs need them.
struct Checks {
  std::vector<graph::NodePtr> nodes;
};

class Capture {
 public:
  explicit Capture(std::string name, graph::Scope::Writes writes = graph::Scope::Writes::ItsOwn)
      : scope_(std::make_shared<graph::Scope>(std::move(name), writes)) {}
  ~Capture() { scope_->checks.clear(); }  // They refer to the scope.
  Capture(Capture&&) = delete;

  const std::string& name() const { return scope_->name; }
  /// The sequence number of the first autograd node that can be inside.
  uint64_t first_autograd_node() const { return first_autograd_node_; }
  bool owns(const ArrayPtr& array) const { return array->scope == scope_; }
  /// A placeholder for a tensor like this one.
  at::Tensor argument(const at::Tensor& like) { return make_argument(scope_, like); }
  /// Between these, all that this thread records is inside the capture. Without them, only what uses its arguments is.
  void enter() { entered_.push_back(std::make_unique<graph::ActiveScope>(scope_)); }
  void leave() { entered_.pop_back(); }
  /// The tensors of a closed capture have leaked if they are used. Returns whether it was open.
  bool set_open(bool open) { return std::exchange(scope_->open, open); }

  /// Those recorded since the last call.
  Checks take_checks() const { return {std::exchange(scope_->checks, {})}; }

  graph::Body body(const Tensors& arguments, const Tensors& outputs, const Checks& checks = {}) const {
    graph::ActiveScope inside(scope_);
    std::vector<ArrayPtr> results;
    for (const at::Tensor& output : outputs) {
      TORCH_CHECK(output.is_xla(), name(), " should return tensors on the xla device, but returned one on ",
                  output.device());
      results.push_back(read(output));
    }
    return {*scope_, hlo::map_vector(arguments, read_storage), results, checks.nodes};
  }

 private:
  graph::ScopePtr scope_;
  uint64_t first_autograd_node_ = at::sequence_number::peek();
  std::vector<std::unique_ptr<graph::ActiveScope>> entered_;
};

}  // namespace lazuli
