// An xla tensor is an ordinary strided tensor. Its storage points at a `graph::Storage`, which holds the storage's
// current content as one lazy array, with the dense strides that it was written in. Views are ATen's own and record
// nothing; reading one records a strided read, and writing through one replaces the storage's array.
#pragma once

#include "graph/aten/aten_call.h"
#include "graph/ir/writes.h"

namespace lazuli {

using graph::ArrayPtr;
using graph::Content;
using GeometryPtr = std::shared_ptr<const Geometry>;

inline constexpr c10::DeviceIndex kDeviceCount = 1;
/// Throws unless `device` names a device that exists.
void check_device(c10::Device device);

/// Throws OutOfMemoryError for sizes that no memory could hold, whose arithmetic would overflow in XLA.
void check_addressable(c10::IntArrayRef sizes, at::ScalarType type);

c10::Allocator* storage_allocator();
/// A tensor with no content yet; it reads as zeros.
at::Tensor make_empty(c10::IntArrayRef sizes, c10::IntArrayRef strides, at::ScalarType type);
/// `layout` is dense.
at::Tensor make_tensor(ArrayPtr array, GeometryPtr layout);
/// A contiguous one.
at::Tensor make_tensor(ArrayPtr array, const hlo::Type& type);
/// A placeholder for an argument of a body. It may not be written.
at::Tensor make_argument(const graph::ScopePtr& scope, const at::Tensor& like);

/// A tensor over an existing storage.
at::Tensor view_storage(c10::Storage storage, const Geometry& view, int64_t offset = 0);

/// Is told of each storage that its thread makes, and before each read or write of one.
struct StorageObserver {
  virtual ~StorageObserver() = default;
  virtual void made(const at::Tensor& tensor) = 0;
  virtual void used(const at::Tensor& tensor) = 0;
};
/// Sets this thread's observer; null for none.
void observe_storages(StorageObserver* observer);

/// These two neither check nor convert anything.
Content stored_content(const c10::Storage& storage);
void set_content(const at::Tensor& tensor, Content content);
/// The layout of the tensor's storage. One that has none yet is a vector of the tensor's dtype.
GeometryPtr layout_of_storage(const at::Tensor& tensor);

/// Fetches what reading these tensors will touch into the cache. Read one by one, each would wait for memory in turn.
void prefetch_contents(c10::ArrayRef<const at::Tensor*> tensors);
/// What the tensor's storage holds. Throws if the tensor reaches beyond it.
Content content_of(const at::Tensor& tensor);
bool covers_storage(const at::Tensor& tensor);
/// Whether the tensor is a storage of that layout, just as it was written.
bool has_layout(const at::Tensor& tensor, const Geometry& layout);

/// The tensor's elements, as an array of its shape and dtype.
ArrayPtr read(const at::Tensor& tensor);
/// The whole of the tensor's storage; null if that was never written.
ArrayPtr read_storage(const at::Tensor& tensor);
/// Whether a storage that has a sharding, or is known to be replicated, stays that way.
enum class KeepSharding : uint8_t { No, Yes };
/// `value` has the tensor's shape and dtype.
void write(const at::Tensor& tensor, ArrayPtr value, KeepSharding keep = KeepSharding::Yes);
/// The same for a result that was just recorded for this write, and that nothing else refers to. Its op can then reuse
/// the old value's memory.
void write_result(const at::Tensor& tensor, ArrayPtr value);
/// Writes an upload to a vector of bytes, which a tensor of another dtype may then read.
void write_untyped(const at::Tensor& bytes, const ArrayPtr& upload);
/// Keeps as much of the storage's content as fits.
void resize_storage(const at::Tensor& tensor, size_t bytes);
/// `value`, which is `source`'s, in another dtype.
ArrayPtr convert(ArrayPtr value, const at::Tensor& source, at::ScalarType target);

}  // namespace lazuli
