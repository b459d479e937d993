// The host memory of the interpreter's large arrays. With malloc, each page of a large block faults again at each step,
// and the holes between smaller ones stay resident. The arena reuses huge pages, and never has many more of them
// resident than were once in use together. It gives idle pages back when ATen or XLA asks for memory elsewhere.
#pragma once

#include <c10/core/Allocator.h>

#include <cstdint>

namespace lazuli::runtime {

/// Null if the system has no room, and in a forked child.
c10::DataPtr allocate_in_arena(size_t bytes);
/// For a block that has left its `DataPtr`. False if it is not the arena's.
bool free_in_arena(void* block);
/// Another owner of the block that starts here, if it is the arena's and has room for so many bytes. Otherwise null.
c10::DataPtr share_block(void* start, size_t bytes);

/// Gives back the whole pages in this many bytes, if so many are idle.
void release_idle_pages(int64_t bytes = INT64_MAX);
int64_t idle_bytes();

}  // namespace lazuli::runtime
