// The narrow interface to XLA. The client starts at the first call that needs it, never at import.
//
// Every function may be called with or without the GIL, and takes it as needed. So a caller must hold no lock that
// a thread with the GIL could wait for. XLA's failures are `runtime::Error`s; anything else is Ctrl-C.
// Buffers and executables may be dropped anywhere, under any lock.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>

#include "stablehlo/sharding.h"
#include "stablehlo/target.h"

namespace lazuli::runtime {

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Releases the GIL for its lifetime, if this thread holds it.
class WithoutGil {
 public:
  WithoutGil();
  ~WithoutGil();
  WithoutGil(WithoutGil&&) = delete;

 private:
  void* thread_state_;
};

/// Holds Ctrl-C back for its lifetime, on the main thread, so that no Python code in between is interrupted. A second
/// Ctrl-C is let through. It throws one that came before.
class DeferredInterrupt {
 public:
  DeferredInterrupt();
  ~DeferredInterrupt();
  DeferredInterrupt(DeferredInterrupt&&) = delete;

 private:
  bool active_;
};

/// "CPU", "CUDA", ...: the platform that is asked for, until the start.
std::string device_type();
/// Fixes the client's configuration. A single process on the CPU platform may never compile, so there the client
/// itself, which takes most of a second to load, waits until something needs it.
void start();
bool started();
void start_client();
/// If not, the device holds 64-bit values in 32 bits, and uploads and downloads convert them. True until the start.
bool has_64_bit_types();
/// Whether PyTorch has a device for the platform's memory, on which graphs can be interpreted. It needs the start.
bool has_aten_device();
/// What modules for the platform are built for. Until the start, a plugin is an unknown accelerator.
hlo::Target target();
/// Whether this is a child that was forked after the start, where XLA would hang.
bool forked();
void refuse_if_forked();

/// The devices of all processes, in the order in which meshes number them.
struct Devices {
  int64_t count() const { return std::ssize(processes); }

  /// The rank of each device's process.
  hlo::Ints processes;
  /// Those of this process.
  hlo::Ints local;
};
const Devices& devices();

/// Whether programs are split over several devices. With `Settings::spmd`, this starts the client.
bool partitioned();

/// A dense array, on one device or spread over all. It may still be being computed.
class Buffer;
using BufferPtr = std::shared_ptr<const Buffer>;

/// When programs are partitioned, the data is staged on the host until `place`: all of it may not fit on one device.
BufferPtr upload(const hlo::Type& type, const void* data);
const hlo::Type& type_of(const Buffer& buffer);
/// Waits, and throws if the run that makes the buffer failed.
void wait(const Buffer& buffer);
/// Whether `wait` would return at once.
bool is_ready(const Buffer& buffer);
void download(const Buffer& buffer, void* data);
/// Waits, and shows `reader` the elements on the host, row-major. That may be the buffer's own memory.
void read_on_host(const Buffer& buffer, const std::function<void(const void* data)>& reader);
/// Frees the buffers and executables that have been dropped, which otherwise happens a little later.
void release_dropped();

const hlo::Sharding* sharding_of(const Buffer& buffer);
/// Whether it is still in memory of PyTorch's.
bool is_staged(const Buffer& buffer);
/// The buffer where programs run: on all the devices if they are partitioned. It is returned as it is if it is there.
BufferPtr place(const BufferPtr& buffer, const hlo::Sharding* sharding = hlo::Sharding::unmarked());
/// Whether its second dimension is innermost in the device's memory. Only programs see that.
bool is_channels_last(const Buffer& buffer);
/// The same value on this process's first device, in that order or row-major.
BufferPtr on_one_device(const BufferPtr& buffer, bool channels_last = false);
/// Whether every process can download it without the others.
bool is_addressable(const Buffer& buffer);
/// These two take the tile of each local device, or of the nth, dense and without padding.
BufferPtr upload_shards(const hlo::Type& type, const hlo::Sharding* sharding, std::span<const void* const> data);
void download_shard(const Buffer& buffer, size_t n, void* data);

struct MemoryInfo {
  int64_t used, peak, limit;
};
/// The bytes that are in use on one device, and the most that it has. They are the device's own statistics where it
/// keeps any, and otherwise a count of the buffers, without the runs' temporaries.
MemoryInfo memory_info();
void reset_peak_memory();
/// An upper bound on what can still be allocated on each device.
int64_t available_memory();

}  // namespace lazuli::runtime
