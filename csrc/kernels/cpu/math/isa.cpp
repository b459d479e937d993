// The only file in math/ that includes PyTorch, for its CPU capability and for oneDNN's brgemm micro-kernel.
#include "kernels/cpu/math/isa.h"

#include <ATen/Context.h>
#include <ATen/Version.h>
#include <ATen/native/CPUBlas.h>

#include <algorithm>
#include <vector>

namespace lazuli::kernels {
namespace {

const Primitives& choose_primitives() {
#ifdef __x86_64__
  if (at::get_cpu_capability() == "AVX512") return avx512::kPrimitives;
  if (at::get_cpu_capability() == "AVX2") return avx2::kPrimitives;
#endif
  return portable::kPrimitives;
}

bool cpu_multiplies_bfloat16() {
#ifdef __x86_64__
  return at::get_cpu_capability() == "AVX512" && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

/// Probes brgemm: PyTorch does not say whether it was built with it, or which instructions it may use.
bool bfloat16_gemm_works() {
  constexpr int64_t kSize = 32;
  std::vector<at::BFloat16> a(kSize, 1);
  std::vector<at::BFloat16> b(kSize * kSize, 0);
  std::vector<float> out(kSize);
  b[3] = 5;  // Row 1, column 1.
  try {
    multiply_bfloat16({a.data(), Element::kBFloat16, {1, kSize}, {kSize, 1}},
                      {b.data(), Element::kBFloat16, {kSize / 2, 2 * kSize}, {2 * kSize, 1}},
                      float_matrix(out.data(), 1, kSize, kSize), false);
  } catch (const std::exception&) {
    return false;
  }
  release_bfloat16();
  return out[1] == 5 && std::ranges::count(out, 0) == kSize - 1;
}

}  // namespace

const Primitives& simd() {
  static const Primitives& chosen = choose_primitives();
  return chosen;
}

bool has_vnni() {
#ifdef __x86_64__
  return at::get_cpu_capability() == "AVX512" && __builtin_cpu_supports("avx512vnni");
#else
  return false;
#endif
}

bool has_bfloat16_gemm() {
  if (!at::globalContext().userEnabledMkldnn()) return false;
  static const bool works = cpu_multiplies_bfloat16() && bfloat16_gemm_works();
  return works;
}

void multiply_bfloat16(const Matrix& a, const Matrix& b, const Matrix& out, bool accumulate) {
  at::native::cpublas::brgemm(out.rows.size, out.cols.size, a.cols.size, a.rows.stride, b.rows.stride / 2,
                              out.rows.stride, accumulate, static_cast<const at::BFloat16*>(a.data),
                              static_cast<const at::BFloat16*>(b.data), out.row(0), /*is_vnni=*/true);
}

void release_bfloat16() { at::native::cpublas::brgemm_release(/*is_vnni=*/true); }

}  // namespace lazuli::kernels
