// The bulk of a replay's guards: thousands of dictionary entries and lengths, checked at each step. Most of them have
// left the cache by then, and these loops, unlike Python's, let the processor fetch several at a time.
#include <span>

#include "python/bindings.h"

namespace lazuli {
namespace {

constexpr size_t kLookAhead = 32;

std::span<PyObject*> items_of(const py::tuple& tuple) { return {PySequence_Fast_ITEMS(tuple.ptr()), tuple.size()}; }

// Whether `dict.get(table, key, missing) is value` for each.
bool have_entries(const py::tuple& tables, const py::tuple& keys, const py::tuple& missing, const py::tuple& values) {
  std::span<PyObject*> all = items_of(tables);
  TORCH_CHECK(keys.size() == all.size() && missing.size() == all.size() && values.size() == all.size(),
              "have_entries expected tuples of one length");
  for (size_t i = 0; i < all.size(); ++i) {
    __builtin_prefetch(all[std::min(i + kLookAhead, all.size() - 1)]);
    PyObject* found = PyDict_GetItemWithError(all[i], items_of(keys)[i]);
    if (found == nullptr && PyErr_Occurred() != nullptr) throw py::error_already_set();
    if ((found != nullptr ? found : items_of(missing)[i]) != items_of(values)[i]) return false;
  }
  return true;
}

// Whether `len(container) == length` for each.
bool have_lengths(const py::tuple& containers, const py::tuple& lengths) {
  std::span<PyObject*> all = items_of(containers);
  TORCH_CHECK(lengths.size() == all.size(), "have_lengths expected tuples of one length");
  for (size_t i = 0; i < all.size(); ++i) {
    __builtin_prefetch(all[std::min(i + kLookAhead, all.size() - 1)]);
    if (py::len(all[i]) != PyLong_AsSize_t(items_of(lengths)[i])) return false;
  }
  return true;
}

}  // namespace

void bind_guards(py::module_& m) {
  m.def("have_entries", have_entries);
  m.def("have_lengths", have_lengths);
}

}  // namespace lazuli
