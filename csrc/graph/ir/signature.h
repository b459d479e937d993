// A signature is an op with everything about a call that the compiled program depends on: the constants, the types
// of operands and results, and the definition. It is immutable, made once, and shared by all equal calls.
#pragma once

#include <complex>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "lowering/registry.h"
#include "lowering/strided.h"
#include "stablehlo/sharding.h"

namespace lazuli::graph {

using hlo::DType;
using hlo::Type;
using lowering::Attribute;
using lowering::Geometry;

struct AtenCall;
struct Graph;
class Kernel;
using GraphPtr = std::shared_ptr<const Graph>;
using KernelPtr = std::shared_ptr<const Kernel>;

template <typename T>
void append(std::string& bytes, T value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

/// A scalar that reaches the program at run time: bool, int64, float32, float64 or complex.
struct Number {
  DType dtype = DType::I64;
  int64_t integer = 0;
  std::complex<double> real{};

  /// As an element of its dtype.
  void append_to(std::string& bytes) const;
};

struct Argument {
  enum class Kind : uint8_t { Constant, Number, Tensor, TensorList };

  std::string name;
  Kind kind = Kind::Constant;
  Attribute constant{};
  /// Positions among the signature's operands; -1 for None.
  std::vector<int> operands{};
};

/// An instruction that changes a value's sharding. A local value is one device's shard, in manual sharding.
struct Resharding {
  /// SumToGlobal all-reduces over the devices that hold the same shard.
  enum class Kind : uint8_t { Constrain, ToLocal, ToGlobal, SumToGlobal };

  Kind kind;
  const hlo::Sharding* sharding;
};

/// A strided read or write of a view. The first operand is the storage, and a write has the new elements as its second.
struct View : Geometry {};

/// A branch or a loop. Each body takes the visible operands, or a loop's current ones, then its own run of the trailing
/// operands. In a loop, each random key among those is folded with the iteration.
struct ControlFlow {
  enum class Kind : uint8_t {
    Cond,   // The first operand chooses the first body, or else the second.
    While,  // The bodies are the condition and the step. The last result counts the iterations.
    Scan    // The first operands and results are the carry. The body takes and gives a row of each of the others.
  };

  Kind kind;
  std::vector<GraphPtr> bodies{};
  // For a scan.
  size_t carried = 0;
  int64_t length = 0;
  bool reverse = false;
  int64_t first = 0;  // The iteration of its first row, if it is a part of a longer loop.
};

/// How an op is computed: by its lowering, by its decomposition into other instructions, by a fallback kernel on the
/// CPU, or as one of the backend's own instructions.
using Definition =
    std::variant<std::monostate, const lowering::Lowering*, GraphPtr, KernelPtr, View, Resharding, ControlFlow>;

uint64_t new_signature_id();

/// The attribute of a user's backward composite that says which of its results are wanted.
inline constexpr std::string_view kWantedGradients = "needs_input_grad";

struct Signature {
  /// The definition if it is a `T`, and otherwise null.
  template <typename T>
  const T* get() const {
    return std::get_if<T>(&definition);
  }

  /// The graphs that its definition has.
  std::span<const GraphPtr> bodies() const {
    if (const auto* flow = get<ControlFlow>()) return flow->bodies;
    return {get<GraphPtr>(), get<GraphPtr>() != nullptr ? size_t{1} : 0};
  }

  /// Whether its lowering takes random keys.
  bool draws() const { return get<const lowering::Lowering*>() != nullptr && operands.size() > visible_operands; }

  /// Shared only by signatures that compile alike, so it stands for the whole signature in a cache key.
  uint64_t id = new_signature_id();
  /// Keeps an id that other signatures may share from being forgotten.
  std::shared_ptr<const uint64_t> shared_id;
  /// "aten::sum", and with its overload, "aten::sum.dim_IntList".
  std::string op, schema;
  /// "composite.gelu"; empty for the backend's own instructions, such as reading a view.
  std::string composite;
  int64_t version = 1;
  /// A user's composite, which does not depend on the composite list.
  bool always_composite = false;
  /// Its attributes have the types that vendors' compilers match: a float is `f32`, and a list of numbers `dense`.
  bool narrow_attributes = false;
  /// A function under `torch.compile`, and a step under `torch_xla.compile(replay=True)`.
  bool compile_requested = false, replayed = false;
  /// PyTorch's flags at the call: whether its float32 products may be TF32, and `use_deterministic_algorithms`.
  bool allows_tf32 = false, deterministic = false;

  std::vector<Argument> arguments;
  /// The arguments' operands, then the trailing ones that only the definition sees: random keys, and what it captured.
  std::vector<Geometry> operands;
  size_t visible_operands = 0;
  /// Dense, with eager's strides; empty where the op returns None.
  std::vector<std::optional<Geometry>> results;
  DType promoted = DType::F32;

  Definition definition;
  /// Null for the backend's own instructions.
  std::shared_ptr<const AtenCall> aten;

  /// Whether the definition has run-time checks, such as of index bounds.
  bool checks = false;
  /// Whether it does nothing but check its operands, so that no value depends on it.
  bool asserts = false;
  /// Whether its lowering checks only Python numbers. The recorder does that instead, so they are not among those.
  bool checks_numbers = false;
  /// Whether it is a collective, or has one.
  bool communicates = false;
  /// Whether it has run-time checks, a fallback or a collective. It then runs in its turn, even if it is not needed.
  bool may_fail = false;
  /// Whether the definition is more than one StableHLO op.
  bool compound = true;
  /// Whether the lowering has a CHLO op, through which Shardy propagates nothing.
  bool opaque = false;
  /// Whether the lowering has a matrix product or a convolution, which follow the matmul precision.
  bool has_products = false;
  /// For each result, the operand that it is, unchanged; or -1.
  std::vector<int> forwarded;
  /// Only in the copy that a kernel gets from the emitter: whether the graph reads each result.
  std::vector<bool> needs_result;
};

using SignaturePtr = std::shared_ptr<const Signature>;

/// "composite.layer_norm" for "aten::native_layer_norm". A user's op keeps its name, with a dot for the colons.
std::string composite_name(const std::string& op);
/// An attribute in MLIR's syntax.
std::string to_mlir(const Attribute& attribute);
/// `f32[2], None`
std::string describe_results(const Signature& signature);
/// `(f32[2,3], f32[3]) -> f32[2]`
std::string describe_types(const Signature& signature);

/// The call that the signature's lowering takes.
lowering::LoweringCall make_call(const Signature& signature, const hlo::Values& operands);

/// Makes the lowering the definition. Running it once verifies it, and adds a trailing operand for each random key.
/// Throws `lowering::Unsupported` if the lowering declines.
void define_by_lowering(Signature& signature, const lowering::Lowering& lowering);
/// For each operand, whether the lowering's checks depend on it.
std::vector<bool> checked_operands(const Signature& signature);

}  // namespace lazuli::graph
