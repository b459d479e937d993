// Collectives between processes. The program runs on the ranks in `replicas`, of which those in `group` take part. A
// token threads through all collectives, so that XLA cannot drop, reorder or combine them: other processes may have cut
// their graphs elsewhere, and collectives are matched by their order alone.
#include <algorithm>

#include "lowering/lowering.h"

namespace lazuli::lowering {
namespace {

using Ranks = const Ints&;

// XLA requires every replica to be in a group. How non-members are grouped does not matter: they run other programs.
std::string replica_groups(Ranks group, Ranks replicas) {
  Ints members;
  for (int64_t rank : group) members.push_back(std::ranges::find(replicas, rank) - replicas.begin());
  Ints all = concat(members, other_dims(std::ssize(replicas), members));
  auto size = std::ssize(group);
  auto row = [&](int64_t i) { return list(pick(all, range(i * size, (i + 1) * size))); };
  int64_t rows = std::ssize(all) / size;
  return str("replica_groups = dense<[", join(range(0, rows), row), "]> : tensor<", rows, 'x', size, "xi64>");
}

// XLA removes unused operands even from a barrier, so a token is computed from what it stands for.
Value token_of(V x) { return reshape(slice(flatten(x), 0, 0, 1), {}) == 0; }

Values barrier(V x, V token) {
  return Function::current().emit("stablehlo.optimization_barrier", {x, token}, {x.type(), token.type()});
}

// Bool travels as uint8, because the collective libraries lack it.
template <typename Collective>
Value sequenced(V x, Ranks replicas, Collective collective) {
  Values& after = run_on_replicas(replicas);
  Value token = constant(DType::Bool, false);
  for (V earlier : after) token = token ^ token_of(earlier);
  Values before = barrier(x.dtype() == DType::Bool ? convert(x, DType::U8) : x, token);
  Values done = barrier(collective(before[0]), before[1]);
  after = {done[1] ^ token_of(done[0])};
  return done[0];
}

Region reduction(V x, std::string_view name) {
  Type element{x.dtype(), {}};
  bool logical = result_type().dtype == DType::Bool;
  return {{element, element}, [=](const Values& v) {
            // XLA recognises a reduction only if it is a single op, unlike our NaN-propagating `max` and `min`.
            if (name == "max" || (logical && name == "sum")) return Values{binary("stablehlo.maximum", v[0], v[1])};
            if (name == "min") return Values{binary("stablehlo.minimum", v[0], v[1])};
            return Values{name == "mul" ? v[0] * v[1] : v[0] + v[1]};
          }};
}

Type result_like(V x) { return {x.dtype(), result_type().shape}; }

LOWER("lazuli::all_reduce", [](V self, Ranks group, Ranks replicas, std::string_view name) {
  return sequenced(self, replicas, [&](V x) {
    return emit("stablehlo.all_reduce", {x}, x.type(), replica_groups(group, replicas), {reduction(x, name)});
  });
});

LOWER("lazuli::all_gather", [](V self, Ranks group, Ranks replicas) {
  return sequenced(self, replicas, [&](V x) {
    return emit("stablehlo.all_gather", {unsqueeze(x, 0)}, result_like(x),
                "all_gather_dim = 0, " + replica_groups(group, replicas));
  });
});

LOWER("lazuli::reduce_scatter", [](V self, Ranks group, Ranks replicas, std::string_view name) {
  return sequenced(self, replicas, [&](V x) {
    Value part = emit("stablehlo.reduce_scatter", {x}, {x.dtype(), concat({1}, result_type().shape)},
                      "scatter_dimension = 0, " + replica_groups(group, replicas), {reduction(x, name)});
    return reshape(part, result_type().shape);
  });
});

LOWER("lazuli::all_to_all", [](V self, Ranks group, Ranks replicas) {
  return sequenced(self, replicas, [&](V x) {
    return emit("stablehlo.all_to_all", {x}, x.type(),
                str("split_dimension = 0, concat_dimension = 0, split_count = ", group.size(), ", ",
                    replica_groups(group, replicas)));
  });
});

// `pairs` holds each source, then its target. All replicas take part.
LOWER("lazuli::collective_permute", [](V self, Ranks /*group*/, Ranks replicas, Ranks pairs) {
  int64_t count = std::ssize(pairs) / 2;
  auto pair = [&](int64_t i) { return list({pairs[2 * i], pairs[2 * i + 1]}); };
  return sequenced(self, replicas, [&](V x) {
    return emit("stablehlo.collective_permute", {x}, x.type(),
                str("source_target_pairs = dense<[", join(range(0, count), pair), "]> : tensor<", count, "x2xi64>"));
  });
});

}  // namespace
}  // namespace lazuli::lowering
