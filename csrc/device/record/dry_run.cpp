#include "device/record/dry_run.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <map>

#include "device/tensor/transfer.h"
#include "graph/aten/clean_state.h"
#include "graph/aten/memo.h"
#include "graph/exec/executor.h"
#include "runtime/cpu/allocator.h"

namespace lazuli {
namespace {

// Ends a dry run that has found nothing wrong so far.
using Stop = runtime::AllocationLimit::Exceeded;

// A CPU storage of zeros, which take no memory until they are written.
c10::Storage mapped_zeros(size_t bytes) {
  size_t length = std::max<size_t>(bytes, 1);
  void* data = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) throw Stop();  // NOLINT(bugprone-std-exception-baseclass)
  c10::Storage storage =
      at::from_blob(
          data, {static_cast<int64_t>(bytes)}, [length](void* start) { munmap(start, length); }, at::kByte)
          .storage();
  return {c10::Storage::use_byte_size_t(), bytes, storage.set_data_ptr({}), c10::GetCPUAllocator(), true};
}

// Makes dummies with the real tensors' offsets, strides and aliasing.
MakeDummy aliased_zeros() {
  return [storages = std::map<c10::StorageImpl*, c10::Storage>()](const at::Tensor& t) mutable {
    c10::Storage& zeros = storages[t.storage().unsafeGetStorageImpl()];
    if (!zeros) zeros = mapped_zeros(t.storage().nbytes());
    return at::empty({0}, t.scalar_type()).set_(zeros, t.storage_offset(), t.sizes(), t.strides());
  };
}

Stack run_on_cpu(const Operator& op, Stack stack) {
  op.handle.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  return stack;
}

Stack run_on_cpu(const Operator& op, Arguments arguments, const MakeDummy& make_dummy) {
  return run_on_cpu(op, moved_to(op, arguments, at::kCPU, make_dummy));
}

// Returns the kernel's error, if it has one.
std::exception_ptr attempt(const std::function<void()>& run) {
  try {
    run();
  } catch (const c10::NotImplementedError&) {
    throw;
  } catch (const Stop&) {
    return nullptr;
  } catch (const std::exception&) {
    return std::current_exception();
  }
  return nullptr;
}

std::string message_of(const std::exception_ptr& error) {
  try {
    if (error) std::rethrow_exception(error);
  } catch (const c10::Error& error) {
    return error.msg();
  } catch (const std::exception& error) {
    return error.what();
  }
  return {};
}

// Tries zeros, which are valid indices, then ones, which are valid divisors and probabilities.
std::exception_ptr attempt_filled(const Operator& op, Arguments arguments, Stack& returns) {
  auto run = [&](int fill) {
    returns = run_on_cpu(op, arguments, [&](const at::Tensor& t) {
      return at::empty({geometry_of(t).span()}, t.scalar_type()).fill_(fill).as_strided(t.sizes(), t.strides());
    });
  };
  return attempt([&] { run(0); }) ? attempt([&] { run(1); }) : nullptr;
}

}  // namespace

Stack moved_to(const Operator& op, Arguments arguments, c10::DeviceType device, const MakeDummy& make_dummy) {
  Stack stack;
  for (const c10::IValue& argument : arguments) {
    stack.push_back(map_tensors(argument, [&](const at::Tensor& t) { return is_host_scalar(t) ? t : make_dummy(t); }));
  }
  if (op.device_argument) stack[*op.device_argument] = c10::Device(device);
  if (op.generator_argument) {
    stack[*op.generator_argument] = device == at::kCPU ? c10::IValue(at::detail::createCPUGenerator()) : c10::IValue();
  }
  return stack;
}

bool can_dry_run(const Operator& op) {
  bool draws_from_global_state = op.handle.hasTag(at::Tag::nondeterministic_seeded) && !op.generator_argument;
  return op.name.starts_with("aten::") && op.handle.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU) &&
         !draws_from_global_state;
}

Stack dry_run(const Operator& op, Arguments arguments) {
  Stack returns;
  std::exception_ptr error = attempt_filled(op, arguments, returns);
  if (!error) return returns;
  try {
    return run_on_cpu(op, arguments, [](const at::Tensor& t) { return t.is_xla() ? to_host(t) : t; });
  } catch (const graph::NoValue&) {
    std::rethrow_exception(error);
  }
}

std::optional<Stack> dry_run_if_small(const Operator& op, Arguments arguments, size_t most_bytes) {
  runtime::AllocationLimit limit(most_bytes);
  Stack returns;
  try {
    attempt_filled(op, arguments, returns);
  } catch (const c10::NotImplementedError&) {
    return std::nullopt;
  }
  return returns.empty() ? std::nullopt : std::optional(returns);
}

bool runs_on_dummies(const Operator& op, Arguments arguments) {
  Stack returns;
  return !attempt_filled(op, arguments, returns);
}

bool passes_first_checks(const Operator& op, Arguments arguments) {
  return !attempt([&] {
    Stack stack = moved_to(op, arguments, at::kCPU, aliased_zeros());
    runtime::AllocationLimit none(0);
    run_on_cpu(op, std::move(stack));
  });
}

void dry_run_mutation(const Operator& op, Arguments arguments, Arguments functional_arguments) {
  static auto& passed = *new Memo<bool>;
  if (!can_dry_run(op)) return;
  Key key;
  key.add(reinterpret_cast<intptr_t>(&op));
  std::map<c10::StorageImpl*, int64_t> storages;
  for (const c10::IValue& argument : arguments) {
    add_to_key(key, argument);
    for_each_tensor(argument, [&](const at::Tensor& t) {
      key.add({storages.try_emplace(t.storage().unsafeGetStorageImpl(), storages.size()).first->second,
               t.storage_offset()});
    });
  }
  passed.get(key, [&] {
    CleanState clean;
    std::exception_ptr error;
    try {
      error = attempt([&] { run_on_cpu(op, arguments, aliased_zeros()); });
      // If the functional form has the same error, the cause is the zeros, not the write.
      auto functional = [&] { run_on_cpu(Operator::of(*op.functional), functional_arguments, aliased_zeros()); };
      if (error && message_of(error) == message_of(attempt(functional))) error = nullptr;
    } catch (const c10::NotImplementedError&) {
      error = nullptr;  // The device has dtypes that the CPU kernel lacks.
    }
    if (error) std::rethrow_exception(error);
    return std::make_shared<bool>(true);
  });
}

}  // namespace lazuli
