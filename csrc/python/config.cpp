// Binds what Python hands down to the core: the settings, and the callbacks of config/callbacks.h.
#include <torch/csrc/jit/python/pybind_utils.h>

#include "config/callbacks.h"
#include "config/settings.h"
#include "graph/diagnostics/explain.h"
#include "graph/exec/program.h"
#include "python/bindings.h"

namespace lazuli {
namespace {

using graph::Graph;

ClientConfig to_client_config(const py::object& given) {
  ClientConfig config;
  auto copy = [&]<typename T>(const char* name, T& field) { field = given.attr(name).cast<T>(); };
  copy("platform", config.platform);
  copy("version", config.version);
  copy("xla_flags", config.xla_flags);
  copy("cpu_devices", config.cpu_devices);
  copy("block_cache", config.block_cache);
  copy("plugin_path", config.plugin_path);
  copy("plugin_extension", config.plugin_extension);
  copy("plugin_identity", config.plugin_identity);
  copy("aten_device", config.aten_device);
  copy("needs_safeguards", config.needs_safeguards);
  copy("has_64_bit_types", config.has_64_bit_types);
  copy("plugin_options", config.plugin_options);
  copy("rank", config.rank);
  copy("size", config.size);
  copy("timeout_seconds", config.timeout_seconds);
  copy("uses_coordinator", config.uses_coordinator);
  copy("host", config.host);
  copy("coordinator_host", config.coordinator_host);
  copy("coordinator_address", config.coordinator_address);
  copy("threads", config.threads);
  return config;
}

bool decompose(py::handle find_decomposition, const c10::OperatorHandle& op, Stack& stack) {
  py::gil_scoped_acquire gil;
  const c10::FunctionSchema& schema = op.schema();
  py::object function = find_decomposition(schema.name(), schema.overload_name());
  if (function.is_none()) return false;
  py::list positional;
  py::dict keywords;
  for (size_t i = 0; i < stack.size(); ++i) {
    const c10::Argument& formal = schema.arguments()[i];
    if (!formal.kwarg_only()) {
      positional.append(to_python(formal, stack[i]));
    } else if (!stack[i].isNone()) {
      keywords[py::str(formal.name())] = to_python(formal, stack[i]);
    }
  }
  py::object returned = function(*positional, **keywords);
  stack.clear();
  for (size_t i = 0; i < schema.returns().size(); ++i) {
    py::object item = schema.returns().size() == 1 ? returned : py::object(returned[py::int_(i)]);
    stack.push_back(item.is_none() ? c10::IValue() : torch::jit::toIValue(item, schema.returns()[i].real_type()));
  }
  return true;
}

// The graph's counts of ops, inputs and outputs, and a function that gives its text in a format.
py::tuple summary_of(const graph::Trace& trace) {
  const Graph& graph = trace.graph;
  py::cpp_function text([&](const std::string& format) {
    if (format == "text") return graph::describe(trace);
    std::string module = graph::emit_portable(graph, trace.inputs, graph.input_types(), graph::Purpose::Print);
    return format == "hlo" ? runtime::hlo_text(module) : runtime::pretty_text(module);
  });
  auto arrays = std::ranges::count(graph.inputs, Graph::Input::Kind::Array, &Graph::Input::kind);
  return py::make_tuple(py::make_tuple(graph.instructions.size(), arrays, graph.outputs.size()), text);
}

void report_compile(py::handle callback, const graph::Compile& compile) {
  py::gil_scoped_acquire gil;
  callback(*summary_of(compile.trace), compile.cause, compile.reason.text, compile.reason.earned, compile.seconds,
           compile.from_disk, compile.nearest, compile.differences);
}

void report_interpretation(py::handle callback, const graph::Trace& trace, std::string_view cause,
                           std::optional<int64_t> due) {
  py::gil_scoped_acquire gil;
  callback(*summary_of(trace), cause, due);
}

// Python's functions are never released, so the callbacks can be copied and dropped without the GIL.
void set_callbacks(const py::kwargs& given) {
  auto function = [&](const char* name) { return py::object(given[name]).release(); };
  auto forward = [&]<typename R, typename... A>(const char* name, std::function<R(A...)>& callback) {
    callback = [call = function(name)](A... arguments) {
      py::gil_scoped_acquire gil;
      return call(arguments...).template cast<R>();  // Each argument is copied.
    };
  };
  Callbacks& all = callbacks();
  forward("first_use", all.first_use);
  forward("platform", all.platform);
  forward("explain_error", all.explain_error);
  forward("agree_on_program", all.agree_on_program);
  forward("meet_group", all.meet_group);
  forward("local_rank", all.local_rank);
  forward("passes_whole_ops_on", all.passes_whole_ops_on);
  forward("drop_lost_state", all.drop_lost_state);
  forward("note_sparse_rows", all.note_sparse_rows);
  forward("user_line", all.user_line);
  forward("warn_of_fallback", all.warn_of_fallback);
  forward("warn_of_failed_self_test", all.warn_of_failed_self_test);
  forward("before_run", all.before_run);
  all.client_config = [call = function("client_config")] {
    py::gil_scoped_acquire gil;
    return to_client_config(call());
  };
  all.decompose = std::bind_front(decompose, function("find_decomposition"));
  all.before_first_interpretation = std::bind_front(report_interpretation, function("before_first_interpretation"));
  all.after_compile = std::bind_front(report_compile, function("after_compile"));
}

bool same_ops(const Graph& a, const Graph& b) {
  auto id = [](const Graph::Instruction& instruction) { return instruction.signature->id; };
  return a.operands == b.operands && std::ranges::equal(a.instructions, b.instructions, {}, id, id);
}

}  // namespace

py::object to_python(const c10::Argument& formal, const c10::IValue& value) {
  std::string type = formal.real_type()->str();
  if (value.isInt() && type.starts_with("ScalarType")) return py::cast(value.toScalarType());
  if (value.isInt() && type.starts_with("Layout")) {
    return py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(torch::getTHPLayout(value.toLayout())));
  }
  if (value.isInt() && type.starts_with("MemoryFormat")) return py::cast(value.toMemoryFormat());
  return torch::jit::toPyObject(value);
}

void bind_config(py::module_& m) {
  m.def("set_callbacks", set_callbacks);
  py::class_<Graph>(m, "Graph").def("same_ops", same_ops).def("differences", graph::differences);
  py::enum_<CompilePolicy>(m, "CompilePolicy")
      .value("auto", CompilePolicy::Auto)
      .value("always", CompilePolicy::Always)
      .value("never", CompilePolicy::Never);
  py::class_<Settings>(m, "Settings")
      .def_readwrite("compile_policy", &Settings::compile_policy)
      .def_readwrite("compile_requested", &Settings::compile_requested)
      .def_readwrite("composites", &Settings::composites)
      .def_readwrite("all_composites", &Settings::all_composites)
      .def_readwrite("builtin_kernels", &Settings::builtin_kernels)
      .def_readwrite("verify_kernels", &Settings::verify_kernels)
      .def_readwrite("verify_replay", &Settings::verify_replay)
      .def_readwrite("matmul_precision", &Settings::matmul_precision)
      .def_readwrite("compile_options", &Settings::compile_options)
      .def_readwrite("eager", &Settings::eager)
      .def_readwrite("strict", &Settings::strict)
      .def_readwrite("spmd", &Settings::spmd)
      .def_readwrite("source_locations", &Settings::source_locations)
      .def_readwrite("watch_runs", &Settings::watch_runs)
      .def_readwrite("max_cached_programs", &Settings::max_cached_programs)
      .def_readwrite("disk_cache_folder", &Settings::disk_cache_folder)
      .def_readwrite("disk_cache_read_only", &Settings::disk_cache_read_only)
      .def_readwrite("disk_cache_bytes", &Settings::disk_cache_bytes);
  m.def("cuda_compile_options", [] { return runtime::cuda_options(); });
  m.def("settings", [] { return *settings(); });
  m.def("change_settings", [](const py::kwargs& changes) {
    change_settings([&](Settings& edited) {
      for (auto [name, value] : changes) py::setattr(py::cast(&edited), name, value);
    });
  });
}

}  // namespace lazuli
