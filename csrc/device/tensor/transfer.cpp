#include "device/tensor/transfer.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/COW.h>

#include "config/settings.h"
#include "device/tensor/storage.h"
#include "graph/aten/aten_array.h"
#include "graph/diagnostics/metrics.h"
#include "graph/exec/executor.h"
#include "graph/exec/policy.h"
#include "graph/exec/small_ops.h"
#include "graph/ir/body.h"
#include "graph/spmd/resharding.h"
#include "runtime/cpu/allocator.h"
#include "runtime/cpu/host.h"
#include "runtime/free_list.h"

namespace lazuli {
namespace {

// A model's weight is usually dropped once it has been moved. Its memory may be shared until then only if all writes go
// through PyTorch. A tensor that needs a gradient is lent to other libraries only as a second tensor, and memory that
// NumPy has seen, or a file's, cannot be resized.
bool can_share(const at::Tensor& source, const at::Tensor& like) {
  const c10::Storage& storage = source.storage();
  return source.is_cpu() && source.requires_grad() && source.is_leaf() && storage.use_count() == 1 &&
         storage.resizable() && c10::impl::cow::has_simple_data_ptr(*storage.unsafeGetStorageImpl()) &&
         source.nbytes() == storage.nbytes() && source.nbytes() > runtime::kLargestListedArray &&
         source.is_contiguous() && !source.is_conj() && !source.is_neg() && source.dtype() == like.dtype() &&
         source.sizes() == like.sizes();
}

ArrayPtr upload(const at::Tensor& source, const at::Tensor& like) {
  runtime::InArena in_arena;
  bool is_beside_xla = !source.is_cpu() && graph::may_interpret() && source.device() == runtime::aten_device();
  bool shares = source.has_storage() && can_share(source, like);
  at::Tensor dense = source.to(is_beside_xla ? source.device() : at::kCPU, like.scalar_type())
                         .expand(like.sizes())
                         .resolve_conj()
                         .resolve_neg()
                         .contiguous();
  hlo::Type type{dtype_of(dense.scalar_type()), dense.sizes().vec()};
  // On an accelerator, an upload arrives after the runs before it, and a read of the mask would have to wait for that.
  bool stays = is_beside_xla || (graph::may_interpret() && runtime::aten_device()->is_cpu()) ||
               (runtime::device_type() != "CPU" && graph::is_small(type));
  if (!stays) runtime::start_client();  // That takes a second, which is no transfer's.
  graph::Timer timer("TransferToDeviceTime", "xla::upload");
  graph::count_upload(static_cast<int64_t>(dense.nbytes()));
  runtime::BufferPtr buffer =
      !stays ? runtime::upload(type, dense.const_data_ptr())
      : shares
          ? runtime::adopt_shared(type, c10::impl::cow::lazy_clone_storage(*dense.storage().unsafeGetStorageImpl()))
          : AtenArray(std::move(dense)).buffer();
  if (is_beside_xla) runtime::wait_for_aten();  // The copy is on the user's stream.
  return graph::make_array(std::move(buffer));
}

// PyTorch's storage methods see a storage as such a tensor.
bool is_storage_as_bytes(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kByte && tensor.dim() == 1 && tensor.numel() > 0 && covers_storage(tensor);
}

// A tensor over the same memory, which may be of another dtype.
at::Tensor view_as(const at::Tensor& owner, at::ScalarType type, int64_t offset, c10::IntArrayRef sizes,
                   c10::IntArrayRef strides) {
  return at::empty({0}, owner.options().dtype(type)).set_(owner.storage(), offset, sizes, strides);
}

// Copying a storage's bytes keeps the dtype and shape that they were written in, and records nothing.
bool share_content(const at::Tensor& destination, const at::Tensor& source) {
  if (!is_storage_as_bytes(destination) || !is_storage_as_bytes(source) || source.numel() != destination.numel())
    return false;
  Content content = content_of(source);
  if (!content.array || content.layout->type.bytes() != source.numel()) return false;
  const Geometry& layout = *content.layout;
  write(view_as(destination, scalar_type_of(layout.type.dtype), 0, layout.type.shape, layout.strides), content.array);
  return true;
}

bool is_small_part(const at::Tensor& view, const Geometry& layout) {
  return static_cast<int64_t>(view.nbytes()) < layout.type.bytes() / 64;
}

// Where each element of the view is in the memory of `whole`, the value of a storage that has this layout.
at::Tensor positions_in(const at::Tensor& whole, const at::Tensor& view, const Geometry& layout) {
  at::Tensor offsets = at::empty({}, at::kLong).fill_(view.storage_offset());
  for (int64_t dim = 0; dim < view.dim(); ++dim) {
    offsets = offsets.unsqueeze(-1).add(at::arange(view.size(dim), at::kLong), view.stride(dim));
  }
  at::Tensor positions = offsets.mul(0);
  for (int64_t dim = 0; dim < layout.type.rank(); ++dim) {
    int64_t size = layout.type.shape[dim];
    if (size > 1) positions.add_(offsets.floor_divide(layout.strides[dim]).remainder(size), whole.stride(dim));
  }
  return positions;
}

// The view's elements, but for its conjugation and negation. They may be in the memory of `whole`.
at::Tensor elements_of(const at::Tensor& view, const Geometry& layout, const at::Tensor& whole) {
  if (has_layout(view, layout)) return whole;
  if (!has_strides(whole, layout.strides) && whole.dtype() == view.dtype() && is_small_part(view, layout)) {
    at::Tensor memory = whole.as_strided({whole.numel()}, {1});
    return memory.index_select(0, positions_in(whole, view, layout).view(-1).to(whole.device())).view(view.sizes());
  }
  return view_as(in_order_of(layout, whole), view.scalar_type(), view.storage_offset(), view.sizes(), view.strides());
}

// ATen takes the views, so that reading part of a computed tensor compiles nothing.
void with_elements(const at::Tensor& tensor, const std::function<void(const at::Tensor&)>& reader) {
  constexpr int64_t kWorthACompile = int64_t{64} << 20;  // Bytes that an accelerator need not send.
  Content content = content_of(tensor);
  if (!content.array || tensor.numel() == 0) {
    graph::wait();
    return reader(at::empty(tensor.sizes(), tensor.scalar_type()).zero_());
  }
  const Geometry& layout = *content.layout;
  content.array = outside_any_scope(std::move(content.array));
  if (layout.type.bytes() >= kWorthACompile && is_small_part(tensor, layout) && runtime::device_type() != "CPU" &&
      !graph::may_interpret()) {
    return with_elements(make_tensor(read(tensor), geometry_of(tensor).type), reader);
  }
  if (settings()->spmd && !runtime::is_addressable(*graph::buffers_of({&content.array, 1})[0])) {
    content.array =
        graph::reshard(content.array, layout.type, {graph::Resharding::Kind::Constrain, hlo::Sharding::unmarked()});
  }
  graph::read(content.array, [&](const at::Tensor& whole) {
    at::Tensor elements = elements_of(tensor, layout, whole);
    elements._set_conj(tensor.is_conj());
    elements._set_neg(tensor.is_neg());
    reader(elements);
  });
}

}  // namespace

ArrayPtr outside_any_scope(ArrayPtr array) {
  const graph::ScopePtr& scope = array->scope;
  if (!scope || !scope->open || scope->writes != graph::Scope::Writes::Anything) return array;
  std::unique_lock lock(graph::state_mutex());
  ArrayPtr value = graph::assigned_value(array);
  lock.unlock();
  graph::Body body(*scope, {}, {&value, 1});
  auto varies = [](const graph::Body::Input& input) { return input.array->scope || input.array->is_random_key; };
  if (std::ranges::any_of(body.inputs, varies)) return array;
  graph::ActiveScope outside(nullptr);
  return graph::replay(*body.graph, body.bind({}))[0];
}

void assign(const at::Tensor& destination, const at::Tensor& source) {
  if (!destination.is_xla()) {
    if (destination.is_cpu() && destination.has_storage() && destination.is_non_overlapping_and_dense())
      runtime::ask_for_huge_pages(destination.mutable_data_ptr(), destination.nbytes());
    with_elements(source, [&](const at::Tensor& elements) { destination.copy_(elements); });
  } else if (!source.is_xla()) {
    ArrayPtr value = upload(source, destination);
    is_storage_as_bytes(destination) ? write_untyped(destination, value) : write(destination, std::move(value));
  } else if (!share_content(destination, source)) {
    at::Tensor stretched = source.sizes() == destination.sizes() ? source : source.expand(destination.sizes());
    write(destination, convert(read(stretched), stretched, destination.scalar_type()));
  }
}

at::Tensor borrow_on_host(const at::Tensor& tensor) {
  Content content = content_of(tensor);
  if (!content.array || content.array->scope || tensor.numel() == 0 || !has_layout(tensor, *content.layout))
    return tensor.cpu();
  runtime::BufferPtr buffer = graph::buffers_of({&content.array, 1})[0];
  if (runtime::device_of(*buffer) != c10::Device(at::kCPU)) return tensor.cpu();
  at::Tensor elements = AtenArray(buffer, at::kCPU).tensor();
  if (!has_strides(elements, tensor.strides())) return tensor.cpu();
  auto keep = [buffer, array = content.array](void* /*data*/) {};  // The array keeps the buffer from being donated.
  return at::from_blob(elements.data_ptr(), tensor.sizes(), tensor.strides(), keep, elements.options());
}

at::Tensor to_host(const at::Tensor& tensor) {
  at::Tensor copy;
  with_elements(tensor, [&](const at::Tensor& elements) {
    copy = elements.to(at::kCPU, false, /*copy=*/true).resolve_conj().resolve_neg();
  });
  return copy;
}

}  // namespace lazuli
