// The narrow interface to XLA. The client starts at the first call that needs it, never at import.
//
// Every function may be called with or without the GIL, and takes it as needed. So a caller must hold no lock that
// a thread with the GIL could wait for. XLA's failures are `runtime::Error`s; anything else is Ctrl-C.
// Buffers and executables may be dropped anywhere, under any lock.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>

#include "stablehlo/type.h"

namespace lazuli::runtime {

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Releases the GIL for its lifetime, if this thread holds it.
class WithoutGil {
 public:
  WithoutGil();
  ~WithoutGil();
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  void* thread_state_;
};

/// "CPU", "CUDA", ...: from PJRT_DEVICE until the client has started.
std::string device_type();
void start();
bool started();
/// Whether this is a child that was forked after the client had started, where XLA would hang.
bool forked();
void refuse_if_forked();

/// A dense row-major array on the device. It may still be being computed.
class Buffer;
using BufferPtr = std::shared_ptr<const Buffer>;

BufferPtr upload(const hlo::Type& type, const void* data);
/// Waits, and throws if the run that makes the buffer failed.
void wait(const Buffer& buffer);
void download(const Buffer& buffer, void* data);

struct MemoryInfo {
  int64_t used, peak, limit;
};
/// Bytes in buffers, and the most that the device has.
MemoryInfo memory_info();
/// An upper bound on what can still be allocated.
int64_t available_memory();

}  // namespace lazuli::runtime
