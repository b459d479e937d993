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
  Emitter(const Settings& settings, Purpose purpose);

  /// Returns the graph's outputs. `offset_of` gives the offset of each step, by default its constant one.
  Slots emit_graph(const Graph& graph, const Slots& inputs,
                   const std::function<lowering::Offset(size_t step)>& offset_of = {});
  /// The result that reports the checks, if there are any.
  std::optional<hlo::Value> check_flags() const;

  hlo::Module module;
  Interface interface;

 private:
  /// `used` says of each result whether anything reads it.
  Slots emit_step(const Signature& signature, const Slots& operands, std::span<const char> used);
  Slots emit_body(const Signature& signature, const Slots& operands);
  Slots emit_composite(const Signature& signature, const Slots& operands);
  bool reports_checks() const { return purpose_ == Purpose::Run && !in_composite_; }

  // In kernel_call.cpp.
  std::optional<Slots> emit_kernel(const Kernel& kernel, const Signature& signature, const Slots& operands);
  static Slots emit_named_call(const std::string& target, const Signature& signature, const Slots& operands);
  static Slots emit_custom_call(const std::string& target, const std::string& attributes, const hlo::Values& operands,
                                const std::vector<std::optional<Geometry>>& results,
                                const std::vector<std::pair<size_t, size_t>>& overwrites = {});
  void verify(const Signature& signature, size_t index, const hlo::Value& actual, const hlo::Value& expected);

  const Settings& settings_;
  Purpose purpose_;
  int depth_ = 0;              // Of nested graphs.
  size_t step_ = 0;            // The step of the outermost graph that is being emitted.
  bool in_composite_ = false;  // A composite has no result for its checks, so its caller repeats the body for them.
  bool repeating_ = false;
  hlo::Values flags_;
  std::map<std::string, size_t> sites_;
};

/// A number as a constant of the current function.
Slot bake(const Number& number);
/// `(f32[2,3], f32[3]) -> f32[2]`
std::string describe_types(const Signature& signature);
/// An attribute in MLIR's syntax.
std::string spell(const Attribute& attribute);

}  // namespace lazuli::graph
