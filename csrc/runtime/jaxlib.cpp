// The one file that touches jaxlib, whose client API is private and moves between versions.
#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <atomic>
#include <cstring>

#include "runtime/block_cache.h"
#include "runtime/disk_cache.h"
#include "runtime/executable.h"
#include "runtime/host.h"
#include "runtime/host_call.h"
#include "runtime/python_object.h"

namespace lazuli::runtime {

namespace py = pybind11;
using py::literals::operator""_a;

namespace {

std::atomic<int64_t> bytes_used = 0;
std::atomic<int64_t> peak_bytes_used = 0;

// Runs `function` with the GIL. Python's errors become plain C++ ones, which can be kept and dropped without it.
template <typename Function>
auto with_python(const char* doing, Function function) {
  refuse_if_forked();
  py::gil_scoped_acquire gil;
  PythonObject::release_dropped();
  try {
    return function();
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    throw Error(hlo::str("XLA failed to ", doing, ": ", std::string(py::str(error.value()))));
  }
}

py::module_ jaxlib(const std::string& name) {
  // jaxlib reads this as it loads, and would otherwise log each client's start.
  static const int kQuiet [[maybe_unused]] = setenv("TF_CPP_MIN_LOG_LEVEL", "1", 0);
  return py::module_::import(("jaxlib." + name).c_str());
}

struct Client {
  explicit Client(std::string device_type) : type(std::move(device_type)) {
    py::module_::import("torch_xla");  // If autoloading could only warn of a bad setting, this raises.
    py::module_::import("torch_xla._cache").attr("configure")();
    if (type == "CPU") {
      register_ffi_handler(std::string(kHostCallTarget), host_call_handler());
      install_block_cache();
      client = xla.attr("make_cpu_client")("num_devices"_a = 1);
    } else {
      client = load_plugin();
    }
    py::module_::import("ml_dtypes");  // Teaches NumPy the names of the low-precision types.
    device = client.attr("local_devices")()[py::int_(0)];
    devices = xla.attr("DeviceList")(py::make_tuple(device));
    sharding = xla.attr("GSPMDSharding")(devices, xla.attr("HloSharding").attr("replicate")());
  }

  py::object load_plugin() const {
    py::tuple plugin = py::module_::import("torch_xla._plugins").attr("find")(type);
    py::object name = py::str(type).attr("lower")();
    if (!xla.attr("pjrt_plugin_loaded")(name).cast<bool>()) xla.attr("load_pjrt_plugin_dynamically")(name, plugin[0]);
    if (!xla.attr("pjrt_plugin_initialized")(name).cast<bool>()) xla.attr("initialize_pjrt_plugin")(name);
    return xla.attr("make_c_api_client")(name, plugin[1]);
  }

  py::object abstract_value(const hlo::Type& of) const {
    return record("shape"_a = py::tuple(py::cast(of.shape)), "dtype"_a = py::dtype(std::string(numpy_name(of.dtype))),
                  "weak_type"_a = false);
  }

  std::string type;
  py::module_ xla = jaxlib("xla_client");
  py::object record = py::module_::import("types").attr("SimpleNamespace");
  py::object client, device, devices, sharding;
};

std::atomic<const Client*> the_client = nullptr;

// Needs the GIL.
const Client& client() {
  if (const Client* existing = the_client) return *existing;
  PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<Client> storage;
  storage.call_once_and_store_result([] {
    Client created(device_type());
    watch_forks();
    return created;
  });
  the_client = &storage.get_stored();
  return *the_client;
}

py::object parse(const std::string& stablehlo) {
  py::module_ ir = jaxlib("mlir.ir");
  py::object registry = ir.attr("DialectRegistry")();
  jaxlib("mlir._mlir_libs._jax_mlir_ext").attr("register_dialects")(registry);
  py::object context = ir.attr("Context")();
  context.attr("append_dialect_registry")(registry);
  context.attr("load_all_available_dialects")();
  jaxlib("mlir.dialects.stablehlo").attr("register_dialect")(context);
  jaxlib("mlir.dialects.chlo").attr("register_dialect")(context);
  if (stablehlo.starts_with("ML\xEFR")) {  // Bytecode.
    return jaxlib("mlir.dialects.stablehlo").attr("deserialize_portable_artifact")(context, py::bytes(stablehlo));
  }
  return ir.attr("Module").attr("parse")(stablehlo, context);
}

py::list compile_options(const Client& c) {
  py::list overrides;
  overrides.append(py::make_tuple("xla_allow_excess_precision", false));  // Round each bf16 result, as eager does.
  if (c.type == "CPU") {
    // This pass would drop the barriers that keep recomputation apart from the forward pass.
    overrides.append(py::make_tuple("xla_disable_hlo_passes", "cse_barrier_expander"));
    // The older code generator compiles twice as fast, runs no slower, and is the one that heeds the vector width.
    overrides.append(py::make_tuple("xla_cpu_use_fusion_emitters", false));
#ifdef __x86_64__
    // Without the instructions, XLA's 512-bit maths routines can crash.
    if (__builtin_cpu_supports("avx512f")) overrides.append(py::make_tuple("xla_cpu_prefer_vector_width", 512));
#endif
  }
  return overrides;
}

// All that a compiled program depends on. A kernel is only a call in the module's text, and is bound when it runs.
std::string cache_key(const Client& c, const std::string& stablehlo) {
  const char* flags = std::getenv("XLA_FLAGS");
  py::tuple facts =
      py::make_tuple(py::module_::import("torch_xla").attr("__version__"), jaxlib("version").attr("__version__"),
                     c.type, c.client.attr("platform_version"), c.device.attr("device_kind"),
                     py::bytes(describe_processor()), compile_options(c), py::bytes(flags == nullptr ? "" : flags));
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

std::pair<py::object, Executable::Origin> load_or_compile(const Client& c, const std::string& stablehlo) {
  using enum Executable::Origin;
  py::object options = c.xla.attr("CompileOptions")();
  options.attr("env_option_overrides") = compile_options(c);
  std::shared_ptr<const DiskCache> cache = disk_cache();
  std::string key = cache ? cache_key(c, stablehlo) : "";
  if (std::optional<std::string> stored = cache ? cache->load(key) : std::nullopt) {
    auto load = [&] { return c.client.attr("deserialize_executable")(py::bytes(*stored), c.devices, options); };
    if (std::optional<py::object> loaded = attempt(load)) return {*loaded, Loaded};
  }
  py::object compiled = c.client.attr("compile_and_load")(stablehlo, c.devices, options);
  if (!cache || cache->read_only()) return {compiled, cache ? Missed : Compiled};
  std::optional<py::object> bytes = attempt([&] { return c.client.attr("serialize_executable")(compiled); });
  return {compiled, bytes && cache->store(key, bytes->cast<std::string>()) ? Missed : MissedAndNotStored};
}

}  // namespace

class Buffer {
 public:
  Buffer(py::object array, int64_t bytes) : array(std::move(array)), bytes(bytes) {
    peak_bytes_used = std::max(peak_bytes_used.load(), bytes_used += bytes);
  }
  ~Buffer() { give_up(); }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  /// Stops counting the bytes, which a run has taken over.
  void give_up() const { bytes_used -= std::exchange(counted_, false) ? bytes : 0; }

  PythonObject array;
  int64_t bytes;

 private:
  mutable bool counted_ = true;
};

std::string device_type() {
  if (const Client* existing = the_client) return existing->type;
  const char* variable = std::getenv("PJRT_DEVICE");
  std::string type = variable == nullptr || *variable == 0 ? "CPU" : variable;
  for (char& c : type) c = static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
  return type;
}

void start() {
  if (!started()) with_python("start", [] { client(); });
}

bool started() { return the_client != nullptr; }

BufferPtr upload(const hlo::Type& type, const void* data) {
  return with_python("upload a tensor", [&] {
    const Client& c = client();
    py::object abstract = c.abstract_value(type);
    py::array view(py::dtype(abstract.attr("dtype")), type.shape, type.numel() == 0 ? nullptr : data, py::none());
    // Only a forced copy is complete on return, and is memory that XLA owns and can update in place.
    py::object array =
        c.xla.attr("batched_device_put")(abstract, c.sharding, py::make_tuple(view), py::make_tuple(c.device),
                                         "force_copy"_a = true, "enable_x64"_a = true);
    return std::make_shared<const Buffer>(std::move(array), type.bytes());
  });
}

void wait(const Buffer& buffer) {
  with_python("run a graph", [&] { buffer.array.get().attr("block_until_ready")(); });
}

void download(const Buffer& buffer, void* data) {
  wait(buffer);
  if (buffer.bytes == 0) return;
  with_python("download a tensor", [&] {
    py::object copy;
    const void* source = nullptr;
    if (client().type == "CPU") {
      source = PyLong_AsVoidPtr(buffer.array.get().attr("unsafe_buffer_pointer")().ptr());
    } else {
      py::tuple fetched = buffer.array.get().attr("_single_device_array_to_np_array_did_copy")();
      py::array dense = py::array::ensure(fetched[0], py::array::c_style);
      source = dense.data();
      copy = std::move(dense);
    }
    WithoutGil released;
    std::memcpy(data, source, buffer.bytes);
  });
}

MemoryInfo memory_info() {
  int64_t limit = device_type() == "CPU" ? host_memory().total : with_python("describe its memory", [] {
    py::object statistics = client().device.attr("memory_stats")();
    return statistics.is_none() ? host_memory().total : statistics["bytes_limit"].cast<int64_t>();
  });
  return {bytes_used, peak_bytes_used, limit};
}

int64_t available_memory() {
  return device_type() == "CPU" ? host_memory().available + cached_bytes() : memory_info().limit - bytes_used;
}

struct Executable::State {
  PythonObject execute, handlers;
  std::vector<int64_t> result_bytes;
  int64_t bytes_needed;
  Origin origin;
};

Executable::Executable(const std::string& stablehlo, const std::vector<hlo::Type>& results) {
  state_ = with_python("compile a graph", [&] {
    const Client& c = client();
    auto [loaded, origin] = load_or_compile(c, stablehlo);

    py::list handlers;
    std::vector<int64_t> result_bytes;
    for (const hlo::Type& type : results) {
      handlers.append(c.xla.attr("array_result_handler")(c.abstract_value(type), c.sharding, true, true));
      result_bytes.push_back(type.bytes());
    }
    int64_t needed = 0;
    try {
      py::object memory = loaded.attr("get_compiled_memory_stats")();
      auto bytes = [&](const char* name) { return memory.attr(name).cast<int64_t>(); };
      needed = bytes("temp_size_in_bytes") + bytes("output_size_in_bytes") - bytes("alias_size_in_bytes");
    } catch (py::error_already_set&) {
      if (c.type == "CPU") throw;  // A plugin need not know.
    }
    return std::unique_ptr<State>(
        new State{PythonObject(loaded.attr("execute_sharded")), PythonObject(handlers), result_bytes, needed, origin});
  });
}

Executable::~Executable() = default;

int64_t Executable::bytes_needed() const { return state_->bytes_needed; }
Executable::Origin Executable::origin() const { return state_->origin; }

std::vector<BufferPtr> Executable::execute(std::span<const BufferPtr> arguments, std::span<const int> donated) const {
  age_cached_blocks();
  return with_python("run a graph", [&] {
    py::list arrays(arguments.size());
    for (size_t i = 0; i < arguments.size(); ++i) arrays[i] = arguments[i]->array.get();
    for (int position : donated) arguments[position]->give_up();
    py::list outputs = state_->execute.get()(arrays).attr("consume_with_handlers")(state_->handlers.get());
    std::vector<BufferPtr> buffers;
    buffers.reserve(outputs.size());
    for (size_t i = 0; i < outputs.size(); ++i) {
      buffers.push_back(std::make_shared<const Buffer>(outputs[i], state_->result_bytes[i]));
    }
    return buffers;
  });
}

void register_ffi_handler(const std::string& target, void* handler) {
  with_python("register an FFI handler",
              [&] { jaxlib("_jax").attr("register_custom_call_target")(target, py::capsule(handler), "Host", 1); });
}

std::string pretty_text(const std::string& stablehlo) {
  return with_python("print a graph", [&] { return std::string(py::str(parse(stablehlo))); });
}

std::string hlo_text(const std::string& stablehlo) {
  return with_python("convert a graph to HLO", [&] {
    py::object computation = jaxlib("_jax").attr("mlir").attr("mlir_module_to_xla_computation")(stablehlo);
    py::object options = jaxlib("_hlo").attr("HloPrintOptions")();
    options.attr("print_operand_shape") = true;
    options.attr("print_metadata") = true;
    return computation.attr("get_hlo_module")().attr("to_string")(options).cast<std::string>();
  });
}

std::string portable_bytecode(const std::string& stablehlo) {
  return with_python("serialize a graph", [&] {
    py::module_ dialect = jaxlib("mlir.dialects.stablehlo");
    py::object version = dialect.attr("get_version_from_compatibility_requirement")(
        dialect.attr("StablehloCompatibilityRequirement").attr("WEEK_12"));
    return jaxlib("_jax").attr("mlir").attr("serialize_portable_artifact")(stablehlo, version).cast<std::string>();
  });
}

}  // namespace lazuli::runtime
