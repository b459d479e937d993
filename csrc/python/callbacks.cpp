// What the core asks of Python. Each call takes the GIL, and goes to `torch_xla._callbacks`.
#include <torch/csrc/jit/python/pybind_utils.h>
#include <torch/library.h>

#include "device/fallback.h"
#include "device/recorder.h"
#include "python/bindings.h"

namespace lazuli {
namespace {

py::object callback(const char* name) { return py::module_::import("torch_xla._callbacks").attr(name); }

bool decompose(const c10::OperatorHandle& op, Stack& stack) {
  py::gil_scoped_acquire gil;
  const c10::FunctionSchema& schema = op.schema();
  py::object function = callback("find_decomposition")(schema.name(), schema.overload_name());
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

void record_custom_op(const c10::OperatorHandle& op, Stack* stack) { record_call(Operator::of(op), *stack); }

graph::SourcePtr user_source() {
  py::gil_scoped_acquire gil;
  py::tuple place = callback("user_line")();
  return std::make_shared<graph::Source>(
      graph::Source{place[0].attr("encode")("utf-8", "replace").cast<std::string>(), place[1].cast<int>()});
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

void connect_callbacks(py::module_& module) {
  python_decomposition = decompose;
  warn_user = [](const std::string& message) {
    py::gil_scoped_acquire gil;
    callback("warn")(message);
  };
  // A user's op with a kernel for all devices would bypass the backend's fallback, and so lose its name.
  module.def("record_custom_op", [](const std::string& space, const std::string& name) {
    auto* library = new torch::Library(torch::Library::IMPL, space, c10::DispatchKey::XLA, __FILE__, __LINE__);
    library->impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&record_custom_op>());
  });
  module.def("trace_sources", [](bool enabled) { graph::trace_sources(enabled ? user_source : nullptr); });
}

}  // namespace lazuli
