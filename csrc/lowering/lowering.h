// All that a lowering needs. A lowering is a function from an op's arguments, in schema order, to its results:
//
//   LOWER("flip", [](const Value& x, const Ints& dims) { return reverse(x, wrap_dims(dims, x.rank())); });
//
// The parameter types say how each argument reaches the program:
//
//   Value                          a tensor; or a number, as a run-time scalar (bool, i64, f32, f64 or complex)
//   Values                         a list of tensors, with undefined Values for None
//   bool, int64_t, double, string_view, Ints, vector<double>, DType       a constant: another value recompiles
//   optional<T>                    any of these, or None
//
// Trailing arguments may be left out. Return a Value, or Values with lists flattened and `Value()` for None. Results
// are converted to the dtypes that PyTorch promised. Dimensions may be negative, but are in range: PyTorch has
// checked the arguments. No lowering runs if all its results are empty.
#pragma once

#include <utility>

#include "lowering/registry.h"
#include "stablehlo/elementwise.h"
#include "stablehlo/movement.h"
#include "stablehlo/reduce.h"
#include "stablehlo/shardy.h"

namespace lazuli::lowering {

using namespace hlo;  // NOLINT(google-build-using-namespace): lowerings are written in its vocabulary.

using OptionalValue = std::optional<Value>;

/// The type that PyTorch promised for a result of the op being lowered.
const Type& result_type(size_t index = 0);
/// False where the op returns None, as for a gradient that its output mask leaves out.
bool has_result(size_t index);
/// The dtype that PyTorch's promotion rules give all the op's tensors and numbers.
DType promoted_dtype();
/// Whether the number at this position, which the lowering takes as a Value, is a constant: the schema's default.
bool is_constant(size_t position);
/// A uint64 scalar that is new at each call of this function, and at each run of the program.
Value random_key();

/// Makes the program one of those that the processes of these ranks run side by side.
void run_on_replicas(const Ints& ranks);

/// Unless `ok` holds everywhere, the run raises a RuntimeError that names the op and gives `message`.
void check(const Value& ok, std::string message);
/// Raises an IndexError unless `low <= index < high` everywhere. `noun` is, for instance, "index" or "target".
/// Some ops raise a RuntimeError for this in eager, and pass false for `is_index_error`.
void check_range(const Value& index, int64_t low, int64_t high, std::string_view noun = "index",
                 bool is_index_error = true);

/// The dtype in which eager computes on `dtype`: float32 for the low-precision ones.
constexpr DType wide_dtype(DType dtype) { return is_low_precision(dtype) ? DType::F32 : dtype; }
inline Value widen(const Value& x) { return convert(x, wide_dtype(x.dtype())); }

/// A scalar counts as having one dimension.
inline int64_t wrap_dim(int64_t dim, int64_t rank) { return dim < 0 ? dim + std::max<int64_t>(rank, 1) : dim; }
/// Empty for a scalar.
Ints wrap_dims(const Ints& dims, int64_t rank);
/// The dimensions that a reduction covers: all of them if `dims` is None or empty.
Ints reduced_dims(const std::optional<Ints>& dims, int64_t rank);

namespace detail {

void read(const Argument& argument, Value& out);
void read(const Argument& argument, Values& out);
void read(const Argument& argument, bool& out);
void read(const Argument& argument, int64_t& out);
void read(const Argument& argument, double& out);
void read(const Argument& argument, std::string_view& out);
void read(const Argument& argument, Ints& out);
void read(const Argument& argument, std::vector<double>& out);
void read(const Argument& argument, DType& out);
bool is_none(const Argument& argument);

template <typename T>
void read(const Argument& argument, std::optional<T>& out) {
  if (!is_none(argument)) read(argument, out.emplace());
}

template <typename T>
T get(const Call& call, size_t position) {
  T value{};
  read(call.arguments.at(position), value);
  return value;
}

template <typename T>
constexpr bool kIsValue = std::is_same_v<T, Value> || std::is_same_v<T, OptionalValue>;

template <typename Result, typename... Parameters>
Lowering adapt(Result (*function)(Parameters...), Family family) {
  auto apply = [function](const Call& call) {
    return [&]<size_t... I>(std::index_sequence<I...>) {
      return Values{function(get<std::remove_cvref_t<Parameters>>(call, I)...)};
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
/// Values arrive in the result's dtype, or in float32 if that is of low precision. The result is broadcast.
#define LOWER_POINTWISE(names, ...) LAZULI_LOWER(Pointwise, names, __VA_ARGS__)
/// Values arrive in `promoted_dtype()`. The result is broadcast.
#define LOWER_COMPARISON(names, ...) LAZULI_LOWER(Comparison, names, __VA_ARGS__)
