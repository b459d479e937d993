// Builds StableHLO modules as MLIR text. While a Function lives it is the thread's current function (the insertion
// point), and every op appends to it, so that lowerings read as formulas. A Value is an SSA value, valid only in its
// own function.
#pragma once

#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "stablehlo/type.h"

namespace lazuli::hlo {

/// Operands whose types do not fit an op.
struct TypeError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Transposition;

class Value {
 public:
  /// An undefined value, such as a gradient that the output mask leaves out.
  Value() = default;
  Value(int id, Type type) : id_(id), type_(std::move(type)) {}

  bool defined() const { return id_ >= 0; }
  int id() const { return id_; }
  const Type& type() const { return type_; }
  DType dtype() const { return type_.dtype; }
  const Ints& shape() const { return type_.shape; }
  int64_t rank() const { return type_.rank(); }
  int64_t numel() const { return type_.numel(); }
  /// A negative `dim` counts from the end.
  int64_t size(int64_t dim) const { return shape().at(dim < 0 ? dim + rank() : dim); }

  /// How it was made, if that lets transposes sink past the ops that use it. movement.h says why they do.
  std::shared_ptr<const Transposition> transposition;
  bool is_broadcast = false;

 private:
  int id_ = -1;
  Type type_;
};

struct Transposition {
  Value source;
  Ints permutation;
};

using Values = std::vector<Value>;
using Types = std::vector<Type>;

Types types_of(const Values& values);

/// An MLIR region, such as the body of `reduce`: one block with arguments of these types.
struct Region {
  Types arguments;
  std::function<Values(const Values&)> body;
  std::string_view terminator = "stablehlo.return";
};

class Function {
 public:
  Function();
  ~Function();
  Function(Function&&) = delete;

  static Function& current();

  Value add_argument(Type type, std::string attributes = {});
  /// Labels the ops that follow with an MLIR location; empty for none.
  void set_location(std::string location) { location_ = std::move(location); }
  const std::string& location() const { return location_; }

  /// Appends an op in MLIR's generic form. `attributes` is the inside of the attribute dictionary.
  Values emit(std::string_view op, const Values& operands, const Types& results, std::string_view attributes = {},
              const std::vector<Region>& regions = {});
  /// Appends an op in its custom result format. `text` is what follows `%results =`.
  Values emit_text(std::string_view text, const Values& operands, const Types& results);

  /// The function's text, from its argument list on, after dead code elimination.
  std::string finish(const Values& results, const std::vector<std::string>& result_attributes = {}) const;

 private:
  struct Instruction {
    std::string text;
    int first_result, results;
    std::vector<int> uses;
  };
  using Block = std::vector<Instruction>;

  std::string print(const Block& block, std::vector<int>& uses) const;
  std::string print(const Region& region, std::vector<int>& uses);

  Function* outer_;
  std::vector<std::string> arguments_;
  std::vector<Block> blocks_{1};
  std::string location_;
  int next_id_ = 0;
};

class Module {
 public:
  /// Adds a private function, unless an equal one is there already, and returns its symbol, `@` included.
  std::string add_function(std::string_view name, const std::string& definition);
  std::string finish(const std::string& main) const;

 private:
  std::map<std::string, std::string> symbols_;
  std::string text_;
};

/// `%1, %2`
std::string names(const Values& values);
/// `(tensor<f32>, tensor<f32>) -> (tensor<f32>)`
std::string function_type(const Values& operands, const Types& results);

/// Appends an op with one result to the current function.
Value emit(std::string_view op, const Values& operands, const Type& result, std::string_view attributes = {},
           const std::vector<Region>& regions = {});

}  // namespace lazuli::hlo
