#include "device/functions/export.h"

#include "graph/emit/module.h"
#include "graph/exec/executor.h"
#include "stablehlo/movement.h"

namespace lazuli {

Exported export_module(const Capture& capture, const Tensors& arguments, const Tensors& outputs,
                       bool inline_composites) {
  using Kind = graph::Body::Input::Kind;
  graph::Body body = capture.body(arguments, outputs, capture.take_checks());
  body.merge_equal_keys();
  std::vector<hlo::Type> types = body.graph->input_types(types_of(outputs));
  std::ranges::copy(types_of(arguments), types.begin());
  std::vector<ArrayPtr> inputs;
  std::vector<std::optional<at::Tensor>> others;
  for (const auto& [kind, array] : body.inputs) {
    if (kind == Kind::RandomKey) others.emplace_back();
    if (kind == Kind::Capture) others.emplace_back(make_tensor(array, types[inputs.size()]));
    inputs.push_back(array);
  }
  graph::Purpose purpose = inline_composites ? graph::Purpose::ExportInlined : graph::Purpose::Export;
  std::string text = runtime::portable_text(graph::emit_portable(*body.graph, inputs, types, purpose));
  auto [checker, checks] = graph::emit_checks(*body.graph, inputs, types);
  auto describe = [](const graph::Interface::Check& check) {
    return std::pair(check.message, check.kind == graph::Interface::Check::Kind::Index);
  };
  return {text, others, checks.empty() ? "" : runtime::portable_text(checker), hlo::map_vector(checks, describe)};
}

ForeignProgram::ForeignProgram(const std::string& module, const Tensors& like_results)
    : results_(types_of(like_results)), executable_(runtime::read_module(module), results_) {}

Tensors ForeignProgram::operator()(const Tensors& operands) const {
  for (const hlo::Type& type : hlo::concat(types_of(operands), results_)) {
    TORCH_CHECK_NOT_IMPLEMENTED(runtime::has_64_bit_types() || narrowed(type.dtype) == type.dtype,
                                "the export takes or returns ", type.brief(), ", but the platform ",
                                runtime::device_type(), " has no 64-bit types");
  }
  std::vector<ArrayPtr> arrays = hlo::map_vector(operands, [](const at::Tensor& each) { return read(each); });
  Tensors tensors;
  for (const runtime::BufferPtr& buffer : executable_.execute(executable_.prepare(graph::buffers_of(arrays)), {})) {
    runtime::wait(*buffer);
    tensors.push_back(make_tensor(graph::make_array(buffer), results_[tensors.size()]));
  }
  return tensors;
}

}  // namespace lazuli
