// The platform's ATen device is the PyTorch device that addresses the same memory, so that ATen's kernels can work on
// XLA's buffers. Values cross by DLPack. The two never run side by side: each waits for the other's work to end, so
// neither needs the other's streams. These functions follow the rules of runtime.h.
#pragma once

#include <c10/core/Storage.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "runtime/runtime.h"

namespace lazuli::runtime {

/// It needs the start. A device other than the CPU must pass a self-test, at the first call.
std::optional<c10::Device> aten_device();

/// A buffer in this memory of PyTorch's, which stays there until a program needs it. No strides mean row-major order.
BufferPtr adopt(hlo::Type type, std::shared_ptr<void> data, hlo::Ints strides = {}, c10::Device device = c10::kCPU);
/// The same for a copy-on-write storage, which is made the buffer's own at its first use. That is free if the other
/// owner has gone by then.
BufferPtr adopt_shared(hlo::Type type, c10::Storage storage);
/// The device on which PyTorch can address the buffer, if there is one.
std::optional<c10::Device> device_of(const Buffer& buffer);
/// Waits, and returns where the elements are on that device. XLA does not reuse the memory before `end_loans`.
void* lend(const Buffer& buffer);
/// Of that memory; none if it is row-major.
const hlo::Ints& strides_of(const Buffer& buffer);

/// Waits for the work that ATen has been given.
void wait_for_aten();
bool is_aten_idle();
/// The same, after which lent buffers can be donated.
void end_loans();

/// What ATen can still allocate. On a device that leaves out what XLA's pool holds.
int64_t memory_available_to_aten();
/// Has ATen give the memory that it has cached back to the device, unless this much is free there.
void make_room_for_xla(int64_t bytes = INT64_MAX);

/// For its lifetime ATen's work goes to the stream that these functions wait for, and past the user's modes.
class OnAtenDevice {
 public:
  explicit OnAtenDevice(c10::Device device);

 private:
  c10::OptionalStreamGuard stream_;
  c10::impl::ForceDispatchKeyGuard plain_{
      c10::default_included_set, c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
};

}  // namespace lazuli::runtime
