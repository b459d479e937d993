#include "runtime/block_cache.h"

#include <link.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <map>
#include <mutex>
#include <span>
#include <string_view>

#include "runtime/runtime.h"

namespace lazuli::runtime {
namespace {

constexpr size_t kSmallestBlock = size_t{64} << 10;
constexpr size_t kHugePage = size_t{2} << 20;
constexpr uint64_t kLaunchesKept = 8;  // A step may be a few graphs.

struct Block {
  void* address;
  uint64_t freed_at;
};

struct Cache {
  std::mutex mutex;
  std::multimap<size_t, Block> blocks;
  uint64_t launches = 0;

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
  // Give back as much as is about to be taken, of what no current run has used, so that the cache adds little to the
  // peak.
  size_t released = 0;
  cache().free_if([&](size_t bytes, const Block& block) {
    if (released >= size || (block.freed_at + 1 >= cache().launches && bytes < 64 * kHugePage)) return false;
    released += bytes;
    return true;
  });
  return nullptr;
}

int allocate(void** address, size_t alignment, size_t size) {
  if (void* cached = size >= kSmallestBlock && !forked() ? take_block(alignment, size) : nullptr) {
    *address = cached;
    return 0;
  }
  if (size < 2 * kHugePage) return posix_memalign(address, alignment, size);
  int error = posix_memalign(address, std::max(alignment, kHugePage), size);
  if (error == 0) madvise(*address, size, MADV_HUGEPAGE);
  return error;
}

void release(void* address) {
  // XLA's buffers are aligned to 64 bytes; most else that jaxlib frees is not, and is not worth measuring.
  size_t size = reinterpret_cast<uintptr_t>(address) % 64 == 0 ? malloc_usable_size(address) : 0;
  if (size < kSmallestBlock || forked()) return std::free(address);
  std::lock_guard lock(cache().mutex);
  cache().blocks.emplace(size, Block{address, cache().launches});
}

// Points the library's entries for the two functions at ours.
// NOLINTBEGIN(performance-no-int-to-ptr): ELF gives addresses as integers.
int redirect(dl_phdr_info* library, size_t /*size*/, void* /*unused*/) {
  if (!std::string_view(library->dlpi_name).ends_with("/libjax_common.so")) return 0;
  std::map<int64_t, uintptr_t> dynamic;
  uintptr_t read_only_begin = 0;
  uintptr_t read_only_end = 0;
  for (const ElfW(Phdr) & header : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
    uintptr_t address = library->dlpi_addr + header.p_vaddr;
    if (header.p_type == PT_GNU_RELRO)
      std::tie(read_only_begin, read_only_end) = std::pair(address, address + header.p_memsz);
    if (header.p_type != PT_DYNAMIC) continue;
    for (const auto* entry = reinterpret_cast<ElfW(Dyn)*>(address); entry->d_tag != DT_NULL; ++entry) {
      dynamic[entry->d_tag] = entry->d_un.d_val;
    }
  }
  if (dynamic[DT_PLTREL] != DT_RELA || dynamic[DT_JMPREL] < library->dlpi_addr) return 1;

  const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(dynamic[DT_SYMTAB]);
  const auto* imports = reinterpret_cast<const ElfW(Rela)*>(dynamic[DT_JMPREL]);
  const auto page_size = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  for (const ElfW(Rela) & entry : std::span(imports, dynamic[DT_PLTRELSZ] / sizeof(ElfW(Rela)))) {
    std::string_view name =
        reinterpret_cast<const char*>(dynamic[DT_STRTAB]) + symbols[ELF64_R_SYM(entry.r_info)].st_name;
    if (name != "posix_memalign" && name != "free") continue;
    uintptr_t slot = library->dlpi_addr + entry.r_offset;
    void* page = reinterpret_cast<void*>(slot / page_size * page_size);
    if (mprotect(page, page_size, PROT_READ | PROT_WRITE) != 0) continue;
    *reinterpret_cast<void**>(slot) =
        name == "free" ? reinterpret_cast<void*>(release) : reinterpret_cast<void*>(allocate);
    if (slot >= read_only_begin && slot < read_only_end / page_size * page_size) mprotect(page, page_size, PROT_READ);
  }
  return 1;
}
// NOLINTEND(performance-no-int-to-ptr)

}  // namespace

void install_block_cache() { dl_iterate_phdr(redirect, nullptr); }

void age_cached_blocks() {
  std::lock_guard lock(cache().mutex);
  uint64_t now = ++cache().launches;
  cache().free_if([&](size_t /*size*/, const Block& block) { return block.freed_at + kLaunchesKept < now; });
}

int64_t cached_bytes() {
  std::lock_guard lock(cache().mutex);
  size_t total = 0;
  for (const auto& [size, block] : cache().blocks) total += size;
  return static_cast<int64_t>(total);
}

}  // namespace lazuli::runtime
