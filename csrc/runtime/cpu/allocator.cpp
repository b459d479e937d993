#include "runtime/cpu/allocator.h"

#include <c10/core/CPUAllocator.h>

#include "runtime/cpu/arena.h"
#include "runtime/free_list.h"

namespace lazuli::runtime {
namespace {

thread_local constinit bool is_in_arena = false;
thread_local constinit size_t most_bytes = SIZE_MAX;

class Allocator final : public c10::Allocator {
 public:
  static void install() {
    [[maybe_unused]] static const bool kInstalled = [] {
      other = c10::GetCPUAllocator();
      c10::SetCPUAllocator(new Allocator);
      return true;
    }();
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes > most_bytes) throw AllocationLimit::Exceeded();  // NOLINT(bugprone-std-exception-baseclass)
    if (bytes <= kLargestListedArray) return other->allocate(bytes);
    if (c10::DataPtr block = is_in_arena ? allocate_in_arena(bytes) : c10::DataPtr()) return block;
    release_idle_pages(static_cast<int64_t>(bytes));
    return other->allocate(bytes);
  }
  c10::DeleterFnPtr raw_deleter() const override {
    return [](void* block) {
      if (!free_in_arena(block)) other->raw_deallocate(block);
    };
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

 private:
  static inline c10::Allocator* other = nullptr;
};

}  // namespace

InArena::InArena() : outer_(std::exchange(is_in_arena, true)) { Allocator::install(); }
InArena::~InArena() { is_in_arena = outer_; }

AllocationLimit::AllocationLimit(size_t bytes) : outer_(std::exchange(most_bytes, bytes)) { Allocator::install(); }
AllocationLimit::~AllocationLimit() { most_bytes = outer_; }

}  // namespace lazuli::runtime
