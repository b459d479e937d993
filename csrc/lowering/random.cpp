#include "lowering/random.h"

#include <cmath>

namespace lazuli::lowering {
namespace {

// MurmurHash3's finalizer.
Value mix_32(Value z) {
  z = (z ^ (z >> 16)) * 0x85EBCA6B;
  z = (z ^ (z >> 13)) * 0xC2B2AE35;
  return z ^ (z >> 16);
}

// `state` is the key plus a multiple of the increment. In 32 bits the states of different keys would soon overlap, so
// the key goes in twice.
Value bits_of(Value state, V key) {
  if (!target().has_64_bit_types) return mix_32(mix_32(state) ^ key);
  state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9;
  state = (state ^ (state >> 27)) * 0x94D049BB133111EB;
  return state ^ (state >> 31);
}

}  // namespace

Value random_bits(V key, const Ints& shape) {
  Value state = broadcast_to(key + kRandomIncrement, shape);
  uint64_t stride = 1;
  for (int64_t dim = std::ssize(shape) - 1; dim >= 0; --dim) {
    state = state + iota(state.type(), dim) * (stride * kRandomIncrement);
    stride *= shape[dim];
  }
  return bits_of(state, key);
}

Value fold_key(V key, V n) {
  Value bits = bitcast(key, DType::U64);
  return bitcast(bits_of(bits + convert(n + 1, DType::U64) * kRandomIncrement, bits), DType::I64);
}

Value random_uniform(V key, const Type& type) {
  int digits = target().emitted(type.dtype) == DType::F64 ? 53 : 24;
  int width = target().has_64_bit_types ? 64 : 32;
  Value top = convert(random_bits(key, type.shape) >> (width - digits), digits > 32 ? DType::I64 : DType::I32);
  return convert(top, type.dtype) * std::ldexp(1.0, -digits);
}

}  // namespace lazuli::lowering
