// Eigenvalues of Hermitian matrices, and singular values, by Jacobi's method. Each round rotates all the columns in
// pairs, the first half with the second, and then moves them as in a round-robin tournament. So after a sweep each has
// met every other, and is back in its place.
#include <cfloat>

#include "lowering/matrices.h"

namespace lazuli::lowering {
namespace {

constexpr int kMostSweeps = 40;  // About ten are needed.

double epsilon_of(V x) { return target().emitted(real_dtype(x.dtype())) == DType::F64 ? DBL_EPSILON : FLT_EPSILON; }
Value half(V x, int64_t dim, int64_t which) {
  return slice(x, dim, which * x.size(dim) / 2, (which + 1) * x.size(dim) / 2);
}
Value greatest(V x) { return amax(x, {row_dim(x), column_dim(x)}, true); }
Value column_norms(V x) { return sqrt(sum(squared_size(x), {row_dim(x)}, true)); }

// For each pair, as rows: the matrix `[[first, between], [conj(between), second]]` that its rotation makes diagonal,
// and the size of `between` that is just rounding.
struct Pairs {
  Value first, second, between, noise;
};

class Rotation {
 public:
  explicit Rotation(const Pairs& pairs) {
    Value size = abs(pairs.between);
    Value ratio = (pairs.second - pairs.first) / (2 * size);
    is_needed = size > pairs.noise;
    Value tangent = where(ratio < 0, constant(size.dtype(), -1), 1) / (abs(ratio) + sqrt(1 + square(ratio)));
    Value cosine = 1 / sqrt(1 + square(tangent));
    DType dtype = pairs.between.dtype();
    cosine_ = convert(where(is_needed, cosine, 1), dtype);
    sine_ = where(is_needed, convert(cosine * tangent / size, dtype) * pairs.between, 0);
  }

  Value operator()(V x) const {
    int64_t dim = column_dim(x);
    int64_t count = x.size(dim) / 2;
    Value left = cosine_ * half(x, dim, 0) - conj(sine_) * half(x, dim, 1);
    Value right = sine_ * half(x, dim, 0) + cosine_ * half(x, dim, 1);
    if (count == 1) return concatenate({left, right}, dim);
    return concatenate({slice(left, dim, 0, 1), slice(right, dim, 0, 1), slice(left, dim, 1, count - 1),
                        slice(right, dim, 1, count), slice(left, dim, count - 1, count)},
                       dim);
  }

  Value is_needed;

 private:
  Value cosine_, sine_;
};

struct Diagonalized {
  /// The rotated matrix, and the product of the rotations, whose rounding has changed its columns' norms to `drift`.
  Value matrix, rotations, drift;
};

// With `both_sides` the rows are rotated too. The elements are at most 1 in size.
Diagonalized diagonalize(V input, bool both_sides, const std::function<Pairs(V)>& pairs_of) {
  int64_t size = input.size(-1);
  int64_t even = size + size % 2;
  Ints extra = replace_at(Ints(input.rank()), column_dim(input), size % 2);
  extra[row_dim(input)] = both_sides ? size % 2 : 0;
  Value padded = pad(input, constant(input.dtype(), 0), Ints(input.rank()), extra);
  auto round = [&](V /*k*/, const Values& now) {
    Rotation rotate(pairs_of(now[0]));
    return Values{both_sides ? rotate(adjoint(rotate(now[0]))) : rotate(now[0]), rotate(now[1]),
                  now[2] | amax(rotate.is_needed, all_dims(rotate.is_needed))};
  };
  auto sweep = [&](const Values& now) {
    return concat(repeat(even - 1, {now[0], now[1], constant(DType::Bool, 0)}, round), {now[3] + 1});
  };
  Value start = identity({input.dtype(), concat(batch_of(input), {size, even})});
  Values end = while_loop(
      {padded, start, constant(DType::Bool, 1), constant(DType::I32, 0)},
      [](const Values& now) { return now[2] & (now[3] < kMostSweeps); }, sweep);
  Value rotations = first_columns(end[1], size);
  Value drift = column_norms(rotations);
  return {first_columns(end[0], size), rotations / convert(drift, input.dtype()), drift};
}

Value scale_of(V a) {
  check(is_finite(a), "the input matrix contains non-finite values", Check::Kind::LinAlg);
  Value largest = greatest(abs(a));
  return where(largest > 0, largest, 1);
}

Value in_order(V x, V order) { return take_along(x, column_dim(x), broadcast_to(order, x.shape())); }

LOWER("_linalg_eigh", [](V input, std::string_view triangle) {
  Value a = triangle == "L" || triangle == "l" ? input : adjoint(input);
  Value below = row_numbers(a) - column_numbers(a);
  a = where(below > 0, a, where(below < 0, adjoint(a), convert(real(a), a.dtype())));
  Value scale = scale_of(a);
  auto [matrix, vectors, drift] = diagonalize(divide(a, convert(scale, a.dtype())), true, [](V x) {
    auto block = [&](int64_t i, int64_t j) { return diagonal(half(half(x, row_dim(x), i), column_dim(x), j)); };
    Value first = real(block(0, 0));
    Value second = real(block(1, 1));
    return Pairs{first, second, block(0, 1), epsilon_of(x) * max(max(abs(first), abs(second)), 0.25)};
  });
  Value values = real(diagonal(matrix)) / square(drift) * scale;
  Value order = argsort(values);
  return Values{reshape(in_order(values, order), result_type().shape), in_order(vectors, order)};
});

// The rotations make the columns orthogonal. QR then normalizes them, and fills in those that are zero or missing.
LOWER("_linalg_svd", [](V input, bool full_matrices, bool compute_uv) {
  auto square_identity = [&](size_t index) { return compute_uv ? identity(result_type(index)) : Value(); };
  if (input.numel() == 0) return Values{square_identity(0), {}, square_identity(2)};
  bool is_wide = input.size(-2) < input.size(-1);
  Value a = is_wide ? adjoint(input) : input;
  Value scale = scale_of(a);
  auto [matrix, v, drift] = diagonalize(divide(a, convert(scale, a.dtype())), false, [](V x) {
    Value left = half(x, column_dim(x), 0);
    Value right = half(x, column_dim(x), 1);
    Value first = sum(squared_size(left), {row_dim(x)}, true);
    Value second = sum(squared_size(right), {row_dim(x)}, true);
    Value noise = 2 * epsilon_of(x) * sqrt(first) * sqrt(second);
    return Pairs{first, second, sum(conj(left) * right, {row_dim(x)}, true),
                 where(min(first, second) > std::pow(epsilon_of(x), 4), noise, highest(noise.dtype()))};
  });
  Value values = column_norms(matrix) / drift * scale;
  Value order = argsort(values, true);
  auto [q, r] = qr(in_order(matrix, order), a.size(full_matrices ? -2 : -1));
  Value sizes = diagonal(r);
  Value phases = where(sizes == 0, 1, sizes / convert(abs(sizes), a.dtype()));
  v = in_order(v, order) * conj(phases);
  return Values{is_wide ? v : q, reshape(in_order(values, order), result_type(1).shape), adjoint(is_wide ? q : v)};
});

}  // namespace
}  // namespace lazuli::lowering
