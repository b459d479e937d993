#include "device/tensor/generator.h"

#include <ATen/EmptyTensor.h>

#include <span>

#include "lowering/registry.h"

namespace lazuli {
namespace {

class Generator final : public c10::GeneratorImpl {
 public:
  Generator() : GeneratorImpl(c10::Device(at::kXLA, 0), c10::DispatchKeySet(c10::DispatchKey::XLA)) {}

  static c10::DeviceType device_type() { return at::kXLA; }
  uint64_t position() const { return state_.seed + state_.offset * lowering::kRandomIncrement; }
  uint64_t next() { return lowering::random_bits_at(state_.seed, state_.offset++); }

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
    std::span words(static_cast<const std::byte*>(bytes.data()), bytes.numel());
    if (uint64_t version = 0; words.size() == sizeof version + sizeof(State)) {
      std::memcpy(&version, words.data(), sizeof version);
      TORCH_CHECK(version == 1, "expected version 1 of an xla generator's state of this size, but got version ",
                  version);
      words = words.subspan(sizeof version);
    }
    TORCH_CHECK(words.size() == sizeof(State), "expected the state of an xla generator, which has ", sizeof(State),
                " bytes, but got ", bytes.numel());
    std::memcpy(&state_, words.data(), sizeof(State));
  }

 private:
  // Users store these bytes. DTensor edits them, and takes them to be CUDA's, so version 2 is known by its size alone.
  // Version 1 had its number before them. Another layout, or other draws, need a size of their own and such a number.
  struct State {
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

}  // namespace

at::Generator new_generator() { return at::make_generator<Generator>(); }

const at::Generator& default_generator() {
  static const auto* generator = new at::Generator(new_generator());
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
