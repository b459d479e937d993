// Emits the steps of a graph into the current function. The module's arguments and results are emit.cpp's business.
#pragma once

#include "graph/emit.h"

namespace lazuli::graph {

/// A value, with what else is known about it.
struct Slot {
  /// Where a view's elements lie. A kernel can read them there, without a copy.
  struct Origin {
    hlo::Value storage;
    Geometry layout, view;
    int64_t offset;
  };

  hlo::Value value;
  /// In a portable module, a number's value.
  std::optional<Number> number{};
  std::optional<Origin> origin{};
};
using Slots = std::vector<Slot>;

class Emitter {
 public:
  Emitter(const Settings& settings, bool portable);

  /// Returns the graph's outputs. `offset_of` gives the offset of each step, by default its constant one.
  Slots emit_graph(const Graph& graph, const Slots& inputs,
                   const std::function<lowering::Offset(size_t step)>& offset_of = {});
  /// The result that reports the checks, if there are any.
  std::optional<hlo::Value> check_flags() const;

  hlo::Module module;
  Interface interface;

 private:
  Slots emit_step(const Signature& signature, const Slots& operands, const lowering::Offset& offset);
  Slots emit_body(const Signature& signature, const Slots& operands);
  Slots emit_composite(const Signature& signature, const Slots& operands);
  std::optional<Slots> emit_kernel(const Kernel& kernel, const Signature& signature, const Slots& operands);
  void count_call(const char* kind, const Signature& signature);

  const Settings& settings_;
  bool portable_;
  int depth_ = 0;              // Of nested graphs.
  size_t step_ = 0;            // The step of the outermost graph that is being emitted.
  bool in_composite_ = false;  // A composite has no result for its checks, so its caller repeats them.
  bool only_for_checks_ = false;
  hlo::Values flags_;
  std::map<std::string, size_t> sites_;
};

/// A number as a constant of the current function.
Slot bake(const Number& number);
/// An attribute in MLIR's syntax.
std::string spell(const Attribute& attribute);

}  // namespace lazuli::graph
