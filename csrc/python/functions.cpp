// Binds captures, for users' composites, `torch.compile` and export, and runs exported programs.
#include <ATen/LegacyBatchedTensorImpl.h>
#include <ATen/autocast_mode.h>
#include <pybind11/functional.h>

#include "config/settings.h"
#include "device/functions/composite.h"
#include "device/functions/control_flow.h"
#include "device/functions/export.h"
#include "device/functions/formula.h"
#include "device/functions/recorded_function.h"
#include "device/functions/recorded_step.h"
#include "device/functions/snapshot.h"
#include "device/tensor/generator.h"
#include "device/tensor/transfer.h"
#include "python/bindings.h"

namespace lazuli {
namespace {

// Python has checked that the value is one of these.
graph::Attribute to_attribute(py::handle value) {
  if (py::isinstance<py::bool_>(value)) return value.cast<bool>();
  if (py::isinstance<py::int_>(value)) return value.cast<int64_t>();
  if (py::isinstance<py::float_>(value)) return value.cast<double>();
  if (py::isinstance<py::str>(value)) return value.cast<std::string>();
  if (value.is_none()) return {};
  py::object first = py::len(value) == 0 ? py::int_(0) : py::object(value[py::int_(0)]);
  if (py::isinstance<py::bool_>(first)) return value.cast<std::vector<bool>>();
  if (py::isinstance<py::int_>(first)) return value.cast<hlo::Ints>();
  if (py::isinstance<py::float_>(first)) return value.cast<std::vector<double>>();
  return value.cast<std::vector<std::string>>();
}

Tensors call_composite(const Capture& capture, const std::string& name, int64_t version, const py::dict& attributes,
                       bool narrow, const Tensors& arguments, const Tensors& outputs, const Checks& checks,
                       const Tensors& operands) {
  Attributes converted;
  for (auto [key, value] : attributes) converted.emplace_back(key.cast<std::string>(), to_attribute(value));
  return record_composite(capture, name, version, converted, narrow, arguments, outputs, checks, operands);
}

// All that decides how an op is recorded, besides its arguments. `_src/replay/guards.py` names them.
hlo::Ints call_modes() {
  return {static_cast<int64_t>(settings()->generation),
          at::GradMode::is_enabled(),
          at::autocast::is_autocast_enabled(at::kXLA),
          static_cast<int64_t>(at::autocast::get_autocast_dtype(at::kXLA)),
          static_cast<int64_t>(c10::get_default_dtype_as_scalartype()),
          allows_tf32(at::Float32Op::MATMUL),
          allows_tf32(at::Float32Op::CONV),
          at::globalContext().deterministicAlgorithms(),
          c10::InferenceMode::is_enabled(),
          at::autocast::is_autocast_enabled(at::kCPU),
          at::globalContext().userEnabledFlashSDP(),
          at::globalContext().userEnabledMemEfficientSDP(),
          at::globalContext().userEnabledMathSDP()};
}

// Equal for calls that record the same graph, if their code and their other arguments are the same.
py::bytes call_key(const Tensors& tensors) {
  Key key;
  key.add(call_modes());
  for (const at::Tensor& tensor : tensors) {
    key.add_geometry(tensor);
    key.add({static_cast<int64_t>(tensor.key_set().raw_repr()), tensor.requires_grad()});
  }
  return key.bytes();
}

// Adds to each of an optimizer's step counts, and returns them. Through the dispatcher, that takes as long as its
// op.
std::vector<double> advance_counts(const Tensors& counts, int amount) {
  return hlo::map_vector(counts, [&](const at::Tensor& count) -> double {
    TORCH_CHECK(count.is_cpu() && count.numel() == 1, "expected a step count on the CPU, but got ", count.toString(),
                count.sizes());
    if (count.scalar_type() != at::kFloat) return count.add_(amount).item<double>();
    return *count.mutable_data_ptr<float>() += static_cast<float>(amount);
  });
}

// What a forward pass saves for its backward pass. A Python object for each would cost more than recording its op.
struct SavedTensors {
  Tensors tensors;
};

std::pair<Tensors, SavedTensors> call_and_save(RecordedFunction& function, const Tensors& operands,
                                               const std::vector<int64_t>& keys, int64_t returned) {
  Tensors results = function(operands, keys);
  SavedTensors saved{{results.begin() + returned, results.end()}};
  results.resize(returned);
  return {std::move(results), std::move(saved)};
}

Tensors call_with(RecordedFunction& function, Tensors operands, const SavedTensors& saved,
                  const std::vector<size_t>& positions, const std::vector<int64_t>& keys) {
  for (size_t position : positions) operands.push_back(saved.tensors.at(position));
  return function(operands, keys);
}

// The level and the size of the innermost batch, for a tensor of the vmap that `is_grads_batched` uses.
std::optional<std::pair<int64_t, int64_t>> legacy_batch_of(const at::Tensor& tensor) {
  const at::BatchedTensorImpl* batched = at::maybeGetBatchedImpl(tensor);
  if (batched == nullptr) return std::nullopt;
  return std::pair(batched->bdims().back().level(), batched->value().size(batched->bdims().back().dim()));
}

}  // namespace

void bind_functions(py::module_& m) {
  py::class_<Checks> checks(m, "Checks");
  py::class_<Capture>(m, "Capture")
      .def(py::init<std::string>())
      .def("argument", &Capture::argument)
      .def("enter", &Capture::enter)
      .def("leave", &Capture::leave)
      .def("set_open", &Capture::set_open)
      .def("take_checks", &Capture::take_checks)
      .def("cut_gradients", cut_gradients)
      .def("call", call_composite)
      .def("inline", record_inline)
      .def("identity", [](const Capture& capture, const Tensors& arguments, const Tensors& outputs,
                          const Checks& checks) { return py::bytes(identity_of(capture, arguments, outputs, checks)); })
      .def("control_flow", record_control_flow)
      .def("residuals", residuals_of)
      .def("export", export_module);
  using Flow = graph::ControlFlow;
  py::class_<Flow>(m, "ControlFlow")
      .def_static("cond", [] { return Flow{Flow::Kind::Cond}; })
      .def_static("while_loop", [] { return Flow{Flow::Kind::While}; })
      .def_static("scan", [](size_t carried, int64_t length, bool reverse, int64_t first) {
        return Flow{Flow::Kind::Scan, {}, carried, length, reverse, first};
      });
  py::class_<RecordedFunction>(m, "RecordedFunction")
      .def(py::init<const Capture&, const Tensors&, const Tensors&, const Checks&, std::vector<int64_t>>())
      .def("saved", &RecordedFunction::saved)
      .def("call_and_save", call_and_save)
      .def("call_with", call_with);
  py::class_<StepCapture>(m, "StepCapture")
      .def(py::init<const std::string&>())
      .def("take_numbers", &StepCapture::take_numbers)
      .def("finish", &StepCapture::finish)
      .def("end", &StepCapture::end);
  py::class_<RecordedStep>(m, "RecordedStep")
      .def("graph_key", [](const RecordedStep& step) { return py::bytes(step.graph_key()); })
      .def("constants", &RecordedStep::constants)
      .def("operands", &RecordedStep::operands)
      .def("__call__", &RecordedStep::operator());
  py::class_<Snapshot>(m, "Snapshot")
      .def(py::init<const Tensors&, const Tensors&>())
      .def("written", &Snapshot::written)
      .def("operands", &Snapshot::operands);
  py::class_<Formula>(m, "Formula")
      .def_static("of", &Formula::of)
      .def("key", [](const Formula& formula) { return py::bytes(formula.key()); })
      .def("numbers", &Formula::numbers)
      .def("evaluate", &Formula::evaluate)
      .def("replaced_by", &Formula::replaced_by);
  m.def("producer_of", producer_of);
  m.def("legacy_batch_of", legacy_batch_of);
  m.def("next_sequence_number", graph::next_sequence_number);
  m.def("layout_key", [](const Tensors& tensors) { return py::bytes(layout_key(tensors).bytes()); });
  m.def("call_modes", call_modes);
  m.def("covers_storage", covers_storage);
  m.def("has_value", [](const at::Tensor& tensor) { return !outside_any_scope(read(tensor))->scope; });
  m.def("is_capturing", [] { return graph::ActiveScope::current() != nullptr; });
  m.def("advance_counts", advance_counts);
  py::class_<SavedTensors>(m, "SavedTensors").def(py::init<Tensors>()).def_readonly("tensors", &SavedTensors::tensors);
  m.def("call_key", call_key);
  py::class_<ForeignProgram>(m, "ForeignProgram")
      .def(py::init<const std::string&, const Tensors&>())
      .def("__call__", &ForeignProgram::operator());
  m.def("portable_bytecode", [](const std::string& text) { return py::bytes(runtime::portable_bytecode(text)); });
  m.def("pretty_text", [](const std::string& stablehlo) { return runtime::pretty_text(stablehlo); });
  m.def("content_id", [](const at::Tensor& tensor) { return reinterpret_cast<uintptr_t>(read_storage(tensor).get()); });
  m.def("same_content", [](const at::Tensor& a, const at::Tensor& b) {
    return a.is_xla() && b.is_xla() && (a.numel() == 0 || read_storage(a) == read_storage(b));
  });
  m.def("next_random_key", [] { return next_random_key(); });
}

}  // namespace lazuli
