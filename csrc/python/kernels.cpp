// Binds the kernel registry, and runs kernels that are written in Python.
#include "device/record/capture.h"
#include "device/record/recorder.h"
#include "graph/aten/clean_state.h"
#include "kernels/api/adapter.h"
#include "python/bindings.h"
#include "runtime/executable.h"
#include "runtime/python_object.h"

namespace lazuli {
namespace {

using Function = std::shared_ptr<const runtime::PythonObject>;

// Tensor arguments go by position, and all others by name. Python may keep or write what it gets, so it gets copies.
py::object call_python(const Function& function, const KernelCall& call) {
  py::list operands;
  py::dict attributes;
  for (size_t i = 0; i < call.arguments().size(); ++i) {
    const c10::Argument& formal = call.schema().arguments()[i];
    c10::IValue copy =
        map_tensors(call.arguments()[i], [](const at::Tensor& t) { return t.is_meta() ? t : t.clone(); });
    if (formal.type()->str().starts_with("Tensor")) {
      operands.append(to_python(formal, copy));
    } else if (formal.name() != "generator") {
      attributes[py::str(formal.name())] = to_python(formal, copy);
    }
  }
  if (!call.needs_result.empty()) attributes["needs_result"] = call.needs_result;
  return function->get()(*operands, **attributes);
}

void collect_tensors(const std::string& kernel, py::handle returned, std::vector<at::Tensor>& tensors) {
  if (py::isinstance<py::tuple>(returned) || py::isinstance<py::list>(returned)) {
    for (py::handle item : returned) collect_tensors(kernel, item, tensors);
    return;
  }
  TORCH_CHECK_TYPE(returned.is_none() || THPVariable_Check(returned.ptr()), kernel,
                   " should return tensors, but returned a ", Py_TYPE(returned.ptr())->tp_name);
  tensors.push_back(returned.is_none() ? at::Tensor() : returned.cast<at::Tensor>());
}

// A kernel may return None for a gradient that is not wanted.
void store_results(const std::string& kernel, Tensors returned, const KernelCall& call) {
  std::optional<int> position = call.schema().argumentIndexWithName(graph::kWantedGradients);
  if (position && call.arguments()[*position].isBoolList()) {
    c10::List<bool> wanted = call.arguments()[*position].toBoolList();
    for (size_t i = 0; i < std::min({wanted.size(), returned.size(), call.results().size()}); ++i) {
      if (!wanted[i] && !returned[i].defined()) returned[i] = call.result(i).new_zeros(call.result(i).sizes());
    }
  }
  copy_results(kernel, returned, call.results());
}

// A kernel that only XLA can run. `predicate` says which calls it takes, and how they may be split.
class CompiledKernel final : public graph::Kernel {
 public:
  using Replace = std::function<graph::Replacement(const graph::Signature&)>;

  CompiledKernel(Replace replace, graph::KernelPtr predicate)
      : replace_(std::move(replace)), predicate_(std::move(predicate)) {}

  std::optional<graph::Replacement> accept(const graph::Signature& signature,
                                           const std::vector<Geometry>& offered) const override {
    return predicate_->accept(signature, offered) ? std::optional(replace_(signature)) : std::nullopt;
  }
  bool needs_xla() const override { return true; }
  std::string split(const graph::Signature& signature) const override { return predicate_->split(signature); }

 private:
  Replace replace_;
  graph::KernelPtr predicate_;
};

// Records a function on xla tensors as the op's body. A number that is a run-time input reaches it as a tensor.
graph::Replacement record_kernel(const std::string& name, const Function& function, const graph::Signature& signature) {
  CleanState clean;
  Capture capture(name);
  capture.enter();
  Tensors meta;
  Tensors operands;
  for (const Geometry& operand : std::span(signature.operands).first(signature.visible_operands)) {
    operands.push_back(capture.argument(meta.emplace_back(meta_tensor(operand))));
  }
  Stack arguments = arguments_around(signature, meta);
  for (size_t i = 0; i < arguments.size(); ++i) {
    auto next = signature.arguments[i].operands.begin();
    auto placeholder = [&](const at::Tensor& /*like*/) {
      while (*next < 0) ++next;
      return operands[*next++];
    };
    if (signature.arguments[i].kind == graph::Argument::Kind::Number) {
      arguments[i] = operands[*next];
    } else if (signature.arguments[i].kind != graph::Argument::Kind::Constant) {
      arguments[i] = map_tensors(arguments[i], placeholder);
    }
  }
  Tensors returned;
  {
    py::gil_scoped_acquire gil;
    KernelCall call(*signature.aten->schema, arguments, {});
    call.needs_result = signature.needs_result;
    collect_tensors(name, call_python(function, call), returned);
  }
  Tensors results = hlo::map_vector(signature.results, [](const std::optional<Geometry>& result) {
    return result ? make_empty(result->type.shape, result->strides, scalar_type_of(result->type.dtype)) : at::Tensor();
  });
  store_results(name, returned, {*signature.aten->schema, arguments, results});
  std::erase_if(results, [](const at::Tensor& result) { return !result.defined(); });

  graph::Body body = capture.body(operands, results);
  graph::Replacement replacement{.definition = body.graph};
  for (const auto& [kind, array] : std::span(body.inputs).subspan(operands.size())) {
    TORCH_CHECK_NOT_IMPLEMENTED(kind == graph::Body::Input::Kind::Number, name,
                                " may use only its arguments and numbers, but uses random numbers or another tensor");
    replacement.constants.push_back(*array->number);
  }
  return replacement;
}

// `run` is a function, or the name of a custom call, or with `emits` of a composite. Returns the id for
// `remove_kernel`.
uint64_t add_kernel(const std::string& composite, const std::string& platform, const py::object& run, py::object when,
                    py::object split, bool emits) {
  std::string name = "the kernel for " + composite;
  Function function = std::make_shared<runtime::PythonObject>(run);
  Function predicate = when.is_none() ? nullptr : std::make_shared<runtime::PythonObject>(std::move(when));
  auto accepts = [predicate](KernelCall& call) {
    py::gil_scoped_acquire gil;
    return !predicate || static_cast<bool>(py::bool_(call_python(predicate, call)));
  };
  auto execute = [function, name](const KernelCall& call) {
    std::vector<at::Tensor> returned;
    py::gil_scoped_acquire gil;
    collect_tensors(name, call_python(function, call), returned);
    store_results(name, returned, call);
  };
  auto rule = [choose = Function(std::make_shared<runtime::PythonObject>(std::move(split)))](const KernelCall& call) {
    py::gil_scoped_acquire gil;
    return call_python(choose, call).cast<std::string>();
  };
  graph::KernelPtr kernel = adapt_kernel({accepts, execute, rule}, Threads::OfAten);
  if (py::isinstance<py::str>(run)) {
    auto call = [emits, target = run.cast<std::string>()](const graph::Signature&) {
      return emits ? graph::Replacement{.composite = target} : graph::Replacement{.target = target};
    };
    kernel = std::make_shared<CompiledKernel>(call, kernel);
  } else if (emits) {
    kernel = std::make_shared<CompiledKernel>(std::bind_front(record_kernel, name, function), kernel);
  }
  static uint64_t next_id = 0;  // Guarded by the GIL.
  uint64_t id = next_id++;
  change_settings([&](Settings& edited) { edited.kernels.push_back({id, composite, platform, kernel}); });
  return id;
}

void remove_kernel(uint64_t id) {
  change_settings([&](Settings& edited) { std::erase_if(edited.kernels, [&](auto& each) { return each.id == id; }); });
}

// The composite name of every op of PyTorch's or ours that can be a node.
std::set<std::string> composite_names() {
  std::set<std::string> names;
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    std::optional<c10::OperatorHandle> op = c10::Dispatcher::singleton().findSchema(name);
    if (op && !op->schema().is_mutable() && is_recorded(*op)) names.insert(graph::composite_name(name.name));
  }
  return names;
}

}  // namespace

void bind_kernels(py::module_& m) {
  m.def("composite_names", composite_names);
  m.def("add_kernel", add_kernel);
  m.def("remove_kernel", remove_kernel);
  m.def("register_ffi_handler", [](const std::string& target, const py::int_& address) {
    runtime::register_ffi_handler(target, PyLong_AsVoidPtr(address.ptr()));
  });
  m.def("kernel_names", graph::composites_with_kernels);
  m.def("record_custom_op", record_custom_op);
}

}  // namespace lazuli
