// Run-time selection of the instruction set (ISA). The choice follows PyTorch's, so ATEN_CPU_CAPABILITY narrows it.
#pragma once

#include "kernels/cpu/simd/primitives.h"

namespace lazuli::kernels {

/// The inner loops for the widest instruction set available.
const Primitives& simd();

/// Whether the CPU has AVX512-VNNI, its instructions for products of int8.
bool has_vnni();

/// Whether `multiply_bfloat16` may be called: the CPU has AVX512-BF16 or AMX, and oneDNN is enabled.
bool has_bfloat16_gemm();

/// out = a * b, or out += a * b, by oneDNN's brgemm. `a` has dense rows of bfloat16, a multiple of 32 long. `b` is in
/// the VNNI layout that `Primitives::pack_vnni` writes. `out` has float rows.
void multiply_bfloat16(const Matrix& a, const Matrix& b, const Matrix& out, bool accumulate);

/// Ends a run of `multiply_bfloat16` on this thread, so that other code may configure the AMX tiles.
void release_bfloat16();

}  // namespace lazuli::kernels
