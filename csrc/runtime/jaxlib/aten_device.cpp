#include "runtime/aten_device.h"

#include <ATen/Context.h>
#include <ATen/DLConvertor.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/CachingDeviceAllocator.h>

#include "runtime/cpu/arena.h"
#include "runtime/jaxlib/client.h"
#include "stablehlo/movement.h"

namespace lazuli::runtime {

/// While its capsule lives, XLA keeps the buffer's memory, and refuses to donate it.
struct Loan {
  py::object capsule;
  void* address;
};

namespace {

constexpr const char* kUnusedCapsule = "dltensor";

std::optional<c10::Device> tested_device;  // Set once, before `has_passed`.
std::atomic<bool> has_passed = false;
std::atomic<bool> may_have_cached = false;

// The GIL guards them.
std::vector<std::shared_ptr<Loan>>& loans() {
  static auto* instance = new std::vector<std::shared_ptr<Loan>>;
  return *instance;
}

std::optional<c10::Device> choose_device() {
  if (device_type() == "CPU")
    return fixed_config().aten_device == "none" ? std::nullopt : std::optional<c10::Device>(c10::kCPU);
  return with_python("start", []() -> std::optional<c10::Device> {
    const Client& c = client();
    std::string name = c.config.aten_device;
    if (name == "auto") {
      bool is_gpu = c.config.platform == "CUDA" && !c.has_xla_cpu_compiler;
      name = target().has_xla_cpu_compiler ? "cpu" : is_gpu && at::hasCUDA() ? "cuda" : "none";
    }
    if (name == "none" || !c.config.has_64_bit_types) return std::nullopt;
    c10::Device device(name);
    if (!device.is_cpu() && !device.has_index())
      device.set_index(c.device.attr("local_hardware_id").cast<std::optional<c10::DeviceIndex>>().value_or(0));
    return device;
  });
}

// The one that is asked for. Choosing may take the GIL, so it is not done under a static's guard.
std::optional<c10::Device> chosen_device() {
  static std::atomic<const std::optional<c10::Device>*> chosen = nullptr;
  if (chosen == nullptr) chosen = new std::optional(choose_device());
  return *chosen;
}

c10::Stream stream_of(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getDefaultStream(device);
}

void wait_for(c10::Device device) {
  if (device.is_cpu()) return;
  WithoutGil released;
  stream_of(device).synchronize();
  c10::impl::VirtualGuardImpl(device.type()).getStream(device).synchronize();  // A copy of the user's may be there.
}

// Null unless the device is one that caches.
c10::DeviceAllocator* caching_allocator() {
  return has_passed ? dynamic_cast<c10::DeviceAllocator*>(c10::GetAllocator(tested_device->type())) : nullptr;
}

Loan export_buffer(const Buffer& buffer) {
  py::capsule capsule = jaxlib("_jax").attr("buffer_to_dlpack_managed_tensor")(buffer.array->get());
  const DLTensor& shared = capsule.get_pointer<DLManagedTensor>()->dl_tensor;
  for (int64_t dim = shared.ndim - 1, stride = 1; dim >= 0 && shared.strides != nullptr;
       stride *= shared.shape[dim--]) {
    if (shared.shape[dim] != 1 && shared.strides[dim] != stride)
      throw Error("a platform with an ATen device must keep its buffers row-major, but this one has not");
  }
  return {capsule, static_cast<std::byte*>(shared.data) + shared.byte_offset};
}

// A tensor that owns nothing. Its elements are bytes, along one more dimension, which suits any dtype.
at::Tensor bytes_at(void* address, const hlo::Type& type, const hlo::Ints& strides, c10::Device device) {
  int64_t size = byte_size(type.dtype);
  hlo::Ints shape = hlo::concat(type.shape, {size});
  hlo::Ints steps = hlo::concat(hlo::map_vector(strides, [&](int64_t stride) { return stride * size; }), {1});
  auto maker = at::for_blob(address, shape);
  if (!strides.empty()) maker.strides(steps);
  return maker.options(at::TensorOptions(device).dtype(at::kByte)).target_device(device).make_tensor();
}

DLDataType dlpack_type(hlo::DType dtype) {
  constexpr std::array kCodes{kDLBool,   kDLInt,   kDLInt,   kDLInt,           kDLInt,         kDLUInt,
                              kDLUInt,   kDLUInt,  kDLUInt,  kDLFloat8_e4m3fn, kDLFloat8_e5m2, kDLFloat,
                              kDLBfloat, kDLFloat, kDLFloat, kDLComplex,       kDLComplex};  // In the order of DType.
  return {static_cast<uint8_t>(kCodes.at(static_cast<size_t>(dtype))), static_cast<uint8_t>(8 * byte_size(dtype)), 1};
}

// XLA cannot donate a view of memory that is not its own, so it gets a copy.
py::object import_copy(const at::Tensor& bytes, hlo::DType dtype) {
  const Client& c = client();
  constexpr uintptr_t kAlignment = 64;  // Of what XLA can view.
  at::Tensor dense = bytes.contiguous();
  if (reinterpret_cast<uintptr_t>(dense.data_ptr()) % kAlignment != 0) dense = dense.clone();
  wait_for(dense.device());
  DLManagedTensor* shared = at::toDLPack(dense);
  --shared->dl_tensor.ndim;
  shared->dl_tensor.dtype = dlpack_type(dtype);
  shared->dl_tensor.strides = nullptr;
  if (c.has_xla_cpu_compiler) shared->dl_tensor.device = {kDLCPU, 0};
  py::capsule capsule(shared, kUnusedCapsule, [](PyObject* self) {
    if (PyCapsule_IsValid(self, kUnusedCapsule) == 0) return;
    auto* unused = static_cast<DLManagedTensor*>(PyCapsule_GetPointer(self, kUnusedCapsule));
    unused->deleter(unused);
  });
  py::object view = jaxlib("_jax").attr("dlpack_managed_tensor_to_buffer")(capsule, c.device, py::none());
  py::list copies = c.xla.attr("batched_copy_array_to_devices_with_sharding")(
      py::make_tuple(view), py::make_tuple(c.xla.attr("DeviceList")(py::make_tuple(c.device))), py::make_tuple(c.whole),
      py::make_tuple(c.xla.attr("ArrayCopySemantics").attr("ALWAYS_COPY")));
  return copies[0].attr("block_until_ready")();
}

// Each side must see what the other has written, and ATen's libraries must work beside XLA's.
void self_test(c10::Device device) {
  constexpr int64_t kSize = 16;
  const hlo::Type type{hlo::DType::F32, {kSize, kSize}};
  OnAtenDevice on_device(device);
  auto compute = [](const at::Tensor& x) {
    at::Tensor image = x.view({1, 1, kSize, kSize});
    return x.copy_(x.mm(x.t()).add_(at::conv2d(image, image).squeeze()));
  };
  at::Tensor values = at::arange(type.numel(), at::kFloat).remainder(3).view(type.shape);
  Buffer uploaded(upload_to_one_device(type, values.const_data_ptr()), type, Buffer::Place::OneDevice);
  compute(values);
  Loan loan = export_buffer(uploaded);
  at::Tensor bytes = bytes_at(loan.address, type, {}, device);
  compute(bytes.view(at::kFloat).squeeze(-1));
  py::object imported = import_copy(bytes, type.dtype);
  for (py::handle array : {uploaded.array->get(), py::handle(imported)}) {
    py::array seen = array.attr("_single_device_array_to_np_array_did_copy")()[py::int_(0)];
    TORCH_CHECK(std::memcmp(seen.data(), values.const_data_ptr(), type.bytes()) == 0, "XLA read other values");
  }
}

bool passes_self_test(c10::Device device) {
  try {
    self_test(device);
  } catch (const std::exception& error) {
    const auto* of_python = dynamic_cast<const py::error_already_set*>(&error);
    if (of_python != nullptr && !of_python->matches(PyExc_Exception)) throw;
    const auto* of_torch = dynamic_cast<const c10::Error*>(&error);
    callbacks().warn_of_failed_self_test(device.str(),
                                         of_torch != nullptr ? of_torch->what_without_backtrace() : error.what());
    return false;
  }
  tested_device = device;
  return has_passed = true;
}

}  // namespace

std::optional<c10::Device> aten_device() {
  std::optional<c10::Device> device = chosen_device();
  if (!device || device->is_cpu() || has_passed) return device;
  PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<bool> passed;
  auto test = [&] { return passed.call_once_and_store_result([&] { return passes_self_test(*device); }).get_stored(); };
  return with_python("start", test) ? device : std::nullopt;
}

bool has_aten_device() { return aten_device().has_value(); }
bool has_host_memory() { return device_type() == "CPU" || (started() && chosen_device() == c10::Device(c10::kCPU)); }

std::optional<c10::Device> device_of(const Buffer& buffer) {
  if (buffer.place == Buffer::Place::AllDevices || buffer.type.numel() == 0) return std::nullopt;
  if (buffer.place == Buffer::Place::Aten) return buffer.device;
  return has_passed ? tested_device : has_host_memory() ? std::optional<c10::Device>(c10::kCPU) : std::nullopt;
}

BufferPtr adopt_shared(hlo::Type type, c10::Storage storage) {
  auto buffer = std::make_shared<Buffer>(std::move(type), nullptr, hlo::Ints(), c10::kCPU);
  buffer->shared = std::move(storage);
  return buffer;
}

void* lend(const Buffer& buffer) {
  if (void* address = buffer.address) return address;
  if (buffer.shared) {
    static auto& mutex = *new std::mutex;
    std::lock_guard lock(mutex);
    return buffer.address = buffer.shared.mutable_data();
  }
  wait(buffer);
  return with_python("read a tensor", [&]() -> void* {
    // On the host, ATen has done its work by the time that it returns.
    if (!has_passed) return buffer.address = export_buffer(buffer).address;
    if (!buffer.loan || !buffer.loan->capsule)
      buffer.loan = loans().emplace_back(std::make_shared<Loan>(export_buffer(buffer)));
    return buffer.loan->address;
  });
}

const hlo::Ints& strides_of(const Buffer& buffer) { return buffer.strides; }

py::object copy_through_aten(const Buffer& buffer, bool channels_last) {
  c10::Device device = device_of(buffer).value();
  make_room_for_xla(buffer.type.bytes());
  OnAtenDevice on_device(device);
  at::Tensor bytes = bytes_at(lend(buffer), buffer.type, buffer.strides, device);
  int64_t rank = buffer.type.rank();
  return import_copy(channels_last ? bytes.permute(hlo::concat(hlo::channels_last_order(rank), {rank})) : bytes,
                     buffer.type.dtype);
}

void download_through_aten(const Buffer& buffer, void* data) {
  c10::Device device = device_of(buffer).value();
  OnAtenDevice on_device(device);
  at::Tensor bytes = bytes_at(lend(buffer), buffer.type, buffer.strides, device);
  WithoutGil released;
  bytes_at(data, buffer.type, {}, c10::kCPU).copy_(bytes);
}

void wait_for_aten() {
  if (!has_passed) return;
  with_python("run a graph", [] {
    // What has no user left by now gets no more work.
    std::vector<std::shared_ptr<Loan>> unused;
    std::erase_if(loans(), [&](const auto& loan) { return loan.use_count() == 1 && (unused.push_back(loan), true); });
    wait_for(*tested_device);
  });
}

bool is_aten_idle() { return !has_passed || stream_of(*tested_device).query(); }

void end_loans() {
  if (!has_passed) return;
  with_python("run a graph", [] {
    std::vector<py::object> capsules;
    for (const std::shared_ptr<Loan>& loan : std::exchange(loans(), {})) capsules.push_back(std::move(loan->capsule));
    wait_for(*tested_device);
  });
}

int64_t memory_available_to_aten() {
  c10::DeviceAllocator* allocator = caching_allocator();
  if (allocator == nullptr || !allocator->initialized()) return available_memory();
  c10::CachingDeviceAllocator::DeviceStats statistics = allocator->getDeviceStats(tested_device->index());
  return static_cast<int64_t>(allocator->getMemoryInfo(tested_device->index()).first) +
         statistics.reserved_bytes[0].current - statistics.allocated_bytes[0].current;
}

void make_room_for_xla(int64_t bytes) {
  constexpr int64_t kSpare = int64_t{1} << 30;  // For the libraries' workspaces.
  release_idle_pages(bytes);
  c10::DeviceAllocator* allocator = may_have_cached ? caching_allocator() : nullptr;
  if (allocator == nullptr || !allocator->initialized()) return;
  if (static_cast<int64_t>(allocator->getMemoryInfo(tested_device->index()).first) - kSpare >= bytes) return;
  may_have_cached = false;
  WithoutGil released;
  allocator->emptyCache();
}

OnAtenDevice::OnAtenDevice(c10::Device device) {
  if (device.is_cpu()) return;
  stream_.reset_stream(stream_of(device));
  may_have_cached = true;
}

}  // namespace lazuli::runtime
