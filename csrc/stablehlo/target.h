// What a module is built for. The builder and the lowerings ask this, and never the platform's name.
#pragma once

#include <string_view>

#include "stablehlo/type.h"

namespace lazuli::hlo {

/// The defaults suit an accelerator of which nothing is known.
struct Target {
  /// If not, the cores are the host's: our kernels surround the fusions, and 64-bit arithmetic costs no more.
  bool is_accelerator = true;
  /// XLA's CPU compiler, in a plugin too, needs other forms of sums and grouped convolutions.
  bool has_xla_cpu_compiler = false;
  /// If not, values keep their dtypes, and only the module has the narrow ones.
  bool has_64_bit_types = true;
  /// The compiler hands the bias of a low-precision product to a library, which adds it before rounding. Elsewhere the
  /// product must be float32. A convolution is rounded before its bias there, as in eager on CUDA.
  bool fuses_bias = false;
  /// Convolutions go to cuDNN, which wants their weights channels last, forward and backward.
  bool has_cudnn = false;
  /// The compiler computes several reductions in one kernel, so a mean and a variance can take one pass.
  bool reads_norms_once = false;
  /// The compiler may change the values of the ops being built, unless it gets the forms in safeguards.h.
  bool needs_safeguards = true;
  /// The SPMD partitioner will see the ops being built.
  bool partitioned = false;
  /// The `precision_config` of the float32 dots and convolutions being built: "DEFAULT", "HIGH" or "HIGHEST".
  std::string_view precision = "DEFAULT";

  DType emitted(DType dtype) const { return has_64_bit_types ? dtype : narrowed(dtype); }
  Type emitted(const Type& type) const { return {emitted(type.dtype), type.shape}; }
  std::string_view precision_for(DType dtype) const { return real_dtype(dtype) == DType::F32 ? precision : "DEFAULT"; }
};

inline constexpr Target kCpuPlatform{.is_accelerator = false, .has_xla_cpu_compiler = true};
inline constexpr Target kCudaPlatform{.fuses_bias = true, .has_cudnn = true, .reads_norms_once = true};

}  // namespace lazuli::hlo
