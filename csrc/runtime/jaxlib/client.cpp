#include "runtime/jaxlib/client.h"

#include <c10/util/Exception.h>

#include <atomic>

#include "config/settings.h"
#include "runtime/cpu/block_cache.h"
#include "runtime/cpu/denormals.h"
#include "runtime/cpu/host.h"
#include "runtime/cpu/host_call.h"

namespace lazuli::runtime {
namespace {

std::atomic<const ClientConfig*> the_config = nullptr;
std::atomic<const Client*> the_client = nullptr;

// Sets an environment variable for its lifetime, for settings that XLA takes in no other way.
class Variable {
 public:
  Variable(const char* name, const std::string& value) : name_(name) {
    if (const char* old = std::getenv(name)) old_ = old;
    setenv(name, value.c_str(), 1);
  }
  ~Variable() { old_ ? setenv(name_, old_->c_str(), 1) : unsetenv(name_); }
  Variable(Variable&&) = delete;

 private:
  const char* name_;
  std::optional<std::string> old_;
};

// XLA would abort the process if it missed a heartbeat. Peers that die are noticed by the collectives instead.
py::object connect(const ClientConfig& config) {
  constexpr int kNever = 1 << 20;
  Variable direct("no_grpc_proxy", config.coordinator_host);
  py::object coordinator = jaxlib("_jax").attr("get_distributed_runtime_client")(
      config.coordinator_address, config.rank, "init_timeout"_a = config.timeout_seconds,
      "heartbeat_timeout"_a = kNever, "shutdown_on_destruction"_a = false);
  coordinator.attr("connect")();
  return coordinator;
}

void register_on_cpu(std::string_view target, void* handler) {
  jaxlib("_jax").attr("register_custom_call_target")(target, py::capsule(handler), "Host", 1);
}

void register_with_plugin(const Client& c, std::string_view target, void* handler) {
  py::module_::import(c.config.plugin_extension.c_str())
      .attr("register_custom_call_target")(c.plugin, target, py::capsule(handler), c.config.platform, 1);
}

py::object make_cpu_client(const Client& c) {
  const ClientConfig& config = c.config;
  register_on_cpu(kHostCallTarget, host_call_handler());
  register_on_cpu(kDenormalModeTarget, denormal_mode_handler());
  keep_denormals();
  if (config.block_cache) install_block_cache();
  // XLA reads its flags once, when they are first needed. The user's come last, and win.
  Variable flags("XLA_FLAGS", hlo::str("--xla_cpu_collective_timeout_seconds=", config.timeout_seconds,
                                       " --xla_cpu_collective_call_warn_stuck_timeout_seconds=", config.timeout_seconds,
                                       " --xla_cpu_collective_call_terminate_timeout_seconds=", config.timeout_seconds,
                                       ' ', config.xla_flags));
  c.xla.attr("CompileOptions")();
  if (config.size == 1) return c.xla.attr("make_cpu_client")("num_devices"_a = config.cpu_devices);
  Variable threads("PJRT_NPROC", config.threads);
  py::object gloo;
  with_batch_scheduling(
      [&] { gloo = jaxlib("_jax").attr("make_gloo_tcp_collectives")(c.coordinator, "hostname"_a = config.host); });
  return c.xla.attr("make_cpu_client")("num_devices"_a = config.cpu_devices, "distributed_client"_a = c.coordinator,
                                       "node_id"_a = config.rank, "num_nodes"_a = config.size, "collectives"_a = gloo);
}

// jaxlib loads a plugin once, and a start that fails may be tried again.
py::object load_plugin(const Client& c) {
  static auto& loaded = *new py::dict;
  py::object name = py::str(c.config.platform).attr("lower")();
  if (!c.xla.attr("pjrt_plugin_loaded")(name).cast<bool>()) {
    loaded[name] = c.xla.attr("load_pjrt_plugin_dynamically")(name, c.config.plugin_path);
    jaxlib("_profiler").attr("register_plugin_profiler")(loaded[name]);
  }
  if (!c.xla.attr("pjrt_plugin_initialized")(name).cast<bool>()) c.xla.attr("initialize_pjrt_plugin")(name);
  return loaded.attr("get")(name);  // None if JAX has loaded it.
}

py::object make_plugin_client(Client& c) {
  c.plugin = load_plugin(c);
  keep_denormals();
  if (c.takes_handlers()) register_with_plugin(c, kHostCallTarget, cuda_host_call_handler());
  // By default, the thread that launches a run would enqueue each of its kernels on the GPU.
  constexpr const char* kAsynchronous = "PJRT_GPU_ENABLE_ASYNC_DISPATCH";
  const char* users = std::getenv(kAsynchronous);
  Variable asynchronous(kAsynchronous, users != nullptr ? users : "1");
  return c.xla.attr("make_c_api_client")(py::str(c.config.platform).attr("lower")(), c.config.plugin_options,
                                         c.coordinator);
}

// These two need the GIL. A start that fails fixes nothing, so that the user can choose another platform.
ClientConfig configuration() {
  if (const ClientConfig* fixed = the_config) return *fixed;
  callbacks().first_use();
  return callbacks().client_config();
}

void fix_configuration(const ClientConfig& config) {
  if (started()) return;
  watch_forks();
  the_config = new ClientConfig(config);
}

}  // namespace

void fail(const char* doing, const py::error_already_set& error) {
  throw Error(hlo::str("XLA failed to ", doing, ": ", callbacks().explain_error(py::str(error.value()))));
}

py::module_ jaxlib(const std::string& name) {
  // jaxlib reads this as it loads, and would otherwise log each client's start.
  static const int kQuiet [[maybe_unused]] = setenv("TF_CPP_MIN_LOG_LEVEL", "1", 0);
  return py::module_::import(("jaxlib." + name).c_str());
}

bool jaxlib_is_at_least(int major, int minor) {
  return py::object(jaxlib("version").attr("__version_info__")) >= py::make_tuple(major, minor);
}

Client::Client(ClientConfig configuration) : config(std::move(configuration)) {
  check_room_to_start();
  coordinator = config.size == 1 || !config.uses_coordinator ? py::none() : connect(config);
  client = config.platform == "CPU" ? make_cpu_client(*this) : make_plugin_client(*this);
  has_xla_cpu_compiler = client.attr("platform").cast<std::string>() == "cpu";
  py::module_::import("ml_dtypes");  // Teaches NumPy the names of the low-precision types.
  all_devices = client.attr("devices")();
  for (py::handle each : all_devices) {
    auto process = each.attr("process_index").cast<int64_t>();
    if (process == client.attr("process_index")().cast<int64_t>()) {
      devices.local.push_back(std::ssize(devices.processes));
      local_devices.append(each);
    }
    devices.processes.push_back(process);
  }
  device = local_devices[0];
  whole = xla.attr("GSPMDSharding")(xla.attr("DeviceList")(py::make_tuple(device)),
                                    xla.attr("HloSharding").attr("replicate")());
}

py::object Client::abstract_value(const hlo::Type& of) const {
  py::dtype dtype(std::string(numpy_name(config.has_64_bit_types ? of.dtype : narrowed(of.dtype))));
  return record("shape"_a = py::tuple(py::cast(of.shape)), "dtype"_a = dtype, "weak_type"_a = false);
}

py::object Client::array_sharding(const hlo::Sharding* sharding) const {
  if (sharding == nullptr) return whole;
  std::string text = sharding->is_split() ? sharding->hlo() : "{replicated}";
  return xla.attr("GSPMDSharding")(xla.attr("DeviceList")(py::tuple(all_devices)),
                                   xla.attr("HloSharding").attr("from_string")(text));
}

const Client& client() {
  if (const Client* existing = the_client) return *existing;
  PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<Client> storage;
  the_client = &storage.call_once_and_store_result([] { return Client(configuration()); }).get_stored();
  fix_configuration(the_client.load()->config);
  return *the_client;
}

bool has_client() { return the_client != nullptr; }

std::string device_type() {
  const ClientConfig* config = the_config;
  return config != nullptr ? config->platform : callbacks().platform();
}

void start() {
  if (started()) return;
  with_python("start", [] {
    ClientConfig config = configuration();
    // XLA ends the process over a bad flag, which had better happen now than in the middle of a job.
    if (config.platform != "CPU" || config.size > 1 || !config.xla_flags.empty()) client();
    fix_configuration(config);
  });
}

bool started() { return the_config != nullptr; }
const ClientConfig& fixed_config() { return *the_config; }
bool has_64_bit_types() { return !started() || the_config.load()->has_64_bit_types; }

hlo::Target target() {
  std::string platform = device_type();
  if (platform == "CPU") return hlo::kCpuPlatform;
  hlo::Target target = platform == "CUDA" ? hlo::kCudaPlatform : hlo::Target();
  if (const Client* c = the_client) {
    // A plugin for the CPU under CUDA's name shows what CUDA would get.
    target.has_xla_cpu_compiler = c->has_xla_cpu_compiler && platform != "CUDA";
    target.has_64_bit_types = c->config.has_64_bit_types;
    target.needs_safeguards = c->config.needs_safeguards;
  }
  return target;
}

void start_client() {
  if (!has_client()) with_python("start", [] { client(); });
}

const Devices& devices() {
  start_client();
  return the_client.load()->devices;
}

bool partitioned() { return settings()->spmd && devices().count() > 1; }

void register_ffi_handler(const std::string& target, void* handler) {
  with_python("register an FFI handler", [&] {
    if (device_type() == "CPU") return register_on_cpu(target, handler);
    TORCH_CHECK_NOT_IMPLEMENTED(client().takes_handlers(),
                                "an FFI handler needs the CPU platform, or CUDA with JAX's "
                                "plugin, but the platform is ",
                                device_type());
    register_with_plugin(client(), target, handler);
  });
}

}  // namespace lazuli::runtime
