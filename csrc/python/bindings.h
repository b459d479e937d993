// The parts of the `torch_xla._XLAC` module.
#pragma once

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "graph/aten/arguments.h"

namespace lazuli {

namespace py = pybind11;

void bind_config(py::module_& module);
void bind_kernels(py::module_& module);
void bind_functions(py::module_& module);
void bind_guards(py::module_& module);
void bind_type_slots(py::module_& module);
void bind_distributed(py::module_& module);

/// An op's argument as Python would have passed it.
py::object to_python(const c10::Argument& formal, const c10::IValue& value);

}  // namespace lazuli
