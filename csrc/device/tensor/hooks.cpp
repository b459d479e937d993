// Registers the device with PyTorch: its hooks, its device guard and its allocator.
#include <ATen/detail/XLAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include "device/tensor/generator.h"
#include "device/tensor/storage.h"
#include "graph/exec/executor.h"

namespace lazuli {
namespace {

// PyTorch finds generators and pinned memory here.
struct Hooks final : at::XLAHooksInterface {
  Hooks() = default;
  explicit Hooks(at::XLAHooksArgs /*empty*/) {}  // Older PyTorch's registry passes this.

  void init() const override {}
  bool hasXLA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  std::string showConfig() const override { return "  - Lazuli (torch_xla)\n"; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return runtime::started(); }
  c10::DeviceIndex deviceCount() const override { return kDeviceCount; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  at::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex /*index*/) const override { return default_generator(); }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    check_device({at::kXLA, index});
    return new_generator();
  }
};

// One stream keeps the order anyway, so the work before an event is launched only when the host asks for it. One that
// keeps the time asks at once, since XLA has no device clock.
struct Event {
  uint64_t launched_run() {
    if (!run) graph::launch_pending("an event");
    return *(run = run.value_or(graph::latest_run()));
  }

  std::optional<uint64_t> run;
  std::chrono::steady_clock::time_point time;
};

// One device with one stream, on which work runs in order.
struct DeviceGuard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return at::kXLA; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }
  c10::Device getDevice() const override { return {at::kXLA, 0}; }
  void setDevice(c10::Device device) const override { check_device(device); }
  void uncheckedSetDevice(c10::Device /*device*/) const noexcept override {}
  c10::Device exchangeDevice(c10::Device device) const override {
    setDevice(device);
    return getDevice();
  }
  c10::Stream getStream(c10::Device /*device*/) const override {
    return c10::Stream(c10::Stream::DEFAULT, getDevice());
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  void record(void** handle, const c10::Stream& /*stream*/, c10::DeviceIndex /*index*/,
              c10::EventFlag flag) const override {
    if (*handle == nullptr) *handle = new Event;
    Event& event = *static_cast<Event*>(*handle) = {};
    if (flag != c10::EventFlag::BACKEND_DEFAULT) return;
    synchronizeEvent(&event);
    event.time = std::chrono::steady_clock::now();
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
  bool queryEvent(void* event) const override {
    return event == nullptr || graph::has_ended(static_cast<Event*>(event)->launched_run());
  }
  bool queryStream(const c10::Stream& /*stream*/) const override {
    graph::launch_pending("a query of the stream");
    return graph::has_ended(graph::latest_run());
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex /*index*/) const override {
    auto elapsed = static_cast<Event*>(end)->time - static_cast<Event*>(start)->time;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) static_cast<Event*>(event)->launched_run();
    graph::wait();
  }
  void synchronizeStream(const c10::Stream& /*stream*/) const override { synchronizeDevice(0); }
  void synchronizeDevice(c10::DeviceIndex /*index*/) const override {
    graph::launch_pending("a synchronization of the device");
    graph::wait();
  }
};

C10_REGISTER_GUARD_IMPL(XLA, DeviceGuard);
REGISTER_ALLOCATOR(at::kXLA, storage_allocator())

}  // namespace
}  // namespace lazuli

namespace at {
C10_REGISTER_CLASS(XLAHooksRegistry, torch_xla::detail::XLAHooks, lazuli::Hooks)  // PyTorch asks for this name.
}  // namespace at
