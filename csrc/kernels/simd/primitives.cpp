// The table of inner loops for one instruction set. This file is compiled once for each.
#include "kernels/simd/primitives.h"

#include "kernels/simd/products.h"
#include "kernels/simd/rows.h"

namespace lazuli::kernels::LAZULI_ISA {

constinit const Primitives kPrimitives = {
    .panel_width = kPanelWidth,
    .copy = copy,
    .pack = pack,
    .multiply = multiply,
    .dots = dots,
    .combine_rows = combine_rows,
    .pair = pair,
    .max = max,
    .sum = sum,
    .dot = dot,
    .exp = exp,
    .rescale = rescale,
    .product = product,
    .add = add,
    .dropout = dropout,
    .forbid = forbid,
    .gelu_backward = gelu_backward,
    .squares = squares,
    .normalize = normalize,
    .normalize_backward = normalize_backward,
    .adam = adam,
    .column_sums = column_sums,
    .column_products = column_products,
    .column_affine = column_affine,
};

}  // namespace lazuli::kernels::LAZULI_ISA
