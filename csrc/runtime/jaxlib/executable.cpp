// Compiles programs, or loads them from the disk cache, and runs them.
#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "config/settings.h"
#include "runtime/cpu/block_cache.h"
#include "runtime/cpu/denormals.h"
#include "runtime/cpu/host.h"
#include "runtime/disk_cache.h"
#include "runtime/free_list.h"
#include "runtime/gpu_caches.h"
#include "runtime/jaxlib/client.h"
#include "stablehlo/cpu_forms.h"
#include "stablehlo/movement.h"
#include "stablehlo/safeguards.h"

namespace lazuli::runtime {
namespace {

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

py::object options_for(const Client& c, const Placement& placement, const CompileOptions& overrides) {
  py::object options = c.xla.attr("CompileOptions")();
  options.attr("env_option_overrides") = py::list(py::cast(overrides).attr("items")());
  py::object ids = device_ids(c, placement);
  py::object build = options.attr("executable_build_options");
  build.attr("num_replicas") = ids.attr("shape")[py::int_(0)];
  build.attr("num_partitions") = ids.attr("shape")[py::int_(1)];
  build.attr("device_assignment") = c.xla.attr("DeviceAssignment").attr("create")(ids);
  build.attr("use_spmd_partitioning") = placement.partitioned;
  build.attr("use_shardy_partitioner") = placement.partitioned;
  return options;
}

// With the module, all that a compiled program depends on. A kernel is only a call in that, and is bound when it runs.
std::string describe_compiler(const Client& c, const CompileOptions& options) {
  return py::repr(py::make_tuple(c.config.version, jaxlib("version").attr("__version__"), c.config.platform,
                                 c.client.attr("platform_version"), c.config.plugin_identity,
                                 c.device.attr("device_kind"), py::bytes(describe_processor()), options,
                                 py::bytes(c.config.xla_flags)));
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

// Whatever goes wrong with the compiler's own caches costs only another compile.
py::object with_gpu_caches(const GpuCaches& caches, const CompileOptions& options, const auto& compile) {
  CompileOptions extended = options;
  extended.merge(CompileOptions(caches.options()));
  if (std::optional<py::object> compiled = attempt([&] { return compile(extended); })) {
    caches.keep();
    return *compiled;
  }
  py::object compiled = compile(options);
  caches.discard();
  return compiled;
}

std::pair<py::object, Executable::Origin> load_or_compile(const Client& c, const std::string& stablehlo,
                                                          const Placement& placement, const CompileOptions& options) {
  using enum Executable::Origin;
  py::object devices = c.xla.attr("DeviceList")(py::tuple(devices_of(c, placement)));
  auto compile = [&](const CompileOptions& given) {
    return c.client.attr("compile_and_load")(stablehlo, devices, options_for(c, placement, given));
  };
  std::shared_ptr<const Settings> now = settings();
  if (now->disk_cache_folder.empty()) return {compile(options), Compiled};

  DiskCache cache(now->disk_cache_folder, now->disk_cache_read_only, now->disk_cache_bytes);
  std::string compiler = describe_compiler(c, options);
  std::string key = compiler + std::string(py::repr(device_ids(c, placement).attr("tolist")())) + stablehlo;
  if (std::optional<std::string> stored = cache.load(key)) {
    auto load = [&] {
      return c.client.attr("deserialize_executable")(py::bytes(*stored), devices, options_for(c, placement, options));
    };
    if (std::optional<py::object> loaded = attempt(load)) return {*loaded, Loaded};
  }
  // Processes that tune one program together must all start from the same choices.
  bool has_gpu_caches = c.config.platform == "CUDA" && (c.config.size == 1 || !placement.partitioned);
  py::object compiled =
      has_gpu_caches ? with_gpu_caches(GpuCaches(cache, compiler), options, compile) : compile(options);
  if (cache.read_only()) return {compiled, Missed};
  std::optional<py::object> bytes = attempt([&] { return c.client.attr("serialize_executable")(compiled); });
  return {compiled, bytes && cache.store(key, bytes->cast<std::string>()) ? Missed : MissedAndNotStored};
}

// Whether the partitioner has put a collective in the program.
bool communicates(const py::object& loaded) {
  py::object module = loaded.attr("hlo_modules")()[py::int_(0)];
  for (py::handle computation : module.attr("computations")()) {
    for (py::handle instruction : computation.attr("instructions")()) {
      auto opcode = instruction.attr("opcode").attr("name").cast<std::string>();
      if (opcode.starts_with("kCollective") || opcode.starts_with("kAllGather") || opcode.starts_with("kAllReduce") ||
          opcode.ends_with("AllToAll") || opcode == "kReduceScatter")
        return true;
    }
  }
  return false;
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
    if (client().has_xla_cpu_compiler) use_cpu_forms(module);
    add_safeguards(module);
    return module.text();
  }();
  state_ = with_python("compile a graph", [&] {
    const Client& c = client();
    if (c.has_xla_cpu_compiler) check_room_to_compile(std::ssize(stablehlo));
    auto [loaded, origin] = load_or_compile(c, stablehlo, placement, compile_options(c, module, placement, options));

    py::list handlers;
    py::dict unchecked = jaxlib_is_at_least(0, 11) ? py::dict() : py::dict("_skip_checks"_a = true);
    for (size_t i = 0; i < results.size(); ++i) {
      const hlo::Sharding* sharding = placement.partitioned ? placement.results[i] : nullptr;
      hlo::Type stored = sharding != nullptr ? sharding->padded_type(results[i]) : results[i];
      if (placement.channels_last_results.contains(i))
        stored.shape = hlo::pick(stored.shape, hlo::channels_last_order(stored.rank()));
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
    bool joint = placement.partitioned && std::ssize(c.devices.local) < c.devices.count() && communicates(loaded);
    return std::unique_ptr<State>(new State{PythonObject(loaded), PythonObject(loaded.attr("execute_sharded")),
                                            PythonObject(handlers), results, placement, memory, origin,
                                            joint ? std::optional(std::hash<std::string>()(stablehlo)) : std::nullopt});
  });
}

Executable::~Executable() = default;

Executable::Memory Executable::memory() const { return state_->memory; }
Executable::Origin Executable::origin() const { return state_->origin; }

std::string Executable::text() const {
  return with_python("print a program",
                     [&] { return state_->loaded.get().attr("get_hlo_text")().cast<std::string>(); });
}

Executable::Arguments Executable::prepare(std::vector<BufferPtr> buffers) const {
  return with_python("run a graph", [&] {
    const Placement& placement = state_->placement;
    for (size_t i = 0; i < buffers.size(); ++i) {
      buffers[i] = placement.partitioned ? place(buffers[i])
                                         : on_one_device(buffers[i], placement.channels_last_arguments.contains(i));
    }
    wait_for_aten();
    make_room_for_xla(state_->memory.allocated);
    Arguments arguments{std::move(buffers)};
    if (state_->digest) {  // Different programs would exchange the wrong data, or abort.
      arguments.interrupted = callbacks().agree_on_program(*state_->digest, take_digest_of_shared_uploads());
    }
    return arguments;
  });
}

std::vector<BufferPtr> Executable::execute(const Arguments& arguments, std::span<const int> donated) const {
  age_cached_blocks();
  if (client().config.platform == "CPU") follow_denormal_mode();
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
      auto buffer = make_recycled<Buffer>(outputs[i], state_->results[i],
                                          placement.partitioned ? Buffer::Place::AllDevices : Buffer::Place::OneDevice,
                                          placement.partitioned ? placement.results[i] : hlo::Sharding::unmarked());
      if (placement.channels_last_results.contains(i)) buffer->set_channels_last();
      buffers.push_back(std::move(buffer));
    }
    return buffers;
  });
}

}  // namespace lazuli::runtime
