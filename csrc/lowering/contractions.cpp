// Matmul, linear and einsum. Each is one dot_general on its operands as they come. None flattens dimensions, since
// shardings would not propagate through the reshape.
#include "lowering/numerics.h"

namespace lazuli::lowering {
namespace {

Value matmul(V a, V b) { return dot_general(a, b, {{a.rank() - 1}}, {{0}}); }

LOWER("mm mv dot", matmul);
// Eager does not compare the dtypes of empty operands, and its einsum of integers relies on that.
LOWER("bmm", [](V a, V b) {
  return dot_general(a.numel() == 0 || b.numel() == 0 ? convert(a, b.dtype()) : a, b, {{2}, {0}}, {{1}, {0}});
});
LOWER("vdot", [](V a, V b) { return matmul(conj(a), b); });

bool is_unscaled() {
  constexpr size_t kBetaArgument = 3;
  constexpr size_t kAlphaArgument = 4;
  return is_constant(kBetaArgument) && is_constant(kAlphaArgument);
}

// `beta * x + alpha * product`. As in BLAS, a zero `beta` ignores `x`, even its NaNs.
Value accumulate(V x, V product, V beta, V alpha) {
  if (is_unscaled()) return convert(x, product.dtype()) + product;
  Value scale = unrounded(beta);
  return where(scale == 0, 0, scale * unrounded(x)) + unrounded(alpha) * unrounded(product);
}

LOWER("addmm addmv", [](V x, V a, V b, V beta, V alpha) {
  return accumulate(x, is_unscaled() && target().fuses_bias ? matmul(a, b) : wide_dot(a, b, {{1}}, {{0}}), beta, alpha);
});
LOWER("baddbmm", [](V x, V a, V b, V beta, V alpha) {
  return accumulate(x, wide_dot(a, b, {{2}, {0}}, {{1}, {0}}), beta, alpha);
});
LOWER("addbmm",
      [](V x, V a, V b, V beta, V alpha) { return accumulate(x, wide_dot(a, b, {{0, 2}}, {{0, 1}}), beta, alpha); });
LOWER("addr",
      [](V x, V a, V b, V beta, V alpha) { return accumulate(x, unsqueeze(promote(a), 1) * promote(b), beta, alpha); });

LOWER("lazuli::linear", linear);

LOWER("lazuli::linear_backward", [](V grad, V x, V weight) {
  Ints leading = range(0, x.rank() - 1);
  return Values{matmul(grad, conj(weight)), dot_general(grad, conj(x), {leading}, {leading}),
                sum(widen(grad), leading)};
});

// The equation has an explicit output. Each label occurs in two or three of its terms, at most once in each.
LOWER("lazuli::einsum", [](std::string_view equation, V a, V b) {
  size_t comma = equation.find(',');
  size_t arrow = equation.find("->");
  std::string_view left = equation.substr(0, comma);
  std::string_view right = equation.substr(comma + 1, arrow - comma - 1);
  std::string_view output = equation.substr(arrow + 2);
  auto only = [&](std::string_view term, std::string_view other, bool is_in_other) {
    std::string labels(term);
    std::erase_if(labels, [&](char label) { return (other.find(label) != std::string_view::npos) != is_in_other; });
    return labels;
  };
  auto dims = [](std::string_view labels, std::string_view term) {
    return map_vector(labels, [&](char label) { return static_cast<int64_t>(term.find(label)); });
  };
  std::string batch = only(only(output, left, true), right, true);
  std::string contracting = only(left, output, false);
  DotDims a_dims{dims(contracting, left), dims(batch, left)};
  DotDims b_dims{dims(contracting, right), dims(batch, right)};
  std::string a_free = only(left, right, false);
  std::string b_free = only(right, left, false);
  if (output == batch + b_free + a_free && !a_free.empty() && !b_free.empty()) return dot_general(b, a, b_dims, a_dims);
  return transpose(dot_general(a, b, a_dims, b_dims), dims(output, batch + a_free + b_free));
});

}  // namespace
}  // namespace lazuli::lowering
