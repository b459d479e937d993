#include "runtime/cpu/block_cache.h"

#include <malloc.h>

#include <cstdlib>
#include <map>
#include <mutex>

#include "runtime/cpu/host.h"
#include "runtime/cpu/patched_imports.h"
#include "runtime/runtime.h"

namespace lazuli::runtime {
namespace {

constexpr size_t kSmallestBlock = size_t{64} << 10;
constexpr uint64_t kLaunchesKept = 8;  // A step may be a few graphs.

struct FreeBlock {
  void* address;
  uint64_t freed_at;
};

struct Cache {
  std::mutex mutex;
  std::multimap<size_t, FreeBlock> blocks;
  uint64_t launches = 0;
  bool installed = false;

  template <typename Predicate>
  void free_if(Predicate unwanted) {
    std::erase_if(blocks, [&](const auto& entry) {
      if (!unwanted(entry.first, entry.second)) return false;
      std::free(entry.second.address);
      return true;
    });
  }
};

Cache& cache() {
  static auto* instance = new Cache;
  return *instance;
}

void* take_block(size_t alignment, size_t size) {
  std::lock_guard lock(cache().mutex);
  auto& blocks = cache().blocks;
  for (auto it = blocks.lower_bound(size); it != blocks.end() && it->first <= size + size / 8; ++it) {
    void* address = it->second.address;
    if (reinterpret_cast<uintptr_t>(address) % alignment != 0) continue;
    blocks.erase(it);
    return address;
  }
  // Free as many bytes of unused blocks as are about to be allocated, so that the cache adds little to the peak.
  size_t released = 0;
  cache().free_if([&](size_t bytes, const FreeBlock& block) {
    if (released >= size || (block.freed_at + 1 >= cache().launches && bytes < 64 * kHugePage)) return false;
    released += bytes;
    return true;
  });
  return nullptr;
}

int cached_memalign(void** address, size_t alignment, size_t size) {
  if (void* cached = size >= kSmallestBlock && !forked() ? take_block(alignment, size) : nullptr) {
    *address = cached;
    return 0;
  }
  if (size < 2 * kHugePage) return posix_memalign(address, alignment, size);
  int error = posix_memalign(address, std::max(alignment, kHugePage), size);
  if (error == 0) ask_for_huge_pages(*address, size);
  return error;
}

void cached_free(void* address) {
  // XLA's buffers are aligned to 64 bytes; most else that jaxlib frees is not, and is not worth measuring.
  size_t size = reinterpret_cast<uintptr_t>(address) % 64 == 0 ? malloc_usable_size(address) : 0;
  if (size < kSmallestBlock || forked()) return std::free(address);
  std::lock_guard lock(cache().mutex);
  cache().blocks.emplace(size, FreeBlock{address, cache().launches});
}

}  // namespace

void install_block_cache() {
  cache().installed = redirect_import("posix_memalign", reinterpret_cast<void*>(cached_memalign)) &&
                      redirect_import("free", reinterpret_cast<void*>(cached_free));
}

bool block_cache_installed() { return cache().installed; }

void age_cached_blocks() {
  std::lock_guard lock(cache().mutex);
  uint64_t now = ++cache().launches;
  cache().free_if([&](size_t /*size*/, const FreeBlock& block) { return block.freed_at + kLaunchesKept < now; });
}

void free_cached_blocks() {
  std::lock_guard lock(cache().mutex);
  cache().free_if([](size_t /*size*/, const FreeBlock& /*block*/) { return true; });
  malloc_trim(0);
}

int64_t cached_bytes() {
  std::lock_guard lock(cache().mutex);
  size_t total = 0;
  for (const auto& [size, block] : cache().blocks) total += size;
  return static_cast<int64_t>(total);
}

}  // namespace lazuli::runtime
