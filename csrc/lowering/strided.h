// Reads and writes of strided views. A storage's content is one N-d value, with the dense strides that it was
// written in: its layout. A view becomes reshapes, transposes, slices and broadcasts of it, and only as a last resort
// a gather.
#pragma once

#include <variant>

#include "stablehlo/builder.h"

namespace lazuli::lowering {

/// How a tensor's elements lie in its storage, apart from the offset.
struct Geometry {
  hlo::Type type;
  hlo::Ints strides;
  bool conjugated = false;
  bool negated = false;

  static Geometry contiguous(hlo::Type type);
  /// Dense, with its dimensions stored in `order`, outermost first.
  static Geometry ordered(hlo::Type type, const hlo::Ints& order);
  /// The dimensions by falling stride. Those of size 1 or stride 0, whose place is free, keep their position.
  hlo::Ints order() const;
  /// How many elements lie from the first to the last.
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
