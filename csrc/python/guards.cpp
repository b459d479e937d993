// The bulk of a replay's guards: thousands of dictionary entries and attributes, checked at each step. Most of them
// have left the cache by then, and this loop, unlike Python's, lets the processor fetch several at a time.
#include <span>

#include "python/bindings.h"

namespace lazuli {
namespace {

constexpr size_t kLookAhead = 32;

std::span<PyObject*> items_of(PyObject* tuple) {
  return {PySequence_Fast_ITEMS(tuple), static_cast<size_t>(PyTuple_GET_SIZE(tuple))};
}

// A length, a tuple of keys or the bytes of an object's state is a new object each time.
bool is_identical(PyObject* a, PyObject* b) {
  if (a == b) return true;
  if (Py_TYPE(a) != Py_TYPE(b)) return false;
  if (PyTuple_CheckExact(a)) return std::ranges::equal(items_of(a), items_of(b), is_identical);
  return (PyLong_CheckExact(a) || PyBytes_CheckExact(a)) && PyObject_RichCompareBool(a, b, Py_EQ) == 1;
}

// Whether each call returns its expected value. `arguments` has those of all the calls, one after another.
bool all_return(py::handle function, const py::tuple& arguments, const py::tuple& expected) {
  std::span<PyObject*> given = items_of(arguments.ptr());
  std::span<PyObject*> values = items_of(expected.ptr());
  size_t arity = given.size() / std::max<size_t>(values.size(), 1);
  for (size_t i = 0; i < values.size(); ++i) {
    if (arity > 0) __builtin_prefetch(given[arity * std::min(i + kLookAhead, values.size() - 1)]);
    PyObject* found = PyObject_Vectorcall(function.ptr(), given.data() + arity * i, arity, nullptr);
    if (found == nullptr) throw py::error_already_set();
    if (!is_identical(py::reinterpret_steal<py::object>(found).ptr(), values[i])) return false;
  }
  return true;
}

}  // namespace

void bind_guards(py::module_& m) { m.def("all_return", all_return); }

}  // namespace lazuli
