// Binds what lets Python follow compiles and runs, and sets up the two compile caches.
#include "graph/executor.h"
#include "graph/explain.h"
#include "graph/program.h"
#include "python/bindings.h"
#include "runtime/disk_cache.h"

namespace lazuli {
namespace {

using graph::Graph;

py::object hook(const char* module, const char* name) { return py::module_::import(module).attr(name); }

std::string text_of(const graph::Trace& trace, const std::string& format) {
  if (format == "text") return graph::describe(trace);
  std::string module = graph::emit_portable(trace, trace.graph.input_types(), graph::Purpose::Print);
  return format == "hlo" ? runtime::hlo_text(module) : runtime::pretty_text(module);
}

void after_compile(const graph::Compile& compile) {
  py::gil_scoped_acquire gil;
  const Graph& graph = compile.trace.graph;
  py::cpp_function text([&](const std::string& format) { return text_of(compile.trace, format); });
  auto arrays = std::ranges::count(graph.inputs, Graph::Input::Kind::Array, &Graph::Input::kind);
  hook("torch_xla._explain", "compiled")(
      compile.cause, py::make_tuple(graph.steps.size(), arrays, graph.outputs.size()), compile.seconds,
      compile.from_disk, compile.nearest, compile.differences, text);
}

void before_run(const Graph& graph, std::string_view cause) {
  py::gil_scoped_acquire gil;
  hook("torch_xla._compile", "before_run")(Graph(graph), cause);
}

bool same_ops(const Graph& a, const Graph& b) {
  auto id = [](const Graph::Step& step) { return step.signature->id; };
  return a.operands == b.operands && std::ranges::equal(a.steps, b.steps, {}, id, id);
}

}  // namespace

void bind_observers(py::module_& m) {
  graph::after_compile = after_compile;
  py::class_<Graph>(m, "Graph").def("same_ops", same_ops).def("differences", graph::differences);
  m.def("watch_runs", [](bool enabled) { graph::before_run = enabled ? before_run : nullptr; });
  m.def("set_eager", [](bool enabled) { graph::eager = enabled; });
  m.def("is_eager", [] { return graph::eager.load(); });
  m.def("programs_made", graph::programs_made);
  m.def("set_max_cached_programs", [](size_t count) { graph::max_cached_programs = count; });
  m.def("set_disk_cache", [](const py::bytes& folder, bool read_only, int64_t max_bytes) {
    runtime::set_disk_cache(std::make_shared<runtime::DiskCache>(std::string(folder), read_only, max_bytes));
  });
}

}  // namespace lazuli
