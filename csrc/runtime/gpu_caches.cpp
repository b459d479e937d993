#include "runtime/gpu_caches.h"

#include <cstdlib>
#include <fstream>
#include <iterator>

namespace lazuli::runtime {

GpuCaches::GpuCaches(const DiskCache& cache, const std::string& compiler)
    : cache_(cache), kernels_key_("kernels " + compiler), choices_(cache.subfolder("autotuner " + compiler)) {
  if (choices_.empty()) return;
  options_["xla_gpu_per_fusion_autotune_cache_dir"] = choices_.string();
  if (cache.read_only()) options_["xla_gpu_experimental_autotune_cache_mode"] = std::string("AUTOTUNE_CACHE_MODE_READ");

  std::error_code ignored;
  std::string scratch =
      (cache.read_only() ? std::filesystem::temp_directory_path(ignored) : choices_) / "kernels.XXXXXX";
  if (mkdtemp(scratch.data()) == nullptr) return;
  scratch_ = scratch;
  if (std::optional<std::string> kernels = cache.load(kernels_key_)) {
    if (!(std::ofstream(scratch_ / "kernels", std::ios::binary) << *kernels).flush()) return;
  }
  options_["xla_gpu_kernel_cache_file"] = (scratch_ / "kernels").string();
  options_["xla_gpu_enable_llvm_module_compilation_parallelism"] = true;  // XLA keeps kernels only with this.
}

GpuCaches::~GpuCaches() {
  std::error_code ignored;
  if (!scratch_.empty()) std::filesystem::remove_all(scratch_, ignored);
}

void GpuCaches::keep() const {
  constexpr size_t kMostBytes = size_t{64} << 20;  // Every compile reads and writes all of it.
  if (!options_.contains("xla_gpu_kernel_cache_file")) return;
  std::ifstream file(scratch_ / "kernels", std::ios::binary);
  std::string kernels(std::istreambuf_iterator<char>(file), {});
  if (kernels.size() > kMostBytes) return cache_.remove(kernels_key_);
  if (!kernels.empty()) cache_.store(kernels_key_, kernels);
}

void GpuCaches::discard() const {
  std::error_code ignored;
  if (!cache_.read_only()) std::filesystem::remove_all(choices_, ignored);
  cache_.remove(kernels_key_);
}

}  // namespace lazuli::runtime
