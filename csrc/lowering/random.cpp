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

bool has_32_bits(V x) { return target().emitted(x.dtype()) == DType::U32; }

// `state` is a key plus a multiple of the increment. In 32 bits the states of different keys would soon overlap, so
// more of the key goes in.
Value bits_of(Value state, V salt) {
  if (has_32_bits(state)) return mix_32(mix_32(state) ^ salt);
  state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9;
  state = (state ^ (state >> 27)) * 0x94D049BB133111EB;
  return state ^ (state >> 31);
}

Value states(V key, const Ints& shape, const Chunk* rows = nullptr) {
  Value state = broadcast_to(key + kRandomIncrement, shape);
  uint64_t stride = 1;
  for (int64_t dim = std::ssize(shape) - 1; dim >= 0; --dim) {
    bool is_chunk = rows != nullptr && dim + 2 == std::ssize(shape);
    Value position = iota(state.type(), dim);
    state = state + (is_chunk ? rows->among_all(position) : position) * (stride * kRandomIncrement);
    stride *= is_chunk ? rows->length() : shape[dim];
  }
  return state;
}

Value to_uniform(V bits, DType dtype) {
  int digits = target().emitted(dtype) == DType::F64 ? 53 : 24;
  Value top = convert(bits >> ((has_32_bits(bits) ? 32 : 64) - digits), digits > 32 ? DType::I64 : DType::I32);
  return convert(top, dtype) * std::ldexp(1.0, -digits);
}

}  // namespace

Value random_bits(V key, const Ints& shape) { return bits_of(states(key, shape), key); }

Value fold_key(V key, V n) {
  Value bits = bitcast(key, DType::U64);
  return bitcast(bits_of(bits + convert(n + 1, DType::U64) * kRandomIncrement, bits), DType::I64);
}

Value random_uniform(V key, const Type& type) { return to_uniform(random_bits(key, type.shape), type.dtype); }

Value dropout_uniform(V key, const Type& type, const Chunk* rows) {
  int64_t draws = rows == nullptr ? type.numel() : type.numel() / type.shape.end()[-2] * rows->length();
  if (!target().is_accelerator || has_32_bits(key) || draws > UINT32_MAX)
    return to_uniform(bits_of(states(key, type.shape, rows), key), type.dtype);
  Value bits = bits_of(states(convert(key, DType::U32), type.shape, rows), convert(key >> 32, DType::U32));
  return convert(to_uniform(bits, DType::F32), type.dtype);
}

}  // namespace lazuli::lowering
