// The table of inner loops for one instruction set. This file is compiled once for each.
#include "kernels/cpu/simd/primitives.h"

#include "kernels/cpu/simd/elementwise.h"
#include "kernels/cpu/simd/gemm.h"
#include "kernels/cpu/simd/recurrent.h"
#include "kernels/cpu/simd/rowwise.h"

namespace lazuli::kernels::LAZULI_ISA {

constinit const Primitives kPrimitives = {
    .panel_width = kPanelWidth,
    .copy = copy,
    .pack = pack,
    .multiply = multiply,
    .gemv = gemv,
    .gemv_transposed = gemv_transposed,
    .pack_vnni = pack_vnni,
    .max = max,
    .sum = sum,
    .dot = dot,
    .exp = exp,
    .rescale = rescale,
    .mul = mul,
    .add = add,
    .elementwise = elementwise,
    .dropout = dropout,
    .additive_mask = additive_mask,
    .gelu = gelu,
    .gelu_backward = gelu_backward,
    .squared_deviations = squared_deviations,
    .normalize = normalize,
    .normalize_backward = normalize_backward,
    .adam = adam,
    .sum_products = sum_products,
    .cell_step = cell_step,
    .cell_step_backward = cell_step_backward,
    .column_sums = column_sums,
    .column_products = column_products,
    .column_affine = column_affine,
};

}  // namespace lazuli::kernels::LAZULI_ISA
