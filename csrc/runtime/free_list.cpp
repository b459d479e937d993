#include "runtime/free_list.h"

#include <algorithm>
#include <array>
#include <bit>
#include <new>
#include <utility>

namespace lazuli::runtime {
namespace {

constexpr size_t kCacheLine = 64;
// An array is aligned inside its block, so that arrays and objects can share blocks from plain malloc.
constexpr size_t kRoomToAlign = kCacheLine - alignof(std::max_align_t);
constexpr size_t kLargestListedBlock = kLargestListedArray + kRoomToAlign;
#ifdef __SANITIZE_ADDRESS__
constexpr size_t kMostListedBytes = 0;  // The sanitizer must see each block freed.
#else
constexpr size_t kMostListedBytes = size_t{16} << 20;
#endif

struct SizeClass {
  size_t index, bytes;
};

// Whole cache lines, and four sizes for each doubling, so that at most a fifth of a large block is unused.
constexpr SizeClass size_class(size_t bytes) {
  size_t last_line = (std::max(bytes, kRoomToAlign + 1) - kRoomToAlign - 1) / kCacheLine;
  size_t shift = std::max<size_t>(std::bit_width(last_line), 3) - 3;
  return {4 * shift + (last_line >> shift), (((last_line >> shift) + 1) << shift) * kCacheLine + kRoomToAlign};
}

// It has no destructor, because those of other thread-local objects may free blocks later.
struct FreeLists {
  std::array<void*, size_class(kLargestListedBlock).index + 1> first{};  // A free block starts with the next's address.
  size_t bytes = 0;
  bool thread_is_ending = false;
};
thread_local constinit FreeLists lists;

void clear_when_the_thread_ends() {
  thread_local const std::shared_ptr<void> guard(nullptr, [](void*) {
    clear_free_lists();
    lists.thread_is_ending = true;
  });
}

}  // namespace

std::shared_ptr<void> allocate_array(size_t bytes) {
  size_t room = bytes + kRoomToAlign;
  void* data = allocate_block(room);
  auto release = [block = data, room](void*) { free_block(block, room); };
  return {std::align(kCacheLine, bytes, data, room), release, FreeListAllocator<void>()};
}

void* allocate_block(size_t bytes) {
  if (bytes > kLargestListedBlock) return ::operator new(bytes);
  SizeClass size = size_class(bytes);
  FreeLists& own = lists;
  void*& first = own.first[size.index];
  if (first == nullptr) return ::operator new(size.bytes);
  own.bytes -= size.bytes;
  void* block = std::exchange(first, *static_cast<void**>(first));
  __builtin_prefetch(first, 1);
  return block;
}

void free_block(void* block, size_t bytes) noexcept {
  FreeLists& own = lists;
  if (bytes > kLargestListedBlock || own.thread_is_ending) return ::operator delete(block);
  if (own.bytes == 0) clear_when_the_thread_ends();
  SizeClass size = size_class(bytes);
  *static_cast<void**>(block) = std::exchange(own.first[size.index], block);
  own.bytes += size.bytes;
  if (own.bytes > kMostListedBytes) clear_free_lists();  // All of them, or sizes that are no longer used would stay.
}

void clear_free_lists() noexcept {
  for (void*& first : lists.first) {
    while (first != nullptr) ::operator delete(std::exchange(first, *static_cast<void**>(first)));
  }
  lists.bytes = 0;
}

}  // namespace lazuli::runtime
