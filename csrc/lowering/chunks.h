// A loop over chunks of rows, for ops whose intermediate values would be far larger than their operands.
#pragma once

#include "lowering/numerics.h"

namespace lazuli::lowering {

/// All chunks have one size, so the last may overlap the one before it.
class Chunk {
 public:
  Chunk(int64_t length, int64_t size, Value index) : length_(length), size_(size), index_(std::move(index)) {}

  /// Positions in the chunk, as positions among all rows.
  Value among_all(V rows) const { return size_ == length_ ? rows : rows + convert(start(), rows.dtype()); }
  int64_t length() const { return length_; }
  /// The chunk of `x` along `dim`, unless `x` broadcasts there.
  Value of(V x, int64_t dim) const {
    if (size_ == length_ || x.size(dim) == 1) return x;
    return dynamic_slice(x, starts(x, dim), replace_at(x.shape(), dim, size_));
  }
  /// `whole`, with this chunk of it replaced.
  Value put(V whole, V part, int64_t dim) const {
    Value converted = convert(part, whole.dtype());
    return size_ == length_ ? converted : dynamic_update_slice(whole, converted, starts(whole, dim));
  }
  /// For a sum over all rows: zero in those that an earlier chunk had.
  Value unless_repeated(V part, int64_t dim) const {
    if (length_ % size_ == 0) return part;
    return where(iota({DType::I32, part.shape()}, dim) + start() >= index_ * size_, part, 0);
  }
  /// `total + part`
  Value add(V total, V part) const { return size_ == length_ ? part : total + part; }

 private:
  Value start() const { return min(index_ * size_, length_ - size_); }
  Values starts(V x, int64_t dim) const {
    Values all(x.rank(), constant(DType::I32, 0));
    all[dim] = start();
    return all;
  }

  int64_t length_, size_;
  Value index_;
};

/// Folds `step` over chunks of at most `most` of `length` rows. The state starts as zeros.
inline Values fold_chunks(int64_t length, int64_t most, const Types& state,
                          const std::function<Values(const Chunk&, const Values&)>& step) {
  int64_t count = target().partitioned ? 1 : (length + most - 1) / most;  // A slice would gather the shards.
  int64_t size = (length + count - 1) / count;
  Values values = map_vector(state, [](const Type& type) { return full(type, 0); });
  auto at = [&](V index, const Values& now) { return step({length, size, index}, now); };
  return count == 1 ? at(constant(DType::I32, 0), values) : repeat(count, values, at);
}

}  // namespace lazuli::lowering
