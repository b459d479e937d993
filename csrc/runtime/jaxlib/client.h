// This folder is the core's adapter to jaxlib's Python API, which is private and moves between versions.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <atomic>

#include "config/callbacks.h"
#include "runtime/aten_device.h"
#include "runtime/executable.h"
#include "runtime/python_object.h"

namespace lazuli::runtime {

namespace py = pybind11;
using py::literals::operator""_a;

/// Throws XLA's error as ours, in words that name the cause if that lies with another process.
[[noreturn]] void fail(const char* doing, const py::error_already_set& error);

/// Runs `function` with the GIL. Python's errors become plain C++ ones, which can be kept and dropped without it.
template <typename Function>
auto with_python(const char* doing, Function function) {
  refuse_if_forked();
  py::gil_scoped_acquire gil;
  PythonObject::release_dropped();
  try {
    return function();
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    fail(doing, error);
  }
}

/// It needs the start.
const ClientConfig& fixed_config();

// The rest needs the GIL.

py::module_ jaxlib(const std::string& name);
bool jaxlib_is_at_least(int major, int minor);

struct Client {
  explicit Client(ClientConfig configuration);

  bool takes_handlers() const { return !config.plugin_extension.empty() && !plugin.is_none(); }
  py::object abstract_value(const hlo::Type& of) const;
  /// jaxlib's sharding for an array on all the devices, or with null for one on this process's first.
  py::object array_sharding(const hlo::Sharding* sharding) const;

  ClientConfig config;
  py::module_ xla = jaxlib("xla_client");
  py::object record = py::module_::import("types").attr("SimpleNamespace");
  py::object client, coordinator;
  py::object plugin;  // Its C API.
  bool has_xla_cpu_compiler = false;
  py::list all_devices, local_devices;
  Devices devices;
  py::object device, whole;  // This process's first device, and the sharding of an array on it.
};

const Client& client();
bool has_client();

/// The user's, and ours for the client's compiler.
CompileOptions compile_options(const Client& c, const hlo::Module& module, const Placement& placement,
                               const Executable::Options& given);

class Buffer {
 public:
  enum class Place : uint8_t { Aten, OneDevice, AllDevices };

  Buffer(py::object array, hlo::Type type, Place place, const hlo::Sharding* sharding = hlo::Sharding::unmarked());
  Buffer(hlo::Type type, std::shared_ptr<void> memory, hlo::Ints strides, c10::Device device);
  ~Buffer() { stop_counting(); }
  Buffer(Buffer&&) = delete;

  /// Takes the bytes off the memory statistics, once the buffer is donated or freed.
  void stop_counting() const;
  /// Says that `array` has the dimensions of `type` in that order.
  void set_channels_last();

  std::optional<PythonObject> array;  // jaxlib's, on a device.
  std::shared_ptr<void> memory;       // PyTorch's, on `device`.
  c10::Device device = c10::kCPU;
  hlo::Ints strides;    // None if it is row-major.
  c10::Storage shared;  // Instead of `memory`, for `adopt_shared`.
  /// Of the elements, if PyTorch can use them at any time.
  mutable std::atomic<void*> address = memory.get();
  mutable std::shared_ptr<struct Loan> loan;  // Guarded by the GIL.
  hlo::Type type;
  Place place;
  const hlo::Sharding* sharding;
  bool channels_last = false;

 private:
  void start_counting();

  mutable int64_t counted_ = 0;
};

/// jaxlib's array, even if programs are partitioned.
py::object upload_to_one_device(const hlo::Type& type, const void* data);

/// Whether the ATen device is the CPU.
bool has_host_memory();
/// These two are for a buffer that PyTorch can address. The first returns jaxlib's array, in memory of XLA's own.
py::object copy_through_aten(const Buffer& buffer, bool channels_last);
void download_through_aten(const Buffer& buffer, void* data);

/// A digest of the values, uploaded since the last call, that other processes should have uploaded too.
size_t take_digest_of_shared_uploads();

}  // namespace lazuli::runtime
