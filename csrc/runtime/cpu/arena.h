// The host memory of the interpreter's large arrays. With malloc, each page of a large block faults again at each step,
// and the holes between smaller ones stay resident. The arena reuses huge pages, and never has many more of them
// resident than were once in use together. It gives idle pages back when ATen or XLA asks for memory elsewhere.
#pragma once

#include <cstdint>

namespace lazuli::runtime {

/// For its lifetime, the large CPU tensors that this thread makes are in the arena. Other allocations are as they were.
class InArena {
 public:
  InArena();
  ~InArena();
  InArena(InArena&&) = delete;

 private:
  bool outer_;
};

/// Gives back about this many bytes, if so many are idle.
void release_idle_pages(int64_t bytes = INT64_MAX);
int64_t idle_bytes();

}  // namespace lazuli::runtime
