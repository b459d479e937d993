#include "stablehlo/reduce.h"

#include <algorithm>

#include "stablehlo/elementwise.h"
#include "stablehlo/movement.h"

namespace lazuli::hlo {
namespace {

Types with_shape(const Values& values, const Ints& shape) {
  return map_vector(values, [&](const Value& value) { return Type{value.dtype(), shape}; });
}

Values emit_reduction(std::string_view op, const Values& operands, const Values& initial, const Ints& shape,
                      const std::string& attributes, const Reducer& reducer) {
  Types scalars = with_shape(operands, {});
  auto body = [&](const Values& v) {
    auto middle = v.begin() + std::ssize(initial);
    return reducer(Values(v.begin(), middle), Values(middle, v.end()));
  };
  return Function::current().emit(op, concat(operands, initial), with_shape(operands, shape), attributes,
                                  {{concat(scalars, scalars), body}});
}

Value fold(std::string_view op, const Value& x, const Value& initial, const Ints& dims, bool keepdim) {
  if (dims.empty()) return x;
  auto reducer = [&](const Values& a, const Values& b) { return Values{binary(op, a[0], b[0])}; };
  return reduce({x}, {initial}, dims, reducer, keepdim)[0];
}

// XLA's CPU compiler adds up blocks of 32 along each dimension in one loop, so the error of a sum grows with its rank.
// Each stage keeps a block to 256 terms. Stages start from opposite zeros, or XLA would merge them again.
Value sum_in_stages(const Value& x, Ints dims, bool keepdim, double zero) {
  constexpr int64_t kBlock = 32;
  constexpr int64_t kMostTerms = 256;
  std::ranges::sort(dims);
  auto rest = dims.begin();
  for (int64_t terms = 1; rest != dims.end(); ++rest) {
    terms *= std::min(x.size(*rest), kBlock);
    if (terms > kMostTerms) break;
  }
  Value partial = rest == dims.end() ? x : sum_in_stages(x, Ints(rest, dims.end()), keepdim, -zero);
  return fold("stablehlo.add", partial, constant(x.dtype(), zero), Ints(dims.begin(), rest), keepdim);
}

}  // namespace

Values reduce(const Values& operands, const Values& initial, const Ints& dims, const Reducer& reducer, bool keepdim) {
  Ints kept = operands.at(0).shape();
  Ints shape = pick(kept, other_dims(std::ssize(kept), dims));
  Values results = emit_reduction("stablehlo.reduce", operands, initial, shape, "dimensions = " + array(dims), reducer);
  for (int64_t dim : dims) kept.at(dim) = 1;
  return keepdim ? map_vector(results, [&](const Value& result) { return reshape(result, kept); }) : results;
}

Value sum(const Value& x, const Ints& dims, bool keepdim) {
  if (target().has_xla_cpu_compiler && is_floating(x.dtype())) return sum_in_stages(x, dims, keepdim, 0.0);
  return fold(x.dtype() == DType::Bool ? "stablehlo.or" : "stablehlo.add", x, constant(x.dtype(), 0), dims, keepdim);
}
Value prod(const Value& x, const Ints& dims, bool keepdim) {
  return fold("stablehlo.multiply", x, constant(x.dtype(), 1), dims, keepdim);
}
Value amax(const Value& x, const Ints& dims, bool keepdim) {
  return fold("stablehlo.maximum", x, lowest(x.dtype()), dims, keepdim);
}
Value amin(const Value& x, const Ints& dims, bool keepdim) {
  return fold("stablehlo.minimum", x, highest(x.dtype()), dims, keepdim);
}

Values reduce_window(const Values& operands, const Values& initial, Window window, const Reducer& reducer) {
  const Value& x = operands.at(0);
  window.strides.resize(x.rank(), 1);
  window.dilations.resize(x.rank(), 1);
  window.low.resize(x.rank());
  window.high.resize(x.rank());
  Ints shape;
  for (int64_t i = 0; i < x.rank(); ++i) {
    int64_t room = window.low[i] + x.size(i) + window.high[i] - (window.sizes.at(i) - 1) * window.dilations[i] - 1;
    shape.push_back(room < 0 ? 0 : room / window.strides[i] + 1);
  }
  std::string padding = join(range(0, x.rank()), [&](int64_t i) { return list({window.low[i], window.high[i]}); });
  Values results =
      emit_reduction("stablehlo.reduce_window", operands, initial, shape,
                     str("window_dimensions = ", array(window.sizes), ", window_strides = ", array(window.strides),
                         ", window_dilations = ", array(window.dilations), ", padding = dense<[", padding,
                         "]> : tensor<", x.rank(), "x2xi64>"),
                     reducer);
  // The partitioner fails if the results' users have given them different shardings.
  for (size_t i = 0; target().partitioned && results.size() > 1 && i < results.size(); ++i) {
    results[i] =
        emit("sdy.propagation_barrier", {results[i]}, results[i].type(), "allowed_direction = 1 : i32");  // Forward.
  }
  return results;
}

std::string precision_config(DType operands) {
  std::string each = str("#stablehlo<precision ", target().precision_for(operands), '>');
  return str("precision_config = [", each, ", ", each, ']');
}

Value dot_general(const Value& a, const Value& b, const DotDims& a_dims, const DotDims& b_dims,
                  std::optional<DType> dtype) {
  Ints a_shared = concat(a_dims.batch, a_dims.contracting);
  Ints b_shared = concat(b_dims.batch, b_dims.contracting);
  auto is_float8 = [](const Value& x) { return is_floating(x.dtype()) && byte_size(x.dtype()) == 1; };
  if ((a.dtype() != b.dtype() && !(is_float8(a) && is_float8(b))) ||
      pick(a.shape(), a_shared) != pick(b.shape(), b_shared)) {
    throw TypeError(str("expected matrices of the same dtype and with matching sizes, but got ", a.type().brief(),
                        " and ", b.type().brief()));
  }
  Ints shape = concat(pick(a.shape(), concat(a_dims.batch, other_dims(a.rank(), a_shared))),
                      pick(b.shape(), other_dims(b.rank(), b_shared)));
  std::string numbers;
  for (const auto& [name, dims] :
       {std::pair("lhs_batching", a_dims.batch), std::pair("rhs_batching", b_dims.batch),
        std::pair("lhs_contracting", a_dims.contracting), std::pair("rhs_contracting", b_dims.contracting)}) {
    if (!dims.empty()) numbers += str(numbers.empty() ? "" : ", ", name, "_dimensions = ", list(dims));
  }
  std::string attributes = "dot_dimension_numbers = #stablehlo.dot<" + numbers + '>';
  if (target().precision_for(a.dtype()) != "DEFAULT") attributes += ", " + precision_config(a.dtype());
  Value result = emit("stablehlo.dot_general", {a, b}, {dtype.value_or(a.dtype()), shape}, attributes);
  Function::current().latest().terms = product(pick(a.shape(), a_dims.contracting));
  return result;
}

Values sort(const Values& operands, int64_t dim, const std::function<Value(const Values&, const Values&)>& before) {
  Types arguments;
  for (const Value& operand : operands) arguments.resize(arguments.size() + 2, {operand.dtype(), {}});
  auto body = [&](const Values& pairs) {
    Values a;
    Values b;
    for (size_t i = 0; i < pairs.size(); ++i) (i % 2 == 0 ? a : b).push_back(pairs[i]);
    return Values{before(a, b)};
  };
  return Function::current().emit("stablehlo.sort", operands, types_of(operands),
                                  str("dimension = ", dim, ", is_stable = true"), {{arguments, body}});
}

}  // namespace lazuli::hlo
