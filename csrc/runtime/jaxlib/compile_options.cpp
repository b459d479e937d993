// What each of XLA's compilers is told.
#include "runtime/jaxlib/client.h"

namespace lazuli::runtime {
namespace {

CompileOptions cpu_options(const Client& c, const hlo::Module& module, const Placement& placement) {
  // This pass would drop the barriers of the safeguards, and those that keep recomputation apart from the forward pass.
  std::string disabled = "cse_barrier_expander";
  // This one compiles a small loop as a single function, which can hold no barrier. XLA's own loops have none.
  if (module.has("stablehlo.while")) disabled += ",small-while-loop-hoisting";
  CompileOptions options;
  if (placement.partitioned) {  // By default, all of FSDP's weights and gradients would be whole at once.
    disabled += ",cpu-all-reduce-combiner";
    options["xla_cpu_enable_concurrency_optimized_scheduler"] = false;
  }
  options["xla_disable_hlo_passes"] = disabled;
  // What becomes of denormal numbers is left to the processor's mode. The plugin's older XLA lacks the option.
  if (c.config.platform == "CPU") options["xla_cpu_ftz"] = false;
  // The older code generator compiles twice as fast, runs no slower, and is the one that heeds the vector width.
  constexpr int kPjrtOfJaxlib0_10 = 112;
  bool has_older_generator = c.config.platform == "CPU"
                                 ? !jaxlib_is_at_least(0, 11)
                                 : c.client.attr("pjrt_c_api_minor_version").cast<int>() <= kPjrtOfJaxlib0_10;
  if (has_older_generator) options["xla_cpu_use_fusion_emitters"] = false;
  // The YNNPACK fusions give wrong sums past 32,768 columns, drop NaN from maxima, and crash at rank 7.
  options["xla_cpu_experimental_ynn_fusion_type"] = std::string();
#ifdef __x86_64__
  // Without the instructions, XLA's 512-bit maths routines can crash.
  if (__builtin_cpu_supports("avx512f")) options["xla_cpu_prefer_vector_width"] = int64_t{512};
#endif
  return options;
}

const CompileOptions& common_options() {
  static const CompileOptions kOptions{{"xla_allow_excess_precision", false}};  // Round each bf16 result, as in eager.
  return kOptions;
}

}  // namespace

CompileOptions cuda_options(const Placement& placement, bool deterministic) {
  CompileOptions options = common_options();
  // Only cuBLAS's products take their bias before rounding, and are padded to sizes that suit the tensor cores.
  options["xla_gpu_enable_triton_gemm"] = false;
  // Merging the products of one input would copy their weights, and part each from its bias and its activation.
  options["xla_gpu_dot_merger_threshold_mb"] = int64_t{0};
  // XLA's own list, and convolutions, each of which would end the step's CUDA graph.
  options["xla_gpu_enable_command_buffer"] =
      std::string("FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION,CONVOLUTION");
  if (deterministic) options["xla_gpu_exclude_nondeterministic_ops"] = true;
  // Otherwise each process waits for the others to compile the same module, and a replica's graphs are its own.
  if (!placement.partitioned) options["xla_gpu_shard_autotuning"] = false;
  return options;
}

CompileOptions compile_options(const Client& c, const hlo::Module& module, const Placement& placement,
                               const Executable::Options& given) {
  CompileOptions options = given.custom;  // A merge keeps what is there.
  if (c.has_xla_cpu_compiler) {
    options.merge(cpu_options(c, module, placement));
  } else if (c.config.platform == "CUDA") {
    options.merge(cuda_options(placement, given.deterministic));
  }
  options.merge(CompileOptions(common_options()));
  return options;
}

}  // namespace lazuli::runtime
