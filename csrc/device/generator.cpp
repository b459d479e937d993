#include "device/generator.h"

#include <ATen/EmptyTensor.h>
#include <ATen/detail/XLAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "device/storage.h"
#include "graph/executor.h"

namespace lazuli {
namespace {

constexpr uint64_t kIncrement = 0x9E3779B97F4A7C15;

class Generator final : public c10::GeneratorImpl {
 public:
  Generator() : GeneratorImpl(c10::Device(at::kXLA, 0), c10::DispatchKeySet(c10::DispatchKey::XLA)) {}

  static c10::DeviceType device_type() { return at::kXLA; }
  uint64_t position() const { return state_.seed + state_.offset * kIncrement; }

  // SplitMix64.
  uint64_t next() {
    ++state_.offset;
    uint64_t z = position();
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB;
    return z ^ (z >> 31);
  }

  void set_current_seed(uint64_t seed) override { state_ = {.seed = seed}; }
  uint64_t current_seed() const override { return state_.seed; }
  void set_offset(uint64_t offset) override { state_.offset = offset; }
  uint64_t get_offset() const override { return state_.offset; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_.seed;
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    at::TensorBase bytes = at::detail::empty_cpu({sizeof(State)}, at::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state_, sizeof(State));
    return bytes.getIntrusivePtr();
  }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(State), "expected the state of an xla generator, which has ", sizeof(State),
                " bytes, but got ", bytes.numel());
    State state;
    std::memcpy(&state, bytes.data(), sizeof(State));
    TORCH_CHECK(state.version == State().version, "expected version ", State().version,
                " of an xla generator's state, but got version ", state.version);
    state_ = state;
  }

 private:
  // Users store these bytes: another layout, or other draws from them, need another version.
  struct State {
    uint64_t version = 1;
    uint64_t seed = c10::default_rng_seed_val;
    uint64_t offset = 0;
  };

  Generator* clone_impl() const override {
    auto* clone = new Generator;
    clone->state_ = state_;
    return clone;
  }

  State state_;
};

// PyTorch finds generators and pinned memory here.
struct Hooks final : at::XLAHooksInterface {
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
    return at::make_generator<Generator>();
  }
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
  void record(void** /*event*/, const c10::Stream& /*stream*/, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {}
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
  bool queryEvent(void* /*event*/) const override { return true; }
  void synchronizeEvent(void* /*event*/) const override { synchronizeDevice(0); }
  void synchronizeStream(const c10::Stream& /*stream*/) const override { synchronizeDevice(0); }
  void synchronizeDevice(c10::DeviceIndex /*index*/) const override {
    graph::launch_pending("a synchronization of the device");
    graph::wait();
  }
};

C10_REGISTER_GUARD_IMPL(XLA, DeviceGuard);
REGISTER_ALLOCATOR(at::kXLA, cell_allocator())

}  // namespace

const at::Generator& default_generator() {
  static const auto* generator = new at::Generator(at::make_generator<Generator>());
  return *generator;
}

int64_t next_random_key(const std::optional<at::Generator>& generator) {
  auto* source = at::get_generator_or_default<Generator>(generator, default_generator());
  std::lock_guard lock(source->mutex_);
  return static_cast<int64_t>(source->next());
}

uint64_t resuming_seed() {
  auto* source = default_generator().get<Generator>();
  std::lock_guard lock(source->mutex_);
  return source->position();
}

}  // namespace lazuli

namespace at {
C10_REGISTER_CLASS(XLAHooksRegistry, torch_xla::detail::XLAHooks, lazuli::Hooks)  // PyTorch asks for this name.
}  // namespace at
