// Reductions, dot_general and sort: the ops that combine many elements. Dimensions are never negative here.
#pragma once

#include <optional>

#include "stablehlo/builder.h"

namespace lazuli::hlo {

/// Combines two tuples of scalars into one.
using Reducer = std::function<Values(const Values&, const Values&)>;

/// Reduces several operands of one shape together. `keepdim` leaves the reduced dimensions with size 1.
Values reduce(const Values& operands, const Values& initial, const Ints& dims, const Reducer& reducer,
              bool keepdim = false);

Value sum(const Value& x, const Ints& dims, bool keepdim = false);
Value prod(const Value& x, const Ints& dims, bool keepdim = false);
/// For bool, these are "any" and "all".
Value amax(const Value& x, const Ints& dims, bool keepdim = false);
Value amin(const Value& x, const Ints& dims, bool keepdim = false);

/// Empty lists mean ones for `strides` and `dilations`, and zeros for the padding.
struct Window {
  Ints sizes, strides{}, low{}, high{}, dilations{};
};

Values reduce_window(const Values& operands, const Values& initial, Window window, const Reducer& reducer);

/// That attribute, for a dot or a convolution.
std::string precision_config(DType operands);

struct DotDims {
  Ints contracting, batch{};
};

/// The result has the batch dimensions, then the other dimensions of `a`, then those of `b`. Its dtype is by default
/// the operands'; a wider one keeps the sums unrounded. Only two kinds of float8 may be mixed.
Value dot_general(const Value& a, const Value& b, const DotDims& a_dims, const DotDims& b_dims,
                  std::optional<DType> dtype = {});

/// Sorts all operands along `dim`, stably. `before` compares two tuples of scalars.
Values sort(const Values& operands, int64_t dim, const std::function<Value(const Values&, const Values&)>& before);

}  // namespace lazuli::hlo
