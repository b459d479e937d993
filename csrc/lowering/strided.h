// Reads and writes of strided views, as `as_strided` defines them. A storage's content is one N-d value, and its layout
// is the dense strides that it was written with. A view is lowered to reshapes, transposes, slices and broadcasts of
// that value, and to a gather only as a last resort.
#pragma once

#include <variant>

#include "stablehlo/builder.h"

namespace lazuli::lowering {

/// A tensor's dtype, sizes, strides and conjugate and negative bits: all but the storage offset.
struct Geometry {
  hlo::Type type;
  hlo::Ints strides;
  bool conjugated = false;
  bool negated = false;

  static Geometry contiguous(hlo::Type type);
  /// Dense, with its dimensions stored in `order`, outermost first.
  static Geometry ordered(hlo::Type type, const hlo::Ints& order);
  /// The dimensions by decreasing stride. Those of size 1 or stride 0, which could go anywhere, keep their position.
  hlo::Ints order() const;
  /// Whether it has the contiguous strides, but for those of dimensions of size 1.
  bool is_row_major() const {
    int64_t expected = 1;
    for (size_t dim = strides.size(); dim-- > 0;) {
      if (strides[dim] != expected && type.shape[dim] != 1) return false;
      expected *= type.shape[dim] > 0 ? type.shape[dim] : 1;
    }
    return true;
  }
  /// The extent in storage, in elements, from the first element to the last.
  int64_t span() const;
  bool operator==(const Geometry&) const = default;
};

/// In elements of the view's dtype: a constant, or an int64 scalar.
using Offset = std::variant<int64_t, hlo::Value>;

hlo::Value read_strided(const hlo::Value& storage, const Geometry& layout, const Geometry& view, const Offset& offset);
/// The storage's new content, in the same layout.
hlo::Value write_strided(const hlo::Value& storage, const Geometry& layout, const Geometry& view, const Offset& offset,
                         const hlo::Value& update);

}  // namespace lazuli::lowering
