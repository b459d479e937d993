#include "runtime/cpu/arena.h"

#include <sys/mman.h>

#include <atomic>
#include <map>
#include <mutex>
#include <set>
#include <unordered_map>

#include "runtime/cpu/host.h"
#include "runtime/runtime.h"

namespace lazuli::runtime {
namespace {

constexpr size_t kLeastMapping = 64 * kHugePage;
constexpr size_t kAlignment = 64;

size_t rounded_up(size_t bytes, size_t multiple) { return (bytes + multiple - 1) / multiple * multiple; }

// Best fit, with free neighbours merged.
class Arena {
 public:
  /// Null if the system has no room.
  void* allocate(size_t bytes) {
    std::lock_guard lock(mutex_);
    bytes = rounded_up(bytes, kAlignment) + kAlignment;  // So that equal arrays fall into different cache sets.
    auto fit = by_size_.lower_bound({bytes, nullptr});
    if (fit == by_size_.end() && !grow(bytes)) return nullptr;
    auto [size, start] = *by_size_.lower_bound({bytes, nullptr});
    take_free(start);
    if (size > bytes) add_free(start + bytes, size - bytes);
    used_[start] = {bytes, 1};
    for_each_page(start, bytes, [&](char* page) {
      if (blocks_in_page_[page]++ == 0) idle_.erase(page);
    });
    peak_ = std::max(peak_, blocks_in_page_.size());
    release_down_to(peak_ + peak_ / 32 + 2 - blocks_in_page_.size());
    return start;
  }

  /// False if the block is not the arena's.
  bool free(void* block) {
    std::lock_guard lock(mutex_);
    auto* start = static_cast<char*>(block);
    auto entry = used_.find(start);
    if (entry == used_.end()) return false;
    if (--entry->second.owners > 0) return true;
    size_t bytes = used_.extract(entry).mapped().bytes;
    for_each_page(start, bytes, [&](char* page) {
      if (--blocks_in_page_[page] > 0) return;
      blocks_in_page_.erase(page);
      idle_.insert(page);
    });
    if (free_.contains(start + bytes)) bytes += take_free(start + bytes);
    if (auto before = std::make_reverse_iterator(free_.lower_bound(start));
        before != free_.rend() && before->first + before->second == start) {
      start = before->first;
      bytes += take_free(start);
    }
    add_free(start, bytes);
    idle_pages = idle_.size();
    return true;
  }

  bool share(void* block, size_t bytes) {
    std::lock_guard lock(mutex_);
    auto entry = used_.find(static_cast<char*>(block));
    if (entry == used_.end() || entry->second.bytes < bytes) return false;
    ++entry->second.owners;
    return true;
  }

  void release(size_t pages) {
    std::lock_guard lock(mutex_);
    release_down_to(idle_.size() - std::min(pages, idle_.size()));
    if (idle_.empty()) unmap_unused();
  }

  std::atomic<size_t> idle_pages = 0;

 private:
  struct Block {
    size_t bytes;
    int owners;
  };

  static void for_each_page(char* start, size_t bytes, const auto& visit) {
    for (char* page = start - reinterpret_cast<uintptr_t>(start) % kHugePage; page < start + bytes; page += kHugePage)
      visit(page);
  }

  void add_free(char* start, size_t bytes) {
    free_[start] = bytes;
    by_size_.emplace(bytes, start);
  }

  size_t take_free(char* start) {
    size_t bytes = free_.extract(start).mapped();
    by_size_.erase({bytes, start});
    return bytes;
  }

  // A mapping has a spare page to align it, so the blocks of two never merge.
  bool grow(size_t bytes) {
    size_t size = rounded_up(std::max({bytes, kLeastMapping, blocks_in_page_.size() * kHugePage / 2}), kHugePage);
    void* mapping = mmap(nullptr, size + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) return false;
    char* start = static_cast<char*>(mapping) + (-reinterpret_cast<uintptr_t>(mapping) % kHugePage);
    ask_for_huge_pages(start, size);
    mappings_[start] = {mapping, size};
    add_free(start, size);
    return true;
  }

  void release_down_to(size_t pages) {
    while (idle_.size() > pages) madvise(idle_.extract(std::prev(idle_.end())).value(), kHugePage, MADV_DONTNEED);
    idle_pages = idle_.size();
  }

  void unmap_unused() {
    std::erase_if(mappings_, [&](const auto& entry) {
      auto [mapping, size] = entry.second;
      if (!by_size_.contains({size, entry.first})) return false;
      take_free(entry.first);
      return munmap(mapping, size + kHugePage) == 0;
    });
  }

  std::mutex mutex_;
  std::map<char*, std::pair<void*, size_t>> mappings_;
  std::unordered_map<char*, Block> used_;
  std::map<char*, size_t> free_;
  std::set<std::pair<size_t, char*>> by_size_;  // The free blocks again.
  std::unordered_map<char*, int> blocks_in_page_;
  std::set<char*> idle_;  // Resident, with no block.
  size_t peak_ = 0;
};

Arena& arena() {
  static auto* instance = new Arena;
  return *instance;
}

c10::DataPtr owner_of(void* block) {
  return {block, block, [](void* start) { free_in_arena(start); }, c10::kCPU};
}

#ifdef __SANITIZE_ADDRESS__
constexpr size_t kLargestBlock = 0;  // The sanitizer must see each block.
#else
constexpr size_t kLargestBlock = INT64_MAX;
#endif

}  // namespace

c10::DataPtr allocate_in_arena(size_t bytes) {
  return owner_of(bytes > kLargestBlock || forked() ? nullptr : arena().allocate(bytes));
}

// Another thread may have held the lock at a fork, so a child leaves the arena alone.
bool free_in_arena(void* block) { return !forked() && arena().free(block); }

c10::DataPtr share_block(void* start, size_t bytes) { return owner_of(arena().share(start, bytes) ? start : nullptr); }

void release_idle_pages(int64_t bytes) {
  if (bytes >= int64_t{kHugePage} && arena().idle_pages > 0 && !forked()) arena().release(bytes / kHugePage);
}

int64_t idle_bytes() { return static_cast<int64_t>(arena().idle_pages * kHugePage); }

}  // namespace lazuli::runtime
