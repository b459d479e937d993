// Random ops: distributions as functions of uniform draws. Their parameters are run-time inputs, checked at run time.
#include <set>

#include "lowering/indexing.h"
#include "lowering/numerics.h"
#include "lowering/random.h"

namespace lazuli::lowering {
namespace {

// The real type in which the result is drawn.
Type draw_type() {
  return {real_dtype(result_type().dtype) == DType::F64 ? DType::F64 : DType::F32, result_type().shape};
}

Value parameter(V x) { return convert(x, draw_type().dtype); }
double uniform_spacing(DType dtype) { return std::ldexp(1.0, target().emitted(dtype) == DType::F64 ? -53 : -24); }
Value next_key(V key) { return random_bits(key, {}); }

// Uniform in the open interval (0, 1).
Value open_uniform(V key = random_key(), const Type& type = draw_type()) {
  return max(random_uniform(key, type), uniform_spacing(type.dtype) / 2);
}

Value standard_normal(V key = random_key(), const Type& type = draw_type()) {
  Value symmetric = 2 * random_uniform(key, type) - (1 - uniform_spacing(type.dtype));
  return std::numbers::sqrt2 * unary("chlo.erf_inv", symmetric);
}

// A complex result has two independent parts.
Value each_part(const std::function<Value()>& draw) {
  Value first = draw();
  return is_complex(result_type().dtype) ? complex(first, draw()) : first;
}

Value uniform(V low, V high) {
  return each_part([&] {
    auto rounded = [](V x) { return convert(x, real_dtype(result_type().dtype)); };
    Value x = rounded(low + random_uniform(random_key(), draw_type()) * (high - low));
    return where(x < rounded(high), x, rounded(low));  // Rounding can reach the excluded end.
  });
}

LOWER("rand rand.generator", [] { return uniform(constant(draw_type().dtype, 0), constant(draw_type().dtype, 1)); });
LOWER("uniform", [](V, Value low, Value high) {
  low = parameter(low);
  high = parameter(high);
  check((low <= high) & is_finite(high - low), "expected a finite range [from, to) with from <= to");
  return uniform(low, high);
});

Value unit_normal() {
  return each_part([] { return standard_normal() * (is_complex(result_type().dtype) ? std::sqrt(0.5) : 1); });
}

Value normal(V mean, V deviation) {
  check(parameter(deviation) >= 0, "expected std >= 0.0");
  Value z = unit_normal();
  return convert(mean, z.dtype()) + convert(deviation, z.dtype()) * z;
}

LOWER("randn randn.generator", unit_normal);
LOWER("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor normal.float_float", normal);
LOWER("normal_functional",
      [](V, V mean, V deviation) { return normal(each_part([&] { return parameter(mean); }), deviation); });
LOWER("log_normal", [](V, V mean, V deviation) {
  check(deviation > 0, "expected std > 0.0");
  return exp(normal(mean, deviation));
});
LOWER("exponential", [](V, V rate) {
  check(rate > 0, "expected lambda > 0.0");
  return -log(open_uniform()) / parameter(rate);
});
LOWER("cauchy", [](V, V median, V scale) {
  check(scale > 0, "expected sigma > 0.0");
  return parameter(median) + parameter(scale) * unary("stablehlo.tan", std::numbers::pi * (open_uniform() - 0.5));
});
LOWER("geometric", [](V, V p) {
  check((p > 0) & (p < 1), "expected p to be in (0, 1)");
  return ceil(log(open_uniform()) / log1p(-parameter(p)));
});

// Integers.

// A span of zero stands for 2^64.
Value integers(V low, V span) {
  Value bits = random_bits(random_key(), result_type().shape);
  return low + convert(where(span == 0, bits, bits % convert(span, DType::U64)), DType::I64);
}

// The bound up to which the result's dtype represents every integer exactly.
Value greatest_integer() {
  DType dtype = result_type().dtype;
  if (dtype == DType::BF16 || dtype == DType::F16) return constant(DType::I64, dtype == DType::BF16 ? 256 : 2048);
  if (dtype == DType::F32 || dtype == DType::F64) return constant(DType::I64, 1 / uniform_spacing(dtype));
  return convert(highest(dtype), DType::I64);
}

Value integers_between(Value low, Value high) {
  low = convert(low, DType::I64);
  high = convert(high, DType::I64);
  check(low < high, "expected 'from' to be less than 'to'");
  // Any range fits the widest type, and some versions of XLA would turn its test into `high <= greatest + 1`.
  DType dtype = result_type().dtype;
  if (!is_floating(dtype) && dtype != DType::U64 && target().emitted(dtype) != target().emitted(DType::I64)) {
    check((low >= convert(lowest(dtype), DType::I64)) & (high - 1 <= greatest_integer()),
          str("the range is out of bounds for ", numpy_name(dtype)));
  }
  return integers(low, high - low);
}

Value integers_below(V high) { return integers_between(constant(DType::I64, 0), high); }

LOWER("randint randint.generator", integers_below);
LOWER("randint.low randint.low_generator", integers_between);
LOWER("random.to", [](V, V high) { return integers_below(high); });
LOWER("random.from", [](V, V low, const OptionalValue& high) {
  return high ? integers_between(low, *high) : integers(low, greatest_integer() - low + 1);
});
LOWER("random", [] { return integers(constant(DType::I64, 0), greatest_integer() + 1); });
LOWER("randperm randperm.generator", [] { return argsort(random_bits(random_key(), result_type().shape)); });

// Bernoulli, dropout and multinomial.

Value bernoulli(V p) {
  check((p >= 0) & (p <= 1), "expected p to be in [0, 1]");
  return random_uniform(random_key(), draw_type()) < parameter(p);
}

LOWER("bernoulli", bernoulli);
LOWER("bernoulli.p bernoulli.Tensor", [](V, V p) { return bernoulli(p); });

Value masked_and_scaled(Value x, V mask, V scale) {
  x = unrounded(x);
  return x * where(mask, convert(scale, x.dtype()), 0);
}

LOWER("native_dropout", [](V x, Value p, std::optional<bool> train) {
  if (train == false) return Values{x, full(result_type(1), true)};
  p = parameter(p);
  Value keep = dropout_uniform(random_key(), draw_type()) >= p;
  return Values{masked_and_scaled(x, keep, 1 / (1 - p)), keep};
});
LOWER("native_dropout_backward", masked_and_scaled);

LOWER("rrelu_with_noise_functional", [](V x, V noise, Value low, Value high, bool training) {
  low = parameter(low);
  high = parameter(high);
  check(low <= high, "expected the lower bound to be at most the upper bound");
  Value slope = where(x > 0, 1, training ? parameter(uniform(low, high)) : (low + high) / 2);
  return Values{parameter(x) * slope, training ? slope : noise};
});

LOWER("multinomial", [](Value weights, int64_t count, bool replacement) {
  weights = widen(weights);
  int64_t dim = weights.rank() - 1;
  check(is_finite(weights) & (weights >= 0), "the probability tensor contains either `inf`, `nan` or an element < 0");
  check(amax(weights, {dim}) > 0, "invalid multinomial distribution (sum of probabilities <= 0)");
  if (!replacement) {
    // The exponential race, equivalent to the Gumbel top-k trick.
    return top_k_indices(weights / -log(open_uniform(random_key(), weights.type())), count, true);
  }
  Value ends = cumsum(convert(weights, DType::F64), dim);
  Value total = slice(ends, dim, ends.size(dim) - 1, ends.size(dim));
  return searchsorted(ends, total * open_uniform(random_key(), {DType::F64, result_type().shape}), false);
});

// Distributions that need a loop, such as rejection sampling. They are computed in float64.

// Repeats `step(key, state)`, with a new key each time, while any element of the first state is positive.
Values loop_while_any(V key, Values state, const std::function<Values(V, const Values&)>& step) {
  state.push_back(key);
  auto unsettled = [](const Values& now) { return amax(now[0] > 0, all_dims(now[0])); };
  return while_loop(state, unsettled, [&](const Values& now) {
    Values next = step(next_key(~now.back()), now);
    next.push_back(next_key(now.back()));
    return next;
  });
}

// Marsaglia and Tsang's rejection method, for shapes of at least 1.
Value gamma(V key, V shape) {
  Value d = shape - 1.0 / 3;
  return loop_while_any(key, {full({DType::Bool, d.shape()}, true), d}, [&](V fresh, const Values& state) {
    Value z = standard_normal(fresh, d.type());
    Value root = 1 + z * rsqrt(9 * d);
    Value v = root * root * root;
    Value rejected = (v <= 0) | (log(open_uniform(next_key(~fresh), d.type())) >= z * z / 2 + d * (1 - v + log(v)));
    return Values{state[0] & rejected, where(state[0], d * v, state[1])};
  })[1];
}

Value log_gamma_draw(Value shape) {
  shape = convert(shape, DType::F64);
  Value boosted = gamma(random_key(), max(shape, 0) + 1);
  return log(boosted) + log(open_uniform(random_key(), shape.type())) / shape;
}

// The least positive normal number of the result's dtype.
double tiny() {
  if (result_type().dtype == DType::F16) return std::ldexp(1.0, -14);
  return result_type().dtype == DType::F64 ? std::numeric_limits<double>::min() : std::numeric_limits<float>::min();
}

LOWER("_standard_gamma", [](V shape) { return max(exp(log_gamma_draw(shape)), tiny()); });
LOWER("_sample_dirichlet", [](V concentration) {
  Ints dims = wrap_dims({-1}, concentration.rank());
  Value logs = log_gamma_draw(concentration);
  Value shares = exp(logs - amax(logs, dims, true));
  return clamp(shares / sum(shares, dims, true), tiny(), 1 - uniform_spacing(result_type().dtype));
});

// The beta method: counts the uniform draws below `p` by bisection, as the median of those left is beta-distributed.
Value binomial(V trials, V p) {
  return loop_while_any(random_key(), {trials, p, full(p.type(), 0)}, [](V key, const Values& state) {
    V left = state[0];
    V chance = state[1];
    Value half = ceil(left / 2);
    Value lower = gamma(key, max(half, 1));
    Value median = lower / (lower + gamma(next_key(key + 1), left + 1 - half));
    Value below = median < chance;
    return Values{where(below, left - half, max(half - 1, 0)),
                  where(below, (chance - median) / (1 - median), chance / median), state[2] + where(below, half, 0)};
  })[2];
}

LOWER("binomial", [](V count, V p) {
  Values both = broadcast_all({convert(count, DType::F64), convert(p, DType::F64)});
  return binomial(where(is_finite(both[0]), max(floor(both[0]), 0), 0), both[1]);
});

// Counts a Poisson process's arrivals before time `rate`. Draws the gamma-distributed time of an arrival that is later,
// but for a chance below 1e-20; the earlier arrivals are uniform up to that time, so the count is binomial.
LOWER("poisson", [](Value rate) {
  rate = convert(rate, DType::F64);
  Value valid = is_finite(rate) & (rate >= 0);
  check(valid, "invalid Poisson rate, expected rate to be finite and non-negative");
  Value earlier = where(valid, ceil(rate + 10 * sqrt(rate) + 30), 0);
  return binomial(earlier, rate / gamma(random_key(), earlier + 1));
});

}  // namespace

bool draws_elementwise(const std::string& op) {
  static const std::set<std::string> kOps{"bernoulli",
                                          "cauchy",
                                          "exponential",
                                          "geometric",
                                          "log_normal",
                                          "native_dropout",
                                          "normal",
                                          "normal_functional",
                                          "rand",
                                          "randint",
                                          "randn",
                                          "random",
                                          "rrelu_with_noise_functional",
                                          "uniform"};
  return kOps.contains(op.substr(op.find("::") + 2));
}

}  // namespace lazuli::lowering
