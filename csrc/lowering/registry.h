// The registry of lowerings: the interface that the graph uses. To write a lowering, include lowering.h instead.
#pragma once

#include <optional>
#include <variant>

#include "stablehlo/builder.h"

namespace lazuli::lowering {

using hlo::DType;
using hlo::Ints;
using hlo::Type;
using hlo::Value;
using hlo::Values;

/// An argument that is a constant of the program. `monostate` is None; ATen's lists of bools are `Ints`.
using Attribute = std::variant<std::monostate, bool, int64_t, double, std::string, Ints, std::vector<double>, DType,
                               std::vector<bool>, std::vector<std::string>>;
using Argument = std::variant<Attribute, Value, Values>;

/// A run-time assertion, such as a bounds check, that XLA would not make by itself.
struct Check {
  enum class Kind : uint8_t {
    Index,      // Raises IndexError.
    Other,      // Raises RuntimeError, as those below do unless they say otherwise.
    LinAlg,     // Raises LinAlgError.
    Assertion,  // Its message is the user's text.
    Mismatch,   // A kernel failed verification. The offending value is a float's bits.
    HostCall    // It reports its own error.
  };

  Value failed;           // A bool scalar.
  Value offending_value;  // An int64 scalar that replaces `{}` in the message.
  std::string message;
  Kind kind;
};

/// One call of an op, as its lowering sees it.
struct LoweringCall {
  std::vector<Argument> arguments;           // As in the schema.
  std::vector<std::optional<Type>> results;  // Lists flattened; empty where the op returns None.
  DType promoted = DType::F32;
  std::function<Value()> random_key;
  std::vector<size_t> constants;  // Filled by `run`: the positions where it made a Value of an attribute.
  std::vector<Check> checks;      // Filled by `run`.
  Ints replicas;                  // Filled by `run`, for a collective.
  /// What a collective must start after. `run` leaves a bool scalar here, which is known once it has ended.
  Values after;
};

/// Thrown by a lowering that does not cover a call. The op then decomposes or falls back.
struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

enum class Family : uint8_t { Plain, Pointwise, Comparison };

struct Lowering {
  std::function<Values(const LoweringCall&)> function;
  /// For each leading argument, whether the function takes it as a Value: a number there is a run-time input.
  std::vector<bool> takes_value;
  Family family = Family::Plain;
};

/// `names` are separated by spaces, as in "add.Tensor add.Scalar"; the namespace is `aten` unless given.
bool add(std::string_view names, const Lowering& lowering);
/// `name` is qualified, as in "aten::add.Tensor". Null if the op has no lowering.
const Lowering* find(const std::string& name);

/// Element n of a draw, in row-major order, is the (n + 1)th output of SplitMix64 seeded with the key.
inline constexpr uint64_t kRandomIncrement = 0x9E3779B97F4A7C15;
constexpr uint64_t random_bits_at(uint64_t key, uint64_t n) {
  uint64_t z = key + (n + 1) * kRandomIncrement;
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EB;
  return z ^ (z >> 31);
}
/// Whether each element that this random op draws depends only on those bits, and on the same element of its operands.
bool draws_elementwise(const std::string& op);

/// Emits the call into the current function, and verifies that the results have the types in `call.results`.
Values run(const Lowering& lowering, LoweringCall& call);

}  // namespace lazuli::lowering
