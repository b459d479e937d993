// Counter-based random numbers, as `random_bits_at` defines them. A draw fuses and shards like any elementwise op, and
// a kernel can reproduce it. A platform without 64-bit types has 32-bit keys, and another hash.
#pragma once

#include "lowering/chunks.h"

namespace lazuli::lowering {

/// uint64 bits. `key` is a uint64 scalar.
Value random_bits(V key, const Ints& shape);
/// The key for iteration `n` of a loop: element n of `key`'s bits. All three are int64 scalars.
Value fold_key(V key, V n);
/// Uniform in [0, 1): the top 24 bits for float32, the top 53 for float64.
Value random_uniform(V key, const Type& type);
/// The same on the CPU platform. An accelerator emulates 64-bit arithmetic, so its masks come from the 32-bit hash.
/// With `rows`, it draws that chunk of the last dimension but one.
Value dropout_uniform(V key, const Type& type, const Chunk* rows = nullptr);

}  // namespace lazuli::lowering
