// The API for writing lowerings. A lowering emits StableHLO for an ATen op, given its arguments in schema order:
//
//   LOWER("flip", [](V x, const Ints& dims) { return reverse(x, wrap_dims(dims, x.rank())); });
//
// The parameter types say how each argument reaches the program:
//
//   Value, or V for const Value&   a tensor; or a number, as a run-time scalar (bool, i64, f32, f64 or complex)
//   Values                         a list of tensors, with undefined Values for None
//   bool, int64_t, double, string_view, Ints, vector<double>, DType       a constant: another value recompiles
//   optional<T>                    any of these, or None
//
// Trailing arguments may be left out. Return a Value, or Values with lists flattened and `Value()` for None. Results
// are converted to the dtypes from shape inference. Dimensions may be negative, but are in range: PyTorch has
// checked the arguments. No lowering runs if all its results are empty.
#pragma once

#include <utility>

#include "lowering/registry.h"
#include "stablehlo/control_flow.h"
#include "stablehlo/elementwise.h"
#include "stablehlo/movement.h"
#include "stablehlo/reduce.h"
#include "stablehlo/shardy.h"

namespace lazuli::lowering {

using namespace hlo;  // NOLINT(google-build-using-namespace): lowerings are written in its vocabulary.

/// The usual parameter type, short so that a lowering of several operands fits on one line.
using V = const Value&;
using OptionalValue = std::optional<Value>;
using OptionalDouble = std::optional<double>;

/// The shape and dtype that shape inference gave a result of the op being lowered.
const Type& result_type(size_t index = 0);
/// False where the op returns None, as for a gradient that its output mask leaves out.
bool has_result(size_t index);
/// The common dtype of all the op's tensors and numbers under PyTorch's type promotion.
DType promoted_dtype();
/// Whether the number at this position, which the lowering takes as a Value, is a constant: the schema's default.
bool is_constant(size_t position);
/// A PRNG key: a uint64 scalar that differs at each call of this function, and at each run of the program.
Value random_key();

/// For a collective. Compiles the program for one replica per rank, each run by that rank's process. Returns the call's
/// `after`.
Values& run_on_replicas(const Ints& ranks);

/// Unless `ok` holds everywhere, the run raises a RuntimeError that names the op and gives `message`.
void check(V ok, std::string message, Check::Kind kind = Check::Kind::Other);
/// Raises an IndexError unless `low <= index < high` everywhere. `noun` is, for instance, "index" or "target".
/// Some ops raise a RuntimeError for this in eager, and pass false for `is_index_error`.
void check_range(V index, int64_t low, int64_t high, std::string_view noun = "index", bool is_index_error = true);

/// ATen's opmath type, in which eager computes on `dtype`: float32 for the low-precision ones.
constexpr DType opmath_dtype(DType dtype) { return is_low_precision(dtype) ? DType::F32 : dtype; }
inline Value widen(V x) { return convert(x, opmath_dtype(x.dtype())); }

inline Value flatten(V x) { return reshape(x, {x.numel()}); }
inline Ints all_dims(V x) { return range(0, x.rank()); }

/// Makes a negative `dim` positive, as `maybe_wrap_dim` does. A scalar counts as having one dimension.
inline int64_t wrap_dim(int64_t dim, int64_t rank) { return dim < 0 ? dim + std::max<int64_t>(rank, 1) : dim; }
/// `wrap_dim` for each; empty for a scalar.
Ints wrap_dims(const Ints& dims, int64_t rank);
/// The dimensions that a reduction covers: all of them if `dims` is None or empty.
Ints reduced_dims(const std::optional<Ints>& dims, int64_t rank);

namespace detail {

template <typename T>
const T* attribute_if(const Argument& argument) {
  return std::get_if<T>(std::get_if<Attribute>(&argument));
}

inline bool is_none(const Argument& argument) { return attribute_if<std::monostate>(argument) != nullptr; }

/// The argument as a parameter of type T. A bool converts to int64_t, and either of them to double.
template <typename T>
T read(const Argument& argument) {
  if constexpr (requires(T optional) { optional.has_value(); }) {
    return is_none(argument) ? T() : T(read<typename T::value_type>(argument));
  } else if constexpr (std::is_same_v<T, Value> || std::is_same_v<T, Values>) {
    if (is_none(argument)) throw Unsupported("an argument that the lowering needs is None");
    return std::get<T>(argument);
  } else {
    using Stored = std::conditional_t<std::is_same_v<T, std::string_view>, std::string, T>;
    if (const auto* value = attribute_if<Stored>(argument)) return *value;
    if constexpr (std::is_same_v<T, int64_t>) return read<bool>(argument);
    if constexpr (std::is_same_v<T, double>) return read<int64_t>(argument);
    throw Unsupported("an argument is not of the type that the lowering takes");
  }
}

template <typename T>
constexpr bool kIsValue = std::is_same_v<T, Value> || std::is_same_v<T, OptionalValue>;

template <typename Result, typename... Parameters>
Lowering adapt(Result (*function)(Parameters...), Family family) {
  auto apply = [function](const LoweringCall& call) {
    return [&]<size_t... I>(std::index_sequence<I...>) {
      return Values{function(read<std::remove_cvref_t<Parameters>>(call.arguments.at(I))...)};
    }(std::index_sequence_for<Parameters...>());
  };
  return {apply, {kIsValue<std::remove_cvref_t<Parameters>>...}, family};
}

}  // namespace detail
}  // namespace lazuli::lowering

#define LAZULI_JOIN_(a, b) a##b
#define LAZULI_JOIN(a, b) LAZULI_JOIN_(a, b)
#define LAZULI_LOWER(family, names, ...)                                                         \
  [[maybe_unused]] static const bool LAZULI_JOIN(kLowering, __LINE__) = ::lazuli::lowering::add( \
      names, ::lazuli::lowering::detail::adapt(+(__VA_ARGS__), ::lazuli::lowering::Family::family))

/// Values arrive as they are. `names` are ATen's, separated by spaces: "add.Tensor add.Scalar".
#define LOWER(names, ...) LAZULI_LOWER(Plain, names, __VA_ARGS__)
/// Values are promoted to the result's dtype, or to float32 if that is of low precision. The result is broadcast.
#define LOWER_POINTWISE(names, ...) LAZULI_LOWER(Pointwise, names, __VA_ARGS__)
/// Values are promoted to `promoted_dtype()`. The result is broadcast.
#define LOWER_COMPARISON(names, ...) LAZULI_LOWER(Comparison, names, __VA_ARGS__)
