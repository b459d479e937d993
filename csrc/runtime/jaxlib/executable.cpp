// Compiles programs, or loads them from the disk cache, and runs them.
#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "config/settings.h"
#include "runtime/cpu/block_cache.h"
#include "runtime/cpu/host.h"
#include "runtime/disk_cache.h"
#include "runtime/free_list.h"
#include "runtime/jaxlib/client.h"
#include "stablehlo/safeguards.h"

namespace lazuli::runtime {
namespace {

CompileOptions cpu_options(const hlo::Module& module, const Placement& placement) {
  // This pass would drop the barriers that keep recomputation apart from the forward pass.
  std::string disabled = "cse_barrier_expander";
  // This one compiles a small loop as a single function, which can hold no barrier. XLA's own loops have none.
  if (module.has("stablehlo.while")) disabled += ",small-while-loop-hoisting";
  CompileOptions options;
  if (placement.partitioned) {  // By default, all of FSDP's weights and gradients would be whole at once.
    disabled += ",cpu-all-reduce-combiner";
    options["xla_cpu_enable_concurrency_optimized_scheduler"] = false;
  }
  options["xla_disable_hlo_passes"] = disabled;
  // The older code generator compiles twice as fast, runs no slower, and is the one that heeds the vector width.
  if (!jaxlib_is_at_least(0, 11)) options["xla_cpu_use_fusion_emitters"] = false;
  // The YNNPACK fusions give wrong sums past 32,768 columns, drop NaN from maxima, and crash at rank 7.
  options["xla_cpu_experimental_ynn_fusion_type"] = std::string();
#ifdef __x86_64__
  // Without the instructions, XLA's 512-bit maths routines can crash.
  if (__builtin_cpu_supports("avx512f")) options["xla_cpu_prefer_vector_width"] = int64_t{512};
#endif
  return options;
}

CompileOptions cuda_options(const Placement& placement, bool deterministic) {
  // Only cuBLAS's products take their bias before rounding, and are padded to sizes that suit the tensor cores.
  CompileOptions options{{"xla_gpu_enable_triton_gemm", false}};
  if (deterministic) options["xla_gpu_exclude_nondeterministic_ops"] = true;
  // Otherwise each process waits for the others to compile the same module, and a replica's graphs are its own.
  if (!placement.partitioned) options["xla_gpu_shard_autotuning"] = false;
  return options;
}

py::list compile_options(const Client& c, const hlo::Module& module, const Placement& placement,
                         const Executable::Options& given) {
  CompileOptions options = given.custom;                 // An insertion keeps what is there.
  options.emplace("xla_allow_excess_precision", false);  // Round each bf16 result, as eager does.
  if (c.config.platform == "CPU") options.merge(cpu_options(module, placement));
  if (c.config.platform == "CUDA") options.merge(cuda_options(placement, given.deterministic));
  return py::cast(options).attr("items")();
}

py::list devices_of(const Client& c, const Placement& placement) {
  if (placement.partitioned) return c.all_devices;
  py::list chosen;
  if (placement.replicas.empty()) chosen.append(c.device);
  for (int64_t rank : placement.replicas) {
    auto first = std::ranges::find(c.devices.processes, rank);
    if (first == c.devices.processes.end()) throw Error(hlo::str("the process of rank ", rank, " has no device"));
    chosen.append(c.all_devices[first - c.devices.processes.begin()]);
  }
  return chosen;
}

// A row for each replica, and a column for each partition.
py::object device_ids(const Client& c, const Placement& placement) {
  py::list ids;
  for (py::handle device : devices_of(c, placement)) ids.append(device.attr("id"));
  py::object column = py::module_::import("numpy").attr("array")(ids).attr("reshape")(-1, 1);
  return placement.partitioned ? column.attr("T") : column;
}

py::object options_for(const Client& c, const Placement& placement, const py::list& overrides) {
  py::object options = c.xla.attr("CompileOptions")();
  options.attr("env_option_overrides") = overrides;
  py::object ids = device_ids(c, placement);
  py::object build = options.attr("executable_build_options");
  build.attr("num_replicas") = ids.attr("shape")[py::int_(0)];
  build.attr("num_partitions") = ids.attr("shape")[py::int_(1)];
  build.attr("device_assignment") = c.xla.attr("DeviceAssignment").attr("create")(ids);
  build.attr("use_spmd_partitioning") = placement.partitioned;
  build.attr("use_shardy_partitioner") = placement.partitioned;
  return options;
}

// All that a compiled program depends on. A kernel is only a call in the module's text, and is bound when it runs.
std::string cache_key(const Client& c, const std::string& stablehlo, const Placement& placement,
                      const py::list& overrides) {
  py::tuple facts =
      py::make_tuple(c.config.version, jaxlib("version").attr("__version__"), c.config.platform,
                     c.client.attr("platform_version"), c.device.attr("device_kind"), py::bytes(describe_processor()),
                     overrides, py::bytes(c.config.xla_flags), device_ids(c, placement).attr("tolist")());
  return std::string(py::repr(facts)) + stablehlo;
}

// Nothing if XLA or the plugin refuses.
template <typename Function>
std::optional<py::object> attempt(Function function) {
  try {
    return function();
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return std::nullopt;
  }
}

std::pair<py::object, Executable::Origin> load_or_compile(const Client& c, const std::string& stablehlo,
                                                          const Placement& placement, const py::list& overrides) {
  using enum Executable::Origin;
  py::object options = options_for(c, placement, overrides);
  py::object devices = c.xla.attr("DeviceList")(py::tuple(devices_of(c, placement)));
  std::optional<DiskCache> cache;
  if (auto now = settings(); !now->disk_cache_folder.empty()) {
    cache.emplace(now->disk_cache_folder, now->disk_cache_read_only, now->disk_cache_bytes);
  }
  std::string key = cache ? cache_key(c, stablehlo, placement, overrides) : "";
  if (std::optional<std::string> stored = cache ? cache->load(key) : std::nullopt) {
    auto load = [&] { return c.client.attr("deserialize_executable")(py::bytes(*stored), devices, options); };
    if (std::optional<py::object> loaded = attempt(load)) return {*loaded, Loaded};
  }
  py::object compiled = c.client.attr("compile_and_load")(stablehlo, devices, options);
  if (!cache || cache->read_only()) return {compiled, cache ? Missed : Compiled};
  std::optional<py::object> bytes = attempt([&] { return c.client.attr("serialize_executable")(compiled); });
  return {compiled, bytes && cache->store(key, bytes->cast<std::string>()) ? Missed : MissedAndNotStored};
}

std::string text_of(py::handle loaded) { return loaded.attr("get_hlo_text")().cast<std::string>(); }

bool communicates(const std::string& hlo) {
  auto has = [&](const char* op) { return hlo.find(op) != std::string::npos; };
  return std::ranges::any_of(std::array{" all-", " reduce-scatter", " collective-"}, has);
}

}  // namespace

struct Executable::State {
  PythonObject loaded, execute, handlers;
  std::vector<hlo::Type> results;
  Placement placement;
  Memory memory;
  Origin origin;
  /// A digest of the program, if all processes must run it together.
  std::optional<size_t> digest;
};

Executable::Executable(hlo::Module module, const std::vector<hlo::Type>& results, const Placement& placement,
                       const Options& options) {
  start_client();
  std::string stablehlo = [&] {
    WithoutGil released;
    add_safeguards(module);
    return module.text();
  }();
  state_ = with_python("compile a graph", [&] {
    const Client& c = client();
    if (c.config.platform == "CPU") check_room_to_compile(std::ssize(stablehlo));
    auto [loaded, origin] = load_or_compile(c, stablehlo, placement, compile_options(c, module, placement, options));

    py::list handlers;
    py::dict unchecked = jaxlib_is_at_least(0, 11) ? py::dict() : py::dict("_skip_checks"_a = true);
    for (size_t i = 0; i < results.size(); ++i) {
      const hlo::Sharding* sharding = placement.partitioned ? placement.results[i] : nullptr;
      hlo::Type stored = sharding != nullptr ? sharding->padded_type(results[i]) : results[i];
      handlers.append(
          c.xla.attr("array_result_handler")(c.abstract_value(stored), c.array_sharding(sharding), true, **unchecked));
    }
    Memory memory;
    try {
      py::object statistics = loaded.attr("get_compiled_memory_stats")();
      auto bytes = [&](const char* name) { return statistics.attr(name).cast<int64_t>(); };
      memory = {bytes("argument_size_in_bytes"),
                bytes("temp_size_in_bytes") + bytes("output_size_in_bytes") - bytes("alias_size_in_bytes")};
    } catch (py::error_already_set&) {
      if (c.config.platform == "CPU") throw;  // A plugin need not know.
    }
    bool joint =
        placement.partitioned && std::ssize(c.devices.local) < c.devices.count() && communicates(text_of(loaded));
    return std::unique_ptr<State>(new State{PythonObject(loaded), PythonObject(loaded.attr("execute_sharded")),
                                            PythonObject(handlers), results, placement, memory, origin,
                                            joint ? std::optional(std::hash<std::string>()(stablehlo)) : std::nullopt});
  });
}

Executable::~Executable() = default;

Executable::Memory Executable::memory() const { return state_->memory; }
Executable::Origin Executable::origin() const { return state_->origin; }

std::string Executable::text() const {
  return with_python("print a program", [&] { return text_of(state_->loaded.get()); });
}

Executable::Arguments Executable::prepare(std::vector<BufferPtr> buffers) const {
  return with_python("run a graph", [&] {
    for (BufferPtr& buffer : buffers) buffer = state_->placement.partitioned ? place(buffer) : on_one_device(buffer);
    Arguments arguments{std::move(buffers)};
    if (state_->digest) {  // Different programs would exchange the wrong data, or abort.
      arguments.interrupted = callbacks().agree_on_program(*state_->digest, take_digest_of_shared_uploads());
    }
    return arguments;
  });
}

std::vector<BufferPtr> Executable::execute(const Arguments& arguments, std::span<const int> donated) const {
  age_cached_blocks();
  return with_python("run a graph", [&] {
    auto interrupt = c10::make_scope_exit([&] {
      if (arguments.interrupted) PyErr_SetInterrupt();
    });
    const Placement& placement = state_->placement;
    py::list arrays(arguments.buffers.size());
    for (size_t i = 0; i < arguments.buffers.size(); ++i) arrays[i] = arguments.buffers[i]->array->get();
    for (int position : donated) arguments.buffers[position]->stop_counting();
    py::list outputs = state_->execute.get()(arrays).attr("consume_with_handlers")(state_->handlers.get());
    std::vector<BufferPtr> buffers;
    buffers.reserve(outputs.size());
    for (size_t i = 0; i < outputs.size(); ++i) {
      buffers.push_back(make_recycled<Buffer>(
          outputs[i], state_->results[i], placement.partitioned ? Buffer::Place::AllDevices : Buffer::Place::OneDevice,
          placement.partitioned ? placement.results[i] : hlo::Sharding::unmarked()));
    }
    return buffers;
  });
}

}  // namespace lazuli::runtime
