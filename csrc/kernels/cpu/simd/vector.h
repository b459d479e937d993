// A SIMD vector of floats, as wide as the instruction set being compiled for, and the functions on it. Each build of
// primitives.cpp has its own copy, in the namespace that LAZULI_ISA names.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

namespace lazuli::kernels::LAZULI_ISA {

#if defined(__AVX512F__)
constexpr int64_t kLanes = 16;
#elif defined(__AVX2__)
constexpr int64_t kLanes = 8;
#else
constexpr int64_t kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using HalfBits = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));
using Words = int32_t __attribute__((vector_size(4 * kLanes)));
using BFloat16 = uint16_t;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>();

inline Vec splat(float x) { return x - Vec{}; }

/// The vector whose lane i is `lane(i)`. Compilers turn this into one conversion instruction where they can.
template <class Vector, int... kLane>
[[gnu::always_inline]] inline Vector from_lanes(std::integer_sequence<int, kLane...> /*lanes*/, auto lane) {
  return Vector{lane(kLane)...};
}

/// Lane i of the result is lane `source(i)` of a followed by b. `source` captures nothing.
template <class Source, int... kLane>
[[gnu::always_inline]] inline Vec shuffle(std::integer_sequence<int, kLane...> /*lanes*/, Vec a, Vec b,
                                          Source /*source*/) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Source()(kLane)...);
#else
  return __builtin_shuffle(a, b, Bits{static_cast<uint32_t>(Source()(kLane))...});
#endif
}

/// Calls `body(0)` to `body(kCount - 1)` with no loop, so that arrays indexed by it can stay in registers.
template <int kCount>
[[gnu::always_inline]] inline void unrolled(auto body) {
#pragma GCC unroll 16
  for (int i = 0; i < kCount; ++i) body(i);
}

/// Reads `count` elements; the other lanes are zero.
template <class T>
[[gnu::always_inline]] inline Vec load(const T* from, int64_t count = kLanes) {
  std::conditional_t<sizeof(T) == 4, Vec, std::conditional_t<sizeof(T) == 2, HalfBits, Bytes>> raw = {};
  std::memcpy(&raw, from, count * sizeof(T));
  if constexpr (std::is_same_v<T, float>) {
    return raw;
  } else if constexpr (std::is_same_v<T, int8_t>) {
    return __builtin_convertvector(from_lanes<Words>(kEachLane, [&](int i) -> int32_t { return raw[i]; }), Vec);
  } else {
    return __builtin_bit_cast(Vec, from_lanes<Bits>(kEachLane, [&](int i) -> uint32_t { return raw[i]; }) << 16U);
  }
}

/// The nearest bfloat16, ties to even, in the low half of each integer.
template <class Integers>
[[gnu::always_inline]] inline Integers round_to_bfloat16(auto x) {
  const auto bits = __builtin_bit_cast(Integers, x);
  return (bits & 0x7FFFFFFFU) > 0x7F800000 ? 0x7FC0 : (bits + 0x7FFFU + ((bits >> 16U) & 1U)) >> 16U;
}

[[gnu::always_inline]] inline void store(float* to, Vec x, int64_t count = kLanes) {
  std::memcpy(to, &x, count * sizeof(float));
}

/// Stores a vector that was loaded from `From`, rounding only if that is wider.
template <class From, class To>
[[gnu::always_inline]] inline void store_loaded(To* to, Vec x) {
  if constexpr (std::is_same_v<To, float>) {
    store(to, x);
  } else {
    const Bits bits = std::is_same_v<From, float> ? round_to_bfloat16<Bits>(x) : __builtin_bit_cast(Bits, x) >> 16U;
    const HalfBits halves = __builtin_convertvector(bits, HalfBits);
    std::memcpy(to, &halves, sizeof(halves));
  }
}

/// Calls `body(i, count)` for each vector of [0, n). Only the last has fewer than kLanes elements.
[[gnu::always_inline]] inline void for_each_vector(int64_t n, auto body) {
  int64_t i = 0;
  for (; i + kLanes <= n; i += kLanes) body(i, kLanes);
  if (i < n) body(i, n - i);
}

/// `x`, with `filler` in the lanes from `count` on.
[[gnu::always_inline]] inline Vec first_lanes(Vec x, int64_t count, float filler = 0) {
  if (count == kLanes) return x;
  const Vec lane = from_lanes<Vec>(kEachLane, [](int i) { return static_cast<float>(i); });
  return lane < static_cast<float>(count) ? x : splat(filler);
}

template <int kDistance = kLanes / 2>
[[gnu::always_inline]] inline float reduce_lanes(Vec x, auto combine) {
  if constexpr (kDistance == 0) {
    return x[0];
  } else {
    const Vec rotated = shuffle(kEachLane, x, x, [](int i) { return (i + kDistance) % kLanes; });
    return reduce_lanes<kDistance / 2>(combine(x, rotated), combine);
  }
}

/// Reduces the vectors `term(i, count)` that cover [0, n). Four accumulators hide the latency of `combine`.
[[gnu::always_inline]] inline float reduce(int64_t n, float identity, auto combine, auto term) {
  Vec accumulators[4] = {splat(identity), splat(identity), splat(identity), splat(identity)};
  int64_t i = 0;
  for (; i + 4 * kLanes <= n; i += 4 * kLanes) {
    unrolled<4>([&](int j) { accumulators[j] = combine(accumulators[j], term(i + j * kLanes, kLanes)); });
  }
  for_each_vector(n - i, [&](int64_t j, int64_t count) {
    accumulators[0] = combine(accumulators[0], first_lanes(term(i + j, count), count, identity));
  });
  return reduce_lanes(combine(combine(accumulators[0], accumulators[1]), combine(accumulators[2], accumulators[3])),
                      combine);
}

[[gnu::always_inline]] inline float sum_of(int64_t n, auto term) {
  return reduce(n, 0, [](Vec a, Vec b) { return a + b; }, term);
}

/// e^x = 2^n e^r for x below 70, with a minimax polynomial for |r| <= ln(2) / 2. Far below zero, 2^n is exactly 0.
[[gnu::always_inline]] inline Vec exponential(Vec x) {
  constexpr int kExtra = 25;  // Doublings, which the last step takes back, so that it can give a denormal number.
  // Adding this rounds to an integer, and leaves that plus the exponent's bias in the low bits.
  constexpr float kRounder = 0x1.8p23F + 127 + kExtra;
  constexpr float kLeast = -0.693147F * (127 + kExtra);
  x = splat(kLeast) > x ? splat(kLeast) : x;
  const Vec shifted = x * 1.44269504F + kRounder;
  const Vec n = shifted - kRounder;
  const Vec r = (x - n * 0.693145752F) - n * 1.42860677e-6F;
  const Vec power = __builtin_bit_cast(Vec, __builtin_bit_cast(Bits, shifted) << 23U);
  // Estrin's scheme, whose dependency chain is half as long as that of Horner's rule.
  const Vec square = r * r;
  const Vec tail =
      (0.499999934F + 0.166665204F * r) + square * ((0.04166839F + 0.00836873971F * r) + 0.0013814574F * square);
  return (1 + (r + square * tail)) * power * (1.0F / (1 << kExtra));
}

/// Swaps the off-diagonal blocks of kBlock x kBlock lanes, then those twice as large, and so on.
template <int kBlock>
[[gnu::always_inline]] inline void swap_blocks(Vec (&rows)[kLanes]) {
  if constexpr (kBlock < kLanes) {
    unrolled<kLanes>([&](int r) {
      if (r / kBlock % 2 != 0) return;
      const Vec a = rows[r];
      const Vec b = rows[r + kBlock];
      rows[r] = shuffle(kEachLane, a, b, [](int i) { return i / kBlock % 2 != 0 ? kLanes + i - kBlock : i; });
      rows[r + kBlock] = shuffle(kEachLane, a, b, [](int i) { return i + (i / kBlock % 2 != 0 ? kLanes : kBlock); });
    });
    swap_blocks<2 * kBlock>(rows);
  }
}

/// Interleaves the first (kFrom = 0) or last (kFrom = 2) two of every four lanes of a and b.
template <int kFrom>
[[gnu::always_inline]] inline Vec interleave(Vec a, Vec b) {
  return shuffle(kEachLane, a, b, [](int i) { return i % 2 * kLanes + i / 4 * 4 + kFrom + i % 4 / 2; });
}

[[gnu::always_inline]] inline void transpose(Vec (&rows)[kLanes]) {
  unrolled<kLanes / 2>([&](int round) {  // Two rounds transpose the 4 x 4 blocks of four rows.
    Vec* four = rows + round / 2 * 4;
    const Vec mixed[4] = {interleave<0>(four[0], four[2]), interleave<2>(four[0], four[2]),
                          interleave<0>(four[1], four[3]), interleave<2>(four[1], four[3])};
    unrolled<4>([&](int i) { four[i] = mixed[i]; });
  });
  swap_blocks<4>(rows);
}

}  // namespace lazuli::kernels::LAZULI_ISA
