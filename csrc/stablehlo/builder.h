// Builds the functions of a module. While a Function lives it is the thread's current function (the insertion point),
// and every op appends to it, so that lowerings read as formulas.
#pragma once

#include <span>
#include <utility>

#include "stablehlo/module.h"
#include "stablehlo/target.h"

namespace lazuli::hlo {

/// An MLIR region, such as the body of `reduce`: one block with arguments of these types.
struct Region {
  Types arguments;
  std::function<Values(const Values&)> body;
  std::string_view terminator = "stablehlo.return";
};

class Function {
 public:
  explicit Function(const Target& target);
  ~Function();
  Function(Function&&) = delete;

  static Function& current();

  Value add_argument(Type type, std::string attributes = {});
  /// Appends an op. `attributes` is the inside of the attribute dictionary.
  Values emit(std::string_view op, const Values& operands, const Types& results, std::string_view attributes = {},
              const std::vector<Region>& regions = {});
  /// Those of the innermost open block.
  std::span<const Op> ops() const { return blocks_.back().ops; }
  /// The op that was appended last.
  Op& latest() { return blocks_.back().ops.back(); }
  /// Has the module declare a mesh that an attribute names.
  void declare(const Mesh* mesh) { function_.meshes.emplace(mesh->symbol, mesh); }

  /// Ends the function, and drops its dead code.
  Func finish(const Values& results, std::vector<std::string> result_attributes = {});

  /// These two apply to the ops that follow.
  Target target;
  std::string location;

 private:
  Values define(const Types& types);
  /// With the types that the compiler gets.
  Values as_emitted(const Values& values) const;

  Function* outer_;
  Func function_;
  std::vector<Block> blocks_{1};  // The open ones, outermost first.
  int next_id_ = 0;
};

/// That of the current function.
inline Target& target() { return Function::current().target; }

/// Appends an op with one result to the current function.
Value emit(std::string_view op, const Values& operands, const Type& result, std::string_view attributes = {},
           const std::vector<Region>& regions = {});

/// Gives a variable another value for its own lifetime.
template <typename T>
class Override {
 public:
  Override(T& variable, T value) : variable_(variable), old_(std::exchange(variable, std::move(value))) {}
  ~Override() { variable_ = std::move(old_); }
  Override(Override&&) = delete;

 private:
  T& variable_;
  T old_;
};

}  // namespace lazuli::hlo
