// Replaces slots of built-in types, which Python code cannot.
#include <array>
#include <unordered_set>

#include "python/bindings.h"

namespace lazuli {
namespace {

// Every read of an attribute, by Python or C code and under any name, ends in the lookup of one of these kinds of
// type: `object`, `type`, a module or `threading.local`. While a thread observes, a wrapper stands in for each.
constexpr size_t kLookups = 4;
std::array<getattrofunc, kLookups> plain_lookups;
thread_local PyObject* read_observer = nullptr;
int observing_threads = 0;  // Guarded by the GIL.

template <size_t kIndex>
PyObject* observed_lookup(PyObject* owner, PyObject* name) {
  PyThreadState* thread = PyThreadState_Get();
  if (read_observer != nullptr && thread->tracing == 0 && PyErr_Occurred() == nullptr) {
    PyThreadState_EnterTracing(thread);
    PyObject* result = PyObject_CallFunctionObjArgs(read_observer, owner, name, nullptr);
    PyThreadState_LeaveTracing(thread);
    if (result == nullptr) return nullptr;
    Py_DECREF(result);
  }
  return plain_lookups[kIndex](owner, name);
}

constexpr std::array<getattrofunc, kLookups> kObservedLookups{observed_lookup<0>, observed_lookup<1>,
                                                              observed_lookup<2>, observed_lookup<3>};

// In the slot of every type, and in its `__getattribute__`, which a class that overrides that calls in the end.
void replace_lookups(const std::array<getattrofunc, kLookups>& from, const std::array<getattrofunc, kLookups>& to) {
  auto replaced = [&](getattrofunc lookup) {
    const auto* found = std::ranges::find(from, lookup);
    return found == from.end() ? lookup : to[found - from.begin()];
  };
  py::object subclasses = py::handle(reinterpret_cast<PyObject*>(&PyType_Type)).attr("__subclasses__");
  py::str name("__getattribute__");
  std::vector<py::object> types{py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(&PyBaseObject_Type))};
  std::unordered_set<PyObject*> seen;
  for (size_t i = 0; i < types.size(); ++i) {  // NOLINT(modernize-loop-convert): it grows.
    auto* type = reinterpret_cast<PyTypeObject*>(types[i].ptr());
    type->tp_getattro = replaced(type->tp_getattro);
    PyObject* method = _PyType_Lookup(type, name.ptr());
    if (method != nullptr && Py_IS_TYPE(method, &PyWrapperDescr_Type)) {
      void*& wrapped = reinterpret_cast<PyWrapperDescrObject*>(method)->d_wrapped;
      wrapped = reinterpret_cast<void*>(replaced(reinterpret_cast<getattrofunc>(wrapped)));
    }
    for (py::handle subclass : subclasses(types[i])) {
      if (seen.insert(subclass.ptr()).second) types.push_back(py::reinterpret_borrow<py::object>(subclass));
    }
  }
}

// `observer(owner, name)` is called before each read on this thread, unless a trace function makes it. None ends that.
void observe_attributes(py::handle observer) {
  if (plain_lookups[0] == nullptr) {
    py::object local = py::module_::import("threading").attr("local");
    plain_lookups = {PyObject_GenericGetAttr, PyType_Type.tp_getattro, PyModule_Type.tp_getattro,
                     reinterpret_cast<PyTypeObject*>(local.ptr())->tp_getattro};
  }
  auto previous = py::reinterpret_steal<py::object>(std::exchange(read_observer, nullptr));
  if (!previous && !observer.is_none() && observing_threads++ == 0) replace_lookups(plain_lookups, kObservedLookups);
  if (previous && observer.is_none() && --observing_threads == 0) replace_lookups(kObservedLookups, plain_lookups);
  if (!observer.is_none()) read_observer = observer.inc_ref().ptr();
}

struct Constructor {
  newfunc plain;
  py::object default_keywords;
};

std::unordered_map<PyTypeObject*, Constructor>& constructors() {
  static auto* table = new std::unordered_map<PyTypeObject*, Constructor>;
  return *table;
}

PyObject* construct_with_defaults(PyTypeObject* type, PyObject* args, PyObject* kwargs) {
  HANDLE_TH_ERRORS
  PyTypeObject* base = type;
  while (!constructors().contains(base)) base = base->tp_base;
  const Constructor& constructor = constructors().at(base);
  py::object given = kwargs != nullptr ? py::reinterpret_borrow<py::object>(kwargs) : py::dict();
  return constructor.plain(type, args, constructor.default_keywords(py::handle(args), given).ptr());
  END_HANDLE_TH_ERRORS
}

// The type's constructor gets the keywords that `function(args, kwargs)` returns.
void change_keywords_of(const py::type& kind, const py::object& function) {
  auto* type = reinterpret_cast<PyTypeObject*>(kind.ptr());
  constructors().try_emplace(type, std::exchange(type->tp_new, construct_with_defaults), function);
}

}  // namespace

void bind_type_slots(py::module_& m) {
  m.def("observe_attributes", observe_attributes);
  m.def("change_keywords_of", change_keywords_of);
}

}  // namespace lazuli
