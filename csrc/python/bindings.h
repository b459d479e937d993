// The parts of the `torch_xla._XLAC` module.
#pragma once

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

namespace lazuli {

namespace py = pybind11;

/// Gives the layers below their ways to call Python: decompositions, warnings and source lines.
void connect_callbacks(py::module_& module);
/// The composite list, and kernels written in Python.
void bind_kernels(py::module_& module);
void bind_regions(py::module_& module);
void bind_observers(py::module_& module);
void bind_distributed(py::module_& module);

/// An op's argument as Python would have passed it.
py::object to_python(const c10::Argument& formal, const c10::IValue& value);

}  // namespace lazuli
