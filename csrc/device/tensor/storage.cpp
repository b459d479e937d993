#include "device/tensor/storage.h"

#include <ATen/EmptyTensor.h>

#include <utility>

#include "config/callbacks.h"
#include "config/settings.h"
#include "graph/aten/memo.h"
#include "graph/spmd/resharding.h"
#include "runtime/free_list.h"

namespace lazuli {
namespace {

using graph::Signature;
using graph::Storage;

void delete_state(void* state) { std::shared_ptr<Storage> last = std::move(static_cast<Storage*>(state)->self); }

// The data pointer is the state's address, which serves libraries that compare pointers to find shared storage.
at::DataPtr make_state(Content content) {
  if (static std::atomic<bool> used = false; !used) {
    callbacks().first_use();
    used = true;
  }
  auto owner = runtime::make_recycled<Storage>();
  Storage* state = owner.get();
  state->content = std::move(content);
  state->self = std::move(owner);
  return {state, state, delete_state, c10::Device(at::kXLA, 0)};
}

struct StateAllocator final : c10::Allocator {
  at::DataPtr allocate(size_t /*bytes*/) override { return make_state({}); }
  void copy_data(void* destination, const void* source, size_t /*bytes*/) const override {
    std::lock_guard lock(graph::state_mutex());
    static_cast<Storage*>(destination)->content = static_cast<const Storage*>(source)->content;
  }
};

thread_local StorageObserver* current_observer = nullptr;

Storage& state_of(const c10::Storage& storage) {
  const at::DataPtr& pointer = storage.data_ptr();
  TORCH_CHECK(pointer.get_deleter() == delete_state,
              "expected a tensor with storage on the xla device, but its storage is on ", pointer.device());
  return *static_cast<Storage*>(pointer.get_context());
}

Storage& state_of(const at::Tensor& tensor) {
  if (current_observer != nullptr) current_observer->used(tensor);
  return state_of(tensor.storage());
}

Content stored_content(const at::Tensor& tensor) {
  if (current_observer != nullptr) current_observer->used(tensor);
  return lazuli::stored_content(tensor.storage());
}

at::Tensor wrap(Content content, size_t bytes, c10::IntArrayRef sizes, c10::IntArrayRef strides, at::ScalarType type) {
  c10::Storage storage = recycled_storage(bytes, make_state(std::move(content)), storage_allocator());
  at::Tensor tensor = recycled_tensor(std::move(storage), c10::DispatchKey::XLA, type);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  if (current_observer != nullptr) current_observer->made(tensor);
  return tensor;
}

// A tensor may outgrow its storage, if that is resized.
void check_within_storage(const at::Tensor& tensor) {
  size_t needed =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  TORCH_CHECK(needed <= tensor.storage().nbytes(), "a tensor of size ", tensor.sizes(), " needs ", needed,
              " bytes, but its storage has ", tensor.storage().nbytes());
}

// `torch.load` fills a storage with bytes, and makes its tensor afterwards. Uploading them again as that tensor's
// elements spares every later graph the conversion.
Content typed_like(const at::Tensor& tensor, const Content& bytes) {
  int64_t count = bytes.layout->type.numel() / tensor.element_size();
  Geometry layout = Geometry::contiguous({dtype_of(tensor.scalar_type()), {count}});
  if (layout.type.bytes() != bytes.layout->type.bytes()) return {bytes.array, bytes.layout};
  if (covers_storage(tensor) && tensor.is_contiguous()) layout = geometry_of(tensor);
  std::unique_lock lock(graph::state_mutex());
  runtime::BufferPtr buffer = bytes.array->buffer;
  lock.unlock();
  runtime::BufferPtr typed;
  runtime::read_on_host(*buffer, [&](const void* data) { typed = runtime::upload(layout.type, data); });
  return {graph::make_array(std::move(typed)), std::make_shared<Geometry>(std::move(layout))};
}

void add(Key& key, const hlo::Type& type) {
  key.add(static_cast<int64_t>(type.dtype));
  key.add(type.shape);
}

// Records one of the backend's own instructions. `describe` fills in its signature if the key is new.
template <typename Describe>
ArrayPtr record_instruction(const char* op, Key& key, graph::Arrays operands, int64_t offset, Describe describe) {
  static auto& memo = *new Memo<Signature>;
  key.add(reinterpret_cast<intptr_t>(op));
  graph::SignaturePtr signature = memo.get(key, [&] {
    auto made = std::make_shared<Signature>();
    made->op = op;
    describe(*made);
    made->visible_operands = made->operands.size();
    return made;
  });
  return graph::record(std::move(signature), std::move(operands), offset)[0];
}

ArrayPtr zeros(const hlo::Type& type) {
  Key key;
  add(key, type);
  return record_instruction("aten::empty", key, {}, 0, [&](Signature& signature) {
    check_addressable(type.shape, scalar_type_of(type.dtype));
    signature.results = {Geometry::contiguous(type)};
    signature.definition = lowering::find("lazuli::empty");
  });
}

// A strided read of `tensor`, or with `update` a strided write.
ArrayPtr record_strided(const at::Tensor& tensor, const Content& content, ArrayPtr update) {
  const Geometry& layout = *content.layout;
  Key key;
  add(key, layout.type);
  key.add(layout.strides);
  key.add_geometry(tensor);
  key.add(2 * static_cast<int>(tensor.is_conj()) + static_cast<int>(tensor.is_neg()));
  bool writing = update != nullptr;
  graph::Arrays operands{content.array};
  if (writing) operands.push_back(std::move(update));
  const char* op = writing ? "aten::as_strided_scatter" : "aten::as_strided";
  return record_instruction(op, key, std::move(operands), tensor.storage_offset(), [&](Signature& signature) {
    check_addressable(tensor.sizes(), tensor.scalar_type());
    auto& view = signature.definition.emplace<graph::View>(graph::View{geometry_of(tensor)});
    view.conjugated = tensor.is_conj();
    view.negated = tensor.is_neg();
    Geometry elements = Geometry::contiguous(view.type);
    signature.operands = {layout};
    if (writing) signature.operands.push_back(elements);
    signature.results = {writing ? layout : elements};
  });
}

ArrayPtr record_assignment(ArrayPtr old, ArrayPtr value, const hlo::Type& type) {
  Key key;
  add(key, type);
  return record_instruction("aten::copy", key, {std::move(old), std::move(value)}, 0, [&](Signature& signature) {
    signature.arguments = {{"self", graph::Argument::Kind::Tensor, {}, {0}},
                           {"src", graph::Argument::Kind::Tensor, {}, {1}}};
    signature.operands.assign(2, Geometry::contiguous(type));
    signature.results = {Geometry::contiguous(type)};
    signature.definition = lowering::find("lazuli::assign");
  });
}

const hlo::Sharding* sharding_to_keep(const Content& content) {
  if (!settings()->spmd || !content.array || content.layout->type.rank() == 0) return nullptr;
  const hlo::Sharding* known = graph::known_sharding(content.array);
  return known == hlo::Sharding::manual() ? nullptr : known;
}

// `is_own` says whether the value's node may be marked as the write.
void replace_elements(const at::Tensor& tensor, ArrayPtr value, KeepSharding keep, bool is_own) {
  if (tensor.numel() == 0) return;
  Storage& storage = state_of(tensor);
  for (const graph::ScopePtr* scope : {&std::as_const(value->scope), &graph::ActiveScope::current()}) {
    if (!*scope || (*scope)->writes == graph::Scope::Writes::Anything) continue;
    TORCH_CHECK(storage.created_at > (*scope)->start, "the body of ", (*scope)->name,
                " writes to an input, or to a tensor from outside it; it must return all that it changes");
  }
  Content content = content_of(tensor);
  const hlo::Sharding* kept = keep == KeepSharding::Yes ? sharding_to_keep(content) : nullptr;
  auto constrained = [&](ArrayPtr array) {
    if (kept == nullptr) return array;
    return graph::reshard(std::move(array), content.layout->type, {graph::Resharding::Kind::Constrain, kept});
  };
  bool is_whole = covers_storage(tensor);
  if (!is_whole && !content.layout) content.layout = layout_of_storage(tensor);
  if (!is_whole && !content.array) content.array = zeros(content.layout->type);
  bool undoable = graph::may_be_undone(storage, content.array, value);
  auto replace_by = [&](ArrayPtr next) {
    if (undoable && next != content.array) graph::mark_write(storage, content.array, next);
    content.array = std::move(next);
  };

  bool same_layout = content.layout && has_layout(tensor, *content.layout);
  if (!is_whole || (!same_layout && (kept != nullptr || (undoable && keep == KeepSharding::Yes)))) {
    replace_by(record_strided(tensor, content, std::move(value)));
  } else if (!undoable || value == content.array || (is_own && graph::mark_write(storage, content.array, value)) ||
             keep == KeepSharding::No) {
    if (!same_layout) content.layout = std::make_shared<Geometry>(geometry_of(tensor));
    content.array = std::move(value);
  } else {
    replace_by(record_assignment(content.array, constrained(std::move(value)), content.layout->type));
  }
  if (kept != nullptr) replace_by(constrained(content.array));
  content.untyped = false;
  set_content(tensor, std::move(content));
}

}  // namespace

void check_device(c10::Device device) {
  // Scripts for CUDA name a process's device by its local rank.
  TORCH_CHECK(device.index() < kDeviceCount || device.index() == callbacks().local_rank(), "there is no device ",
              device, ": this process has one xla device, xla:0");
}

void check_addressable(c10::IntArrayRef sizes, at::ScalarType type) {
  constexpr double kAddressSpace = 0x1p47;
  auto bytes = static_cast<double>(c10::elementSize(type));
  for (int64_t size : sizes) bytes *= static_cast<double>(size);
  TORCH_CHECK_WITH(OutOfMemoryError, bytes <= kAddressSpace, "the xla device is out of memory. A tensor would need ",
                   bytes, " bytes, more than a process can address");
}

c10::Allocator* storage_allocator() {
  static auto* allocator = new StateAllocator;
  return allocator;
}

at::Tensor make_empty(c10::IntArrayRef sizes, c10::IntArrayRef strides, at::ScalarType type) {
  runtime::refuse_if_forked();
  at::detail::check_size_nonnegative(sizes);
  dtype_of(type);
  at::Tensor tensor =
      wrap({}, at::detail::computeStorageNbytes(sizes, strides, c10::elementSize(type)), sizes, strides, type);
  check_addressable({static_cast<int64_t>(tensor.storage().nbytes())}, at::kByte);
  if (covers_storage(tensor)) state_of(tensor).content.layout = std::make_shared<Geometry>(geometry_of(tensor));
  return tensor;
}

at::Tensor make_tensor(ArrayPtr array, GeometryPtr layout) {
  const Geometry& is = *layout;
  return wrap({std::move(array), std::move(layout)}, is.type.bytes(), is.type.shape, is.strides,
              scalar_type_of(is.type.dtype));
}

at::Tensor make_tensor(ArrayPtr array, const hlo::Type& type) {
  return make_tensor(std::move(array), std::make_shared<Geometry>(Geometry::contiguous(type)));
}

at::Tensor make_argument(const graph::ScopePtr& scope, const at::Tensor& like) {
  at::Tensor tensor = make_tensor(graph::make_placeholder(scope), std::make_shared<Geometry>(dense_geometry_of(like)));
  state_of(tensor).created_at = 0;
  return tensor;
}

at::Tensor view_storage(c10::Storage storage, const Geometry& view, int64_t offset) {
  at::Tensor tensor = recycled_tensor(std::move(storage), c10::DispatchKey::XLA, scalar_type_of(view.type.dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(view.type.shape, view.strides, offset);
  tensor._set_conj(view.conjugated);
  tensor._set_neg(view.negated);
  return tensor;
}

void observe_storages(StorageObserver* observer) { current_observer = observer; }

Content stored_content(const c10::Storage& storage) {
  Storage& state = state_of(storage);
  std::lock_guard lock(graph::state_mutex());
  return state.content;
}

void set_content(const at::Tensor& tensor, Content content) {
  Storage& state = state_of(tensor);
  std::lock_guard lock(graph::state_mutex());
  std::swap(state.content, content);
}

GeometryPtr layout_of_storage(const at::Tensor& tensor) {
  if (GeometryPtr layout = stored_content(tensor).layout) return layout;
  auto count = static_cast<int64_t>((tensor.storage().nbytes() + tensor.itemsize() - 1) / tensor.itemsize());
  return std::make_shared<Geometry>(Geometry::contiguous({dtype_of(tensor.scalar_type()), {count}}));
}

bool covers_storage(const at::Tensor& tensor) {
  return tensor.storage_offset() == 0 && tensor.is_non_overlapping_and_dense() && !tensor.is_conj() &&
         !tensor.is_neg() && tensor.nbytes() == tensor.storage().nbytes();
}

bool has_layout(const at::Tensor& tensor, const Geometry& layout) {
  if (tensor.sizes() != c10::IntArrayRef(layout.type.shape) ||
      tensor.scalar_type() != scalar_type_of(layout.type.dtype) || tensor.storage_offset() != 0 || tensor.is_conj() ||
      tensor.is_neg()) {
    return false;
  }
  c10::IntArrayRef strides = tensor.strides();
  for (size_t i = 0; i < strides.size(); ++i) {
    if (strides[i] != layout.strides[i] && layout.type.shape[i] != 1) return false;
  }
  return true;
}

void prefetch_contents(c10::ArrayRef<const at::Tensor*> tensors) {
  std::lock_guard lock(graph::state_mutex());
  for (const at::Tensor* tensor : tensors) {
    const Content& content = state_of(tensor->storage()).content;
    __builtin_prefetch(content.array.get(), 1);
    if (!content.layout) continue;
    __builtin_prefetch(content.layout->type.shape.data());
    __builtin_prefetch(content.layout->strides.data());
  }
}

Content content_of(const at::Tensor& tensor) {
  check_within_storage(tensor);
  Content content = stored_content(tensor);
  if (!content.untyped || tensor.scalar_type() == at::kByte) return content;
  Content typed = typed_like(tensor, content);
  std::lock_guard lock(graph::state_mutex());
  if (Content& current = state_of(tensor).content; current.array == content.array) current = typed;
  return typed;
}

ArrayPtr read(const at::Tensor& tensor) {
  Content content = content_of(tensor);
  if (content.array && has_layout(tensor, *content.layout)) return std::move(content.array);
  if (!content.array || tensor.numel() == 0) return zeros({dtype_of(tensor.scalar_type()), tensor.sizes().vec()});
  return record_strided(tensor, content, nullptr);
}

ArrayPtr read_storage(const at::Tensor& tensor) { return stored_content(tensor).array; }

void write(const at::Tensor& tensor, ArrayPtr value, KeepSharding keep) {
  replace_elements(tensor, std::move(value), keep, keep == KeepSharding::No);
}

void write_result(const at::Tensor& tensor, ArrayPtr value) {
  replace_elements(tensor, std::move(value), KeepSharding::Yes, true);
}

void write_untyped(const at::Tensor& bytes, const ArrayPtr& upload) {
  write(bytes, upload);
  std::lock_guard lock(graph::state_mutex());
  Content& content = state_of(bytes).content;
  content.untyped = content.array == upload;
}

void resize_storage(const at::Tensor& tensor, size_t bytes) {
  check_addressable({static_cast<int64_t>(bytes)}, at::kByte);
  Content old = stored_content(tensor);
  Content resized;
  if (old.array && old.layout->type.numel() > 0 && bytes > 0) {
    int64_t size = byte_size(old.layout->type.dtype);
    at::Tensor elements =
        make_empty({(static_cast<int64_t>(bytes) + size - 1) / size}, {1}, scalar_type_of(old.layout->type.dtype));
    int64_t kept = std::min(elements.numel(), old.layout->type.numel());
    write(elements.as_strided({kept}, {1}), read(make_tensor(old.array, old.layout).as_strided({kept}, {1})));
    resized = stored_content(elements);
  }
  set_content(tensor, std::move(resized));
  tensor.storage().set_nbytes(bytes);
}

ArrayPtr convert(ArrayPtr value, const at::Tensor& source, at::ScalarType target) {
  if (source.scalar_type() == target) return value;
  Key key;
  key.add(source.sizes());
  key.add({static_cast<int64_t>(source.scalar_type()), static_cast<int64_t>(target)});
  return record_instruction("aten::_to_copy", key, {std::move(value)}, 0, [&](Signature& signature) {
    signature.arguments = {{"self", graph::Argument::Kind::Tensor, {}, {0}}};
    signature.operands = {Geometry::contiguous(geometry_of(source).type)};
    signature.results = {Geometry::contiguous({dtype_of(target), source.sizes().vec()})};
    signature.definition = lowering::find("lazuli::convert");
  });
}

}  // namespace lazuli
