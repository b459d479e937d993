// A step makes and frees thousands of nodes and small arrays, in the same sizes as the step before. malloc merges them
// when they are freed and splits them again, in memory that has left the cache, which slows PyTorch's allocations too.
// So each thread keeps its freed blocks in a list for each size, up to a limit. Any thread may free any block.
#pragma once

#include <cstddef>
#include <memory>

namespace lazuli::runtime {

inline constexpr size_t kLargestListedArray = size_t{128} << 10;

/// Uninitialised, and aligned to 64 bytes, as ATen's tensors are.
std::shared_ptr<void> allocate_array(size_t bytes);
/// As `operator new`.
void* allocate_block(size_t bytes);
void free_block(void* block, size_t bytes) noexcept;
/// Gives this thread's free blocks back to malloc.
void clear_free_lists() noexcept;

template <typename T>
struct FreeListAllocator {
  using value_type = T;

  FreeListAllocator() = default;
  template <typename U>
  FreeListAllocator(const FreeListAllocator<U>& /*other*/) {}  // NOLINT(google-explicit-constructor)

  T* allocate(size_t count) { return static_cast<T*>(allocate_block(count * sizeof(T))); }
  void deallocate(T* block, size_t count) { free_block(block, count * sizeof(T)); }
  bool operator==(const FreeListAllocator&) const = default;
};

/// As `std::make_shared`.
template <typename T, typename... Arguments>
std::shared_ptr<T> make_recycled(Arguments&&... arguments) {
  return std::allocate_shared<T>(FreeListAllocator<T>(), std::forward<Arguments>(arguments)...);
}

/// A `T` that `new` takes from the free lists. It may be deleted as a `T` only if that has a virtual destructor.
template <typename T>
struct Recycled final : T {
  using T::T;
  explicit Recycled(T value)
    requires std::is_copy_constructible_v<T>
      : T(std::move(value)) {}

  static void* operator new(size_t bytes) { return allocate_block(bytes); }
  static void operator delete(void* block) { free_block(block, sizeof(Recycled)); }
};

}  // namespace lazuli::runtime
