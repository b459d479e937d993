// ATen has one allocator for the CPU. Ours stands before it, and passes on every request unless its thread is inside
// one of these scopes.
#pragma once

#include <cstddef>

namespace lazuli::runtime {

/// For its lifetime, the large CPU tensors that this thread makes are in the arena.
class InArena {
 public:
  InArena();
  ~InArena();
  InArena(InArena&&) = delete;

 private:
  bool outer_;
};

/// For its lifetime, this thread's requests for more than so many bytes throw `Exceeded`.
class AllocationLimit {
 public:
  /// It is not a std::exception, so no kernel catches it.
  struct Exceeded {};

  explicit AllocationLimit(size_t bytes);
  ~AllocationLimit();
  AllocationLimit(AllocationLimit&&) = delete;

 private:
  size_t outer_;
};

}  // namespace lazuli::runtime
