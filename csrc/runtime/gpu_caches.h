// The caches of XLA's GPU compiler, in the disk cache's folder: the autotuner's choices, and compiled kernels. Unlike a
// program, they also serve other graphs that have some of the same shapes. One of these lives for one compile.
//
// XLA rewrites its file of kernels in place and trusts what it reads. So it gets a private copy of an ordinary entry,
// which is stored again afterwards. The autotuner writes a file for each choice, atomically, in a folder of its own.
#pragma once

#include "config/settings.h"
#include "runtime/disk_cache.h"

namespace lazuli::runtime {

class GpuCaches {
 public:
  /// `compiler` is all that their content depends on.
  GpuCaches(const DiskCache& cache, const std::string& compiler);
  ~GpuCaches();
  GpuCaches(GpuCaches&&) = delete;

  /// Empty if the folder cannot be used.
  const CompileOptions& options() const { return options_; }
  /// After a compile that succeeded, and after one that succeeded only without them.
  void keep() const;
  void discard() const;

 private:
  const DiskCache& cache_;
  std::string kernels_key_;
  std::filesystem::path choices_, scratch_;
  CompileOptions options_;
};

}  // namespace lazuli::runtime
