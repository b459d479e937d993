#include "runtime/cpu/arena.h"

#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <atomic>
#include <map>
#include <mutex>
#include <set>
#include <unordered_map>

#include "runtime/free_list.h"
#include "runtime/runtime.h"

namespace lazuli::runtime {
namespace {

constexpr size_t kPage = size_t{2} << 20;
constexpr size_t kLeastMapping = 64 * kPage;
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
    used_[start] = bytes;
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
    auto entry = used_.extract(static_cast<char*>(block));
    if (!entry) return false;
    char* start = entry.key();
    size_t bytes = entry.mapped();
    for_each_page(start, bytes, [&](char* page) {
      if (--blocks_in_page_[page] > 0) return;
      blocks_in_page_.erase(page);
      idle_.insert(page);
    });
    if (free_.contains(start + bytes)) bytes += take_free(start + bytes);
    if (auto before = free_.lower_bound(start);
        before != free_.begin() && (--before)->first + before->second == start) {
      start = before->first;
      bytes += take_free(start);
    }
    add_free(start, bytes);
    idle_pages = idle_.size();
    return true;
  }

  void release(size_t pages) {
    std::lock_guard lock(mutex_);
    release_down_to(idle_.size() - std::min(pages, idle_.size()));
    if (idle_.empty()) unmap_unused();
  }

  std::atomic<size_t> idle_pages = 0;

 private:
  static void for_each_page(char* start, size_t bytes, const auto& visit) {
    for (char* page = start - reinterpret_cast<uintptr_t>(start) % kPage; page < start + bytes; page += kPage)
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
    size_t size = rounded_up(std::max({bytes, kLeastMapping, blocks_in_page_.size() * kPage / 2}), kPage);
    void* mapping = mmap(nullptr, size + kPage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) return false;
    char* start = static_cast<char*>(mapping) + (-reinterpret_cast<uintptr_t>(mapping) % kPage);
    madvise(start, size, MADV_HUGEPAGE);
    mappings_[start] = {mapping, size};
    add_free(start, size);
    return true;
  }

  void release_down_to(size_t pages) {
    while (idle_.size() > pages) madvise(idle_.extract(std::prev(idle_.end())).value(), kPage, MADV_DONTNEED);
    idle_pages = idle_.size();
  }

  void unmap_unused() {
    std::erase_if(mappings_, [&](const auto& entry) {
      auto [mapping, size] = entry.second;
      if (!by_size_.contains({size, entry.first})) return false;
      take_free(entry.first);
      return munmap(mapping, size + kPage) == 0;
    });
  }

  std::mutex mutex_;
  std::map<char*, std::pair<void*, size_t>> mappings_;
  std::unordered_map<char*, size_t> used_;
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

thread_local constinit bool is_in_arena = false;

// ATen has one allocator for the CPU, so this one stands before it.
class Allocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes <= kLargestListedArray || forked()) return other_->allocate(bytes);
    if (void* block = is_in_arena && bytes < size_t{INT64_MAX} ? arena().allocate(bytes) : nullptr)
      return {block, block, deallocate, c10::kCPU};
    release_idle_pages(static_cast<int64_t>(bytes / kPage * kPage));
    return other_->allocate(bytes);
  }
  c10::DeleterFnPtr raw_deleter() const override {
    return [](void* block) {
      if (forked() || !arena().free(block)) other_->raw_deallocate(block);
    };
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

  static bool install() {
    other_ = c10::GetCPUAllocator();
#ifndef __SANITIZE_ADDRESS__  // The sanitizer must see each block.
    c10::SetCPUAllocator(new Allocator);
#endif
    return true;
  }

 private:
  static void deallocate(void* block) {
    if (!forked()) arena().free(block);  // Another thread may have held the lock at the fork.
  }

  static inline c10::Allocator* other_ = nullptr;
};

}  // namespace

InArena::InArena() : outer_(std::exchange(is_in_arena, true)) {
  [[maybe_unused]] static const bool kInstalled = Allocator::install();
}

InArena::~InArena() { is_in_arena = outer_; }

void release_idle_pages(int64_t bytes) {
  if (bytes > 0 && arena().idle_pages > 0 && !forked()) arena().release((bytes - 1) / kPage + 1);
}

int64_t idle_bytes() { return static_cast<int64_t>(arena().idle_pages * kPage); }

}  // namespace lazuli::runtime
