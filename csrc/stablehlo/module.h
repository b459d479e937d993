// A StableHLO module as data. The builder makes it, passes and questions work on it, and it becomes text only for XLA.
// Its types are those that the compiler gets. An op's attributes are already in MLIR's syntax, and nothing reads them:
// what a pass must know is a field.
#pragma once

#include <map>
#include <string>

#include "stablehlo/sharding.h"
#include "stablehlo/value.h"

namespace lazuli::hlo {

struct Op;

struct Block {
  /// Calls `visit` for each op, those inside regions included.
  void walk(const std::function<void(const Op&)>& visit) const;
  /// Whether it has an op whose name starts so, at any depth.
  bool has(std::string_view prefix) const;
  /// No value of it has this id, or a greater one.
  int unused_id() const;

  Values arguments;
  std::vector<Op> ops;
  Values results;
  std::string terminator = "func.return";
};

struct Op {
  std::string name;
  Values operands{}, results{};
  /// The inside of the attribute dictionary.
  std::string attributes{};
  /// Each has one block.
  std::vector<Block> regions{};
  /// An MLIR location; empty for none.
  std::string location{};
  /// For a `dot_general`: how many terms each of its sums has.
  int64_t terms = 0;
  bool needs_safeguards = true;
};

/// The meshes that attributes name, by their symbols.
using Meshes = std::map<std::string, const Mesh*>;

/// A `func.func`.
struct Func {
  Block body{};
  /// The insides of their attribute dictionaries. Either list may be short.
  std::vector<std::string> argument_attributes{}, result_attributes{};
  Meshes meshes{};
  /// With its `@`.
  std::string symbol = "@main";
};

class Module {
 public:
  /// Adds a private function, unless an equal one is there already, and returns its symbol.
  std::string add_function(std::string_view name, Func function);
  bool has(std::string_view prefix) const;
  /// With its ops in MLIR's generic form.
  std::string text() const;

  Func main;
  /// The private ones.
  std::vector<Func> functions;

 private:
  std::map<std::string, std::string> symbols_;
};

}  // namespace lazuli::hlo
