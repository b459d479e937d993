// Binds the runtime, the metrics, random state and the graph's text.
#include <torch/csrc/Generator.h>

#include "device/record/recorder.h"
#include "device/tensor/generator.h"
#include "device/tensor/transfer.h"
#include "graph/diagnostics/explain.h"
#include "graph/diagnostics/metrics.h"
#include "graph/emit/channels_last.h"
#include "graph/exec/executor.h"
#include "graph/exec/program.h"
#include "graph/exec/rewrite.h"
#include "python/bindings.h"
#include "runtime/cpu/arena.h"
#include "runtime/cpu/block_cache.h"
#include "runtime/free_list.h"
#include "stablehlo/safeguards.h"

namespace lazuli {
namespace {

void check_on_device(const Tensors& tensors) {
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK_VALUE(tensor.is_xla(), "expected tensors on the xla device, but got one on ", tensor.device());
  }
}

struct Printable {
  graph::Trace trace;
  std::vector<hlo::Type> types;

  /// Without tensors, it is all that `sync` would run.
  explicit Printable(const std::optional<Tensors>& tensors) {
    std::vector<ArrayPtr> outputs;
    if (tensors) check_on_device(*tensors);
    for (const at::Tensor& tensor : tensors.value_or(Tensors())) {
      outputs.push_back(read(tensor));
      types.push_back(geometry_of(tensor).type);
    }
    std::lock_guard lock(graph::state_mutex());
    trace = tensors ? graph::trace_to_print(outputs) : graph::trace_to_run(graph::peek_pending());
  }

  std::string stablehlo(graph::Purpose purpose = graph::Purpose::Print) const {
    return graph::emit_portable(trace.graph, trace.inputs, trace.graph.input_types(types), purpose);
  }
};

void sync(bool wait, std::string_view cause) {
  graph::count("MarkStep");
  graph::launch_pending(cause);
  if (wait) graph::wait();
}

void materialize(const Tensors& tensors) {
  check_on_device(tensors);
  std::vector<ArrayPtr> data;
  for (const at::Tensor& tensor : tensors) {
    if (ArrayPtr array = read_storage(tensor)) data.push_back(std::move(array));
  }
  graph::launch(data, "xm.unlazy()");
}

// Returns whether the tensor is still the result of an op.
bool set_op_name_prefix(const at::Tensor& tensor, const std::string& prefix, size_t /*max_call_stack_depth*/) {
  check_on_device({tensor});
  ArrayPtr array = read_storage(tensor);
  std::lock_guard lock(graph::state_mutex());
  if (!array || !array->node) return false;
  graph::Source source = array->node->source ? *array->node->source : graph::Source();
  source.prefix = prefix;
  array->node->source = std::make_shared<graph::Source>(std::move(source));
  return true;
}

void bind_runtime(py::module_& m) {
  m.def("sync", sync);
  m.def("wait", graph::wait);
  m.def("materialize", materialize);
  m.def("borrow_on_host", borrow_on_host);
  m.def("anything_pending", graph::anything_pending);
  m.def("is_lost", [](const at::Tensor& tensor) {
    if (!tensor.has_storage() || tensor.storage().allocator() != storage_allocator() || !tensor.storage().data_ptr())
      return false;
    ArrayPtr array = stored_content(tensor.storage()).array;
    std::lock_guard lock(graph::state_mutex());
    return array && array->poison;
  });
  m.def("device_type", runtime::device_type);
  m.def("runtime_started", runtime::started);
  m.def("has_aten_device", [] {
    runtime::start();
    return runtime::has_aten_device();
  });
  m.def("in_bad_fork", runtime::forked);
  m.def("device_count", [] { return static_cast<int>(kDeviceCount); });
  m.def("memory_info", [] {
    runtime::MemoryInfo info = runtime::memory_info();
    return std::tuple(info.used, info.peak, info.limit);
  });
  m.def("reset_peak_memory", runtime::reset_peak_memory);
  m.def("available_memory", runtime::available_memory);
  m.def("empty_cache", [] {
    if (!runtime::started()) return;
    graph::wait();
    runtime::release_dropped();
    runtime::clear_free_lists();
    runtime::release_idle_pages();
    runtime::free_cached_blocks();
  });
  m.def("resize_storage", resize_storage);
  m.def("default_generator", [] { return py::reinterpret_steal<py::object>(THPGenerator_Wrap(default_generator())); });
  m.def("get_rng_state", [] { return static_cast<int64_t>(resuming_seed()); });
  m.def("wait_for_compiles", graph::wait_for_compiles);
  m.def("programs_cached", graph::programs_cached);
  m.def("programs_made", graph::programs_made);
  m.def("block_cache_installed", runtime::block_cache_installed);
}

void bind_metrics(py::module_& m) {
  m.def("count", [](const std::string& counter) { graph::count(counter); });
  m.def("counters", graph::counters);
  m.def("metrics", [] {
    py::dict all;
    for (const auto& [name, metric] : graph::metrics()) {
      all[py::str(name)] = py::make_tuple(metric.count, metric.total_nanoseconds, metric.samples);
    }
    return all;
  });
  m.def("composite_calls", graph::composite_calls);
  m.def("clear_counters", graph::clear_counters);
  m.def("clear_metrics", graph::clear_metrics);
}

void bind_text(py::module_& m) {
  using Which = const std::optional<Tensors>&;
  m.def("_get_xla_tensors_text", [](const Tensors& tensors) { return graph::describe(Printable(tensors).trace); });
  m.def("_get_xla_tensors_hlo",
        [](const Tensors& tensors) { return runtime::hlo_text(Printable(tensors).stablehlo()); });
  m.def("stablehlo_text", [](Which tensors) { return runtime::pretty_text(Printable(tensors).stablehlo()); });
  m.def("pending_module", [] {  // As it would be compiled.
    Printable pending(std::nullopt);
    graph::guard_writes(pending.trace);
    graph::run_passes(pending.trace, false);
    graph::Graph& graph = pending.trace.graph;
    std::set<hlo::Ints> reordered = runtime::target().has_cudnn ? channels_last_shapes(graph) : std::set<hlo::Ints>();
    for (size_t i = 0; const hlo::Type& type : graph.input_types())
      graph.inputs[i++].channels_last = reordered.contains(type.shape);
    hlo::Module module = emit_to_run(graph, std::vector<bool>(graph.instructions.size()), *settings(), false).stablehlo;
    add_safeguards(module);
    return runtime::pretty_text(module.text(), true);
  });
  m.def("stablehlo_bytecode", [](Which tensors) {
    return py::bytes(
        runtime::portable_bytecode(runtime::portable_text(Printable(tensors).stablehlo(graph::Purpose::Export))));
  });
  m.def("_xla_get_default_device", [] { return "xla:0"; });
  m.def("_xla_sync_multi",
        [](const Tensors& tensors, const py::args& /*devices*/, const py::kwargs& /*how*/) { materialize(tensors); });
  m.def("_set_ir_debug", [](bool on) { change_settings([&](Settings& edited) { edited.source_locations = on; }); });
  m.def("_set_xla_custom_op_name_prefix", set_op_name_prefix);
  m.def("_set_xla_all_numbers_special_scalars",
        [](bool on) { change_settings([&](Settings& edited) { edited.constant_numbers = on; }); });
  m.def("_get_xla_all_numbers_special_scalars", [] { return settings()->constant_numbers; });
  m.def("_xla_get_tensor_id", [](const at::Tensor& tensor) {
    check_on_device({tensor});
    return reinterpret_cast<intptr_t>(tensor.storage().data());
  });
}

// Gives PyTorch's errors their Python types, without their C++ backtraces.
void translate_error(std::exception_ptr error) {  // NOLINT(performance-unnecessary-value-param): pybind11's signature.
  try {
    std::rethrow_exception(error);
  } catch (const c10::Error&) {
    torch::translate_exception_to_python(error);
  }
}

}  // namespace
}  // namespace lazuli

PYBIND11_MODULE(_XLAC, m) {
  pybind11::register_local_exception_translator(lazuli::translate_error);
  lazuli::bind_config(m);
  lazuli::register_recorder();
  lazuli::bind_runtime(m);
  lazuli::bind_metrics(m);
  lazuli::bind_text(m);
  lazuli::bind_kernels(m);
  lazuli::bind_functions(m);
  lazuli::bind_guards(m);
  lazuli::bind_type_slots(m);
  lazuli::bind_distributed(m);
}
