// Uploads and downloads, whole and in shards, and the count of memory.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <ranges>
#include <set>

#include "runtime/cpu/arena.h"
#include "runtime/cpu/block_cache.h"
#include "runtime/cpu/host.h"
#include "runtime/free_list.h"
#include "runtime/jaxlib/client.h"
#include "stablehlo/movement.h"

namespace lazuli::runtime {
namespace {

using hlo::Sharding;
using hlo::Type;
using Place = Buffer::Place;

std::atomic<int64_t> bytes_used = 0;
std::atomic<int64_t> peak_bytes_used = 0;
std::atomic<int64_t> device_peak_at_reset = 0;  // A device's own peak cannot be reset, so it counts once it has risen.

// Row-major. It is a copy if there are strides.
py::array view_of(const void* data, const Type& type, const hlo::Ints& strides = {}) {
  hlo::Ints in_bytes = hlo::map_vector(strides, [&](int64_t stride) { return stride * byte_size(type.dtype); });
  py::dtype dtype{std::string(numpy_name(type.dtype))};
  const void* first = type.numel() == 0 ? nullptr : data;
  if (strides.empty()) return {dtype, type.shape, first, py::none()};
  return py::array::ensure(py::array(dtype, type.shape, in_bytes, first, py::none()), py::array::c_style);
}

py::tuple index_of(const hlo::Tile& tile) {
  py::list index;
  for (size_t i = 0; i < tile.sizes.size(); ++i) {
    index.append(py::slice(tile.starts[i], tile.starts[i] + tile.sizes[i], 1));
  }
  index.append(py::ellipsis());  // Keeps a scalar an array.
  return {index};
}

py::tuple without_padding(const hlo::Ints& sizes) { return index_of({hlo::Ints(sizes.size(), 0), sizes}); }

// For a platform without 64-bit types. Floats are rounded, but integers must fit.
py::object to_32_bits(const py::object& wide, hlo::DType dtype) {
  py::object narrow = wide.attr("astype")(numpy_name(hlo::narrowed(dtype)));
  if (hlo::is_integer(dtype) && !py::module_::import("numpy").attr("array_equal")(narrow, wide).cast<bool>()) {
    throw Error(hlo::str("the platform ", device_type(),
                         " has no 64-bit types, so it expected integers that fit 32 bits, ", "but got some from ",
                         std::string(py::str(wide.attr("min")())), " to ", std::string(py::str(wide.attr("max")()))));
  }
  return narrow;
}

bool is_narrowed(hlo::DType dtype) { return !client().config.has_64_bit_types && hlo::narrowed(dtype) != dtype; }

// With a null sharding, there is one shard, for one device.
std::shared_ptr<Buffer> put(const Type& type, const Sharding* sharding, const py::list& shards) {
  const Client& c = client();
  const Sharding* actual = sharding != nullptr ? sharding : Sharding::unmarked();
  Type shard = actual->shard_type(type);
  for (size_t i = 0; i < shards.size() && is_narrowed(type.dtype); ++i) shards[i] = to_32_bits(shards[i], type.dtype);
  std::set<const void*> seen;  // jaxlib fails if some of the shards start at one address, and others do not.
  for (size_t i = 0; i < shards.size() && actual->is_split(); ++i) {
    py::array given = shards[i];
    if (given.size() == shard.numel() && seen.insert(given.data()).second) continue;
    py::object padded = py::module_::import("numpy").attr("zeros")(shard.shape, given.dtype());
    padded[without_padding({given.shape(), given.shape() + given.ndim()})] = given;
    shards[i] = padded;
  }
  make_room_for_xla(shard.bytes());
  // Only a forced copy is complete on return, and is memory that XLA owns and can update in place.
  py::object array =
      c.xla.attr("batched_device_put")(c.abstract_value(actual->padded_type(type)), c.array_sharding(sharding), shards,
                                       sharding != nullptr ? py::object(c.local_devices) : py::make_tuple(c.device),
                                       "force_copy"_a = true, "enable_x64"_a = true);
  return std::make_shared<Buffer>(std::move(array), type, sharding != nullptr ? Place::AllDevices : Place::OneDevice,
                                  actual);
}

BufferPtr over(py::object array, const Type& type, bool channels_last) {
  auto buffer = std::make_shared<Buffer>(std::move(array), type, Place::OneDevice);
  if (channels_last) buffer->set_channels_last();
  return buffer;
}

BufferPtr put_on_one_device(const Type& type, const py::array& value, bool channels_last = false) {
  if (!channels_last) return put(type, nullptr, py::list(py::make_tuple(value)));
  hlo::Ints order = hlo::channels_last_order(type.rank());
  py::array permuted = py::array::ensure(value.attr("transpose")(order), py::array::c_style);
  BufferPtr stored = put({type.dtype, hlo::pick(type.shape, order)}, nullptr, py::list(py::make_tuple(permuted)));
  return over(py::reinterpret_borrow<py::object>(stored->array->get()), type, true);
}

// What the nth local device holds, with its padding. It may be the buffer's own memory.
py::array fetch(const Buffer& buffer, size_t n) {
  Type type = buffer.sharding->shard_type(buffer.type);
  if (type.numel() == 0) return view_of(nullptr, type);
  // jaxlib keeps what it has downloaded, which ATen may have overwritten since.
  if (std::optional<c10::Device> device = device_of(buffer)) {
    if (device->is_cpu()) return view_of(lend(buffer), type, buffer.strides);
    py::array copy(py::dtype(std::string(numpy_name(type.dtype))), type.shape);
    download_through_aten(buffer, copy.mutable_data());
    return copy;
  }
  py::handle held = buffer.array->get();
  auto array = py::reinterpret_borrow<py::object>(held);
  if (buffer.place == Place::AllDevices) array = held.attr("_arrays")[py::int_(n)];
  if (has_host_memory()) return view_of(PyLong_AsVoidPtr(array.attr("unsafe_buffer_pointer")().ptr()), type);
  py::object fetched = array.attr("_single_device_array_to_np_array_did_copy")()[py::int_(0)];
  if (is_narrowed(type.dtype)) fetched = fetched.attr("astype")(numpy_name(type.dtype));
  if (buffer.channels_last)
    fetched = fetched.attr("transpose")(hlo::inverse_permutation(hlo::channels_last_order(type.rank())));
  return py::array::ensure(fetched, py::array::c_style);
}

py::array fetch_whole(const Buffer& buffer) {
  if (buffer.sharding == Sharding::manual()) {
    throw std::runtime_error(
        "a tensor in manual sharding has a value on each device, and none as a whole; "
        "call disable_manual_sharding on it first");
  }
  if (!buffer.sharding->is_split()) return fetch(buffer, 0);
  if (!is_addressable(buffer)) throw std::runtime_error("a part of this tensor is on another process's devices");
  py::array whole(py::dtype(std::string(numpy_name(buffer.type.dtype))), buffer.type.shape);
  for (size_t n = 0; n < devices().local.size(); ++n) {
    hlo::Tile tile = buffer.sharding->tile(buffer.type, devices().local[n]);
    whole[index_of(tile)] = fetch(buffer, n)[without_padding(tile.sizes)];
  }
  return whole;
}

// For each part of a tensor, by its first element's index, the processes that hold it.
std::map<hlo::Ints, std::set<int64_t>> holders(const Type& type, const Sharding& sharding) {
  std::map<hlo::Ints, std::set<int64_t>> found;
  for (int64_t device = 0; device < devices().count(); ++device) {
    found[sharding.tile(type, device).starts].insert(devices().processes[device]);
  }
  return found;
}

size_t shared_uploads = 0;  // Guarded by the GIL.

void note_if_shared(const py::array& whole, const Type& type, const Sharding& sharding) {
  if (std::ssize(devices().local) == devices().count()) return;
  if (std::ranges::any_of(holders(type, sharding), [](const auto& part) { return part.second.size() > 1; })) {
    shared_uploads += std::hash<std::string_view>()({static_cast<const char*>(whole.data()), size_t(whole.nbytes())});
  }
}

void copy_out(const py::array& dense, void* data) {
  if (dense.nbytes() == 0) return;
  const void* source = dense.data();
  size_t bytes = dense.nbytes();
  WithoutGil released;
  std::memcpy(data, source, bytes);
}

}  // namespace

Buffer::Buffer(py::object array, Type type, Place place, const Sharding* sharding)
    : array(std::in_place, std::move(array)), type(std::move(type)), place(place), sharding(sharding) {
  start_counting();
}

Buffer::Buffer(Type type, std::shared_ptr<void> memory, hlo::Ints strides, c10::Device device)
    : memory(std::move(memory)),
      device(device),
      strides(std::move(strides)),
      type(std::move(type)),
      place(Place::Aten),
      sharding(Sharding::unmarked()) {
  start_counting();
}

void Buffer::start_counting() {
  counted_ = sharding->is_split() ? sharding->shard_type(type).bytes() : type.bytes();
  peak_bytes_used = std::max(peak_bytes_used.load(), bytes_used += counted_);
}

void Buffer::stop_counting() const { bytes_used -= std::exchange(counted_, 0); }

void Buffer::set_channels_last() {
  channels_last = true;
  strides.resize(type.rank());
  for (int64_t stride = 1; int64_t dim : hlo::channels_last_order(type.rank()) | std::views::reverse)
    strides[dim] = std::exchange(stride, stride * type.shape[dim]);
}

const Sharding* sharding_of(const Buffer& buffer) { return buffer.sharding; }
bool is_staged(const Buffer& buffer) { return buffer.place == Place::Aten; }

bool is_addressable(const Buffer& buffer) {
  if (!buffer.sharding->is_split()) return true;
  // All processes must give one answer, so it is no unless each has every tile.
  std::set<int64_t> all(devices().processes.begin(), devices().processes.end());
  return std::ranges::all_of(holders(buffer.type, *buffer.sharding),
                             [&](const auto& part) { return part.second == all; });
}

size_t take_digest_of_shared_uploads() { return std::exchange(shared_uploads, 0); }

BufferPtr upload(const Type& type, const void* data) {
  start();
  if (!partitioned())
    return with_python("upload a tensor", [&] { return put_on_one_device(type, view_of(data, type)); });
  const auto* bytes = static_cast<const char*>(data);
  auto copy = std::make_shared<std::vector<char>>(bytes, bytes + type.bytes());
  return adopt(type, {copy, copy->data()});
}

py::object upload_to_one_device(const Type& type, const void* data) {
  return py::reinterpret_borrow<py::object>(put_on_one_device(type, view_of(data, type))->array->get());
}

BufferPtr adopt(Type type, std::shared_ptr<void> data, hlo::Ints strides, c10::Device device) {
  return make_recycled<Buffer>(std::move(type), std::move(data), std::move(strides), device);
}

const Type& type_of(const Buffer& buffer) { return buffer.type; }

BufferPtr place(const BufferPtr& buffer, const Sharding* sharding) {
  if (!partitioned()) return is_staged(*buffer) ? on_one_device(buffer) : buffer;
  if (buffer->place == Place::AllDevices) return buffer;
  wait(*buffer);
  return with_python("upload a tensor", [&] {
    py::array whole = fetch_whole(*buffer);
    note_if_shared(whole, buffer->type, *sharding);
    py::list shards;
    for (int64_t device : devices().local) shards.append(whole[index_of(sharding->tile(buffer->type, device))]);
    return put(buffer->type, sharding, shards);
  });
}

bool is_channels_last(const Buffer& buffer) { return buffer.channels_last; }

BufferPtr on_one_device(const BufferPtr& buffer, bool channels_last) {
  if (buffer->place == Place::OneDevice && buffer->channels_last == channels_last) return buffer;
  wait(*buffer);
  return with_python("upload a tensor", [&] {
    if (std::optional<c10::Device> device = device_of(*buffer);
        device && device_type() != "CPU" && (!device->is_cpu() || has_host_memory()))
      return over(copy_through_aten(*buffer, channels_last), buffer->type, channels_last);
    return put_on_one_device(buffer->type, fetch_whole(*buffer), channels_last);
  });
}

BufferPtr upload_shards(const Type& type, const Sharding* sharding, std::span<const void* const> data) {
  return with_python("upload a tensor", [&] {
    py::list shards;
    for (size_t n = 0; n < data.size(); ++n) {
      shards.append(view_of(data[n], {type.dtype, sharding->tile(type, devices().local[n]).sizes}));
    }
    return put(type, sharding, shards);
  });
}

void wait(const Buffer& buffer) {
  if (buffer.array && buffer.address == nullptr)
    with_python("run a graph", [&] { buffer.array->get().attr("block_until_ready")(); });
}

bool is_ready(const Buffer& buffer) {
  if (!buffer.array || buffer.address != nullptr) return true;
  return with_python("run a graph", [&] {
    py::handle array = buffer.array->get();
    return array.attr("is_deleted")().cast<bool>() || array.attr("is_ready")().cast<bool>();
  });
}

void download(const Buffer& buffer, void* data) {
  wait(buffer);
  with_python("download a tensor", [&] { copy_out(fetch_whole(buffer), data); });
}

void read_on_host(const Buffer& buffer, const std::function<void(const void*)>& reader) {
  wait(buffer);
  with_python("download a tensor", [&] {
    py::array dense = fetch_whole(buffer);
    const void* data = dense.data();
    WithoutGil released;
    reader(data);
  });
}

void release_dropped() {
  // jaxlib keeps an array that it has lent until its next call.
  with_python("free memory", [] {
    if (has_client()) jaxlib("_jax").attr("collect_garbage")();
  });
}

void download_shard(const Buffer& buffer, size_t n, void* data) {
  wait(buffer);
  with_python("download a tensor", [&] {
    hlo::Tile tile = buffer.sharding->tile(buffer.type, devices().local.at(n));
    copy_out(py::array::ensure(fetch(buffer, n)[without_padding(tile.sizes)], py::array::c_style), data);
  });
}

MemoryInfo memory_info() {
  auto counted = [] { return MemoryInfo{bytes_used, peak_bytes_used, host_memory().total}; };
  if (device_type() == "CPU") return counted();
  return with_python("describe its memory", [&]() -> MemoryInfo {
    py::object statistics = client().device.attr("memory_stats")();
    if (statistics.is_none() || !statistics.contains("bytes_limit")) return counted();
    auto bytes = [&](const char* name) { return statistics[name].cast<int64_t>(); };
    int64_t peak = bytes("peak_bytes_in_use");
    if (peak <= device_peak_at_reset) peak = std::max(peak_bytes_used.load(), bytes("bytes_in_use"));
    // XLA does not know of the buffers that ATen has made.
    return {std::max(bytes("bytes_in_use"), bytes_used.load()), std::max(peak, peak_bytes_used.load()),
            bytes("bytes_limit")};
  });
}

void reset_peak_memory() {
  device_peak_at_reset = std::max(device_peak_at_reset.load(), memory_info().peak);
  peak_bytes_used = bytes_used.load();
}

int64_t available_memory() {
  if (!has_host_memory()) return memory_info().limit - bytes_used;
  return (host_memory().available + cached_bytes() + idle_bytes()) / (partitioned() ? std::ssize(devices().local) : 1);
}

}  // namespace lazuli::runtime
