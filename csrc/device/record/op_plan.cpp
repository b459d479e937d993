#include "device/record/op_plan.h"

#include <ATen/native/TypeProperties.h>
#include <c10/util/ScopeExit.h>

#include "config/callbacks.h"
#include "device/record/capture.h"
#include "device/record/dry_run.h"
#include "device/record/fallback.h"
#include "device/record/shape_inference.h"
#include "device/tensor/generator.h"
#include "device/tensor/transfer.h"
#include "graph/aten/clean_state.h"
#include "graph/interpreter/compiled_op.h"
#include "graph/ir/kernel.h"

namespace lazuli {
namespace {

using graph::Attribute;
using hlo::DType;
using Action = OpPlan::Action;
using Kind = graph::Argument::Kind;

constexpr size_t kMaxNesting = 16;

// The ops whose decompositions this thread is recording, outermost first.
thread_local std::vector<const Operator*> decomposing;

struct Rejected : std::exception {};

bool has_custom_kernel(const Operator& op) { return op.is_custom && op.composite_kernel(); }

Attribute attribute_of(const c10::Argument& formal, const c10::IValue& value) {
  if (formal.name() == "layout" || formal.name() == "memory_format" || formal.name() == "pin_memory") return {};
  if (value.isTensor()) return attribute_of(formal, value.toTensor().item());
  if (value.isInt() && formal.real_type()->str().starts_with("ScalarType")) return dtype_of(value.toScalarType());
  if (value.isInt()) return value.toInt();
  if (value.isBool()) return value.toBool();
  if (value.isDouble()) return value.toDouble();
  if (value.isString()) return value.toStringRef();
  if (value.isComplexDouble())
    return std::vector<double>{value.toComplexDouble().real(), value.toComplexDouble().imag()};
  if (!value.isList() || !std::ranges::all_of(value.toListRef(), is_number)) return {};
  hlo::Ints integers;
  std::vector<double> reals;
  for (const c10::IValue& item : value.toListRef()) {
    reals.push_back(item.toScalar().toComplexDouble().real());
    if (item.isInt() || item.isBool()) integers.push_back(item.toScalar().toLong());
  }
  return integers.size() == reals.size() && !value.isDoubleList() ? Attribute(integers) : Attribute(reals);
}

DType promoted_dtype(const Operator& op, Arguments arguments) {
  at::native::ResultTypeState state;
  try {
    for (size_t i = 0; i < arguments.size(); ++i) {
      for_each_tensor(arguments[i],
                      [&](const at::Tensor& t) { state = at::native::update_result_type_state(t, state); });
      if (is_number(arguments[i]) && op.schema().arguments()[i].type()->str().starts_with("Scalar")) {
        state = at::native::update_result_type_state(arguments[i].toScalar(), state);
      }
    }
    at::ScalarType promoted = at::native::result_type(state);
    return dtype_of(promoted == at::ScalarType::Undefined ? c10::get_default_dtype_as_scalartype() : promoted);
  } catch (const c10::Error&) {
    return DType::F32;  // Some dtypes have no promotion, and an op that needed one has already refused them.
  }
}

// Scalars reach the program in single precision, which every accelerator has, unless the op works in double.
DType number_dtype(const OpPlan& plan, at::ScalarType type) {
  if (type == at::kBool) return DType::Bool;
  if (c10::isIntegralType(type, false)) return DType::I64;
  auto needs_double = [](const std::optional<Geometry>& result) {
    return result && (real_dtype(result->type.dtype) == DType::F64 || hlo::is_integer(result->type.dtype));
  };
  // Eager takes differences of these ops' numbers, such as `1 - beta`, before it rounds them.
  bool cancels = plan.op == "aten::arange" || plan.op.starts_with("aten::_fused_");
  bool wide = cancels || real_dtype(plan.promoted) == DType::F64 || std::ranges::any_of(plan.results, needs_double);
  if (c10::isComplexType(type)) return wide ? DType::C128 : DType::C64;
  return wide ? DType::F64 : DType::F32;
}

void describe_arguments(OpPlan& plan, const Operator& op, Arguments arguments, bool specialized) {
  graph::AtenCall call{op.shared_schema, {}, op.handle};
  auto add_operand = [&](Geometry geometry) {
    plan.operands.push_back(std::move(geometry));
    return static_cast<int>(plan.operands.size()) - 1;
  };
  auto add_number = [&](at::ScalarType type) { return add_operand({{number_dtype(plan, type), {}}, {}}); };
  auto add_tensor = [&](const c10::IValue& item) {
    if (!item.isTensor() || !item.toTensor().defined()) return -1;
    return add_operand(geometry_of(item.toTensor()));
  };
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& formal = op.schema().arguments()[i];
    const c10::IValue& value = arguments[i];
    graph::Argument argument{formal.name()};
    c10::IValue prototype;
    bool of_tensors = formal.type()->str().starts_with("Tensor");
    if (value.isTensor() && value.toTensor().defined() && is_host_scalar(value.toTensor())) {
      at::Tensor copy = value.toTensor().clone();
      copy.unsafeGetTensorImpl()->set_wrapped_number(value.toTensor().unsafeGetTensorImpl()->is_wrapped_number());
      prototype = copy;
      if (specialized) {
        argument.constant = attribute_of(formal, value);
      } else {
        argument = {formal.name(), Kind::Tensor, {}, {add_number(copy.scalar_type())}};
      }
    } else if (of_tensors && value.isList()) {
      argument.kind = Kind::TensorList;
      for (const c10::IValue& item : value.toListRef()) argument.operands.push_back(add_tensor(item));
      prototype = c10::impl::GenericList(value.toList().elementType());
    } else if (of_tensors) {
      argument = {formal.name(), Kind::Tensor, {}, {add_tensor(value)}};
    } else if (!value.isGenerator()) {
      prototype = value.isList() ? value.toList().copy() : value;
      if (!specialized && is_input_number(op, i, value)) {
        argument = {formal.name(), Kind::Number, {}, {add_number(value.toScalar().type())}};
      } else {
        argument.constant = attribute_of(formal, value);
      }
    }
    plan.arguments.push_back(std::move(argument));
    call.prototype.push_back(std::move(prototype));
  }
  plan.visible_operands = plan.operands.size();
  plan.aten = std::make_shared<graph::AtenCall>(std::move(call));
}

// False if the op returns something that a graph cannot.
bool describe_results(OpPlan& plan, const Stack& returns) {
  plan.returns.clear();
  plan.results.clear();
  for (const c10::IValue& value : returns) {
    if (!value.isTensor() && !value.isNone() && !value.isTensorList()) return false;
    plan.returns.push_back(value.isList() ? static_cast<int>(value.toListRef().size()) : -1);
  }
  for (const at::Tensor& tensor : flatten_returns(returns)) {
    if (tensor.defined() && (tensor.layout() != at::kStrided || tensor.is_nested() || tensor.is_quantized()))
      return false;
    plan.results.emplace_back();
    if (!tensor.defined()) continue;
    plan.results.back() = tensor.is_non_overlapping_and_dense() ? geometry_of(tensor) : dense_geometry_of(tensor);
  }
  return std::ranges::any_of(plan.results, &std::optional<Geometry>::has_value);
}

bool checks_only_numbers(const OpPlan& plan) {
  std::vector<bool> checked = graph::checked_operands(plan);
  for (size_t i = 0; i < plan.arguments.size(); ++i) {
    const graph::Argument& argument = plan.arguments[i];
    bool is_number = argument.kind == Kind::Number || plan.aten->prototype[i].isTensor();
    if (is_number && !argument.operands.empty()) checked[argument.operands[0]] = false;
  }
  return std::ranges::count(checked, true) == 0;
}

bool lower(OpPlan& plan, const Operator& op) {
  try {
    graph::define_by_lowering(plan, *op.lowering);
  } catch (const lowering::Unsupported&) {
    return false;
  } catch (const hlo::TypeError& error) {
    TORCH_CHECK(false, op.name, ": ", error.what());
  }
  plan.checks_numbers = plan.checks && can_dry_run(op) && checks_only_numbers(plan);
  if (plan.checks_numbers) plan.checks = plan.may_fail = false;
  // Accelerators leave products to libraries, which differ in the other dtypes that they have.
  bool doubtful = plan.has_products && !hlo::is_floating(plan.promoted) && runtime::device_type() != "CPU";
  return !doubtful || graph::can_compile(plan);
}

// Runs a decomposition on placeholders. Throws if it fails, or if its results are not the plan's.
graph::Body capture_decomposition(OpPlan& plan, Arguments arguments, bool results_known,
                                  const std::function<bool(Stack&)>& decomposition) {
  Capture capture(plan.op);
  capture.enter();
  Tensors inputs;
  auto placeholder = [&](const at::Tensor& tensor) { return inputs.emplace_back(capture.argument(tensor)); };
  Stack stack;
  for (size_t i = 0; i < arguments.size(); ++i) {
    bool constant = plan.arguments[i].kind == Kind::Constant;
    const c10::IValue& fixed = plan.custom_kernel ? arguments[i] : plan.aten->prototype[i];
    stack.push_back(constant ? fixed : map_tensors(arguments[i], placeholder));
  }
  if (!decomposition(stack) || (!results_known && !describe_results(plan, stack))) throw Rejected();

  Tensors results = flatten_returns(stack);
  if (results.size() != plan.results.size()) throw Rejected();
  Tensors outputs;
  for (size_t i = 0; i < results.size(); ++i) {
    if (!plan.results[i]) continue;
    const hlo::Type& type = plan.results[i]->type;
    at::Tensor result = make_empty(type.shape, plan.results[i]->strides, scalar_type_of(type.dtype));
    if (type.numel() != 0) {
      if (!results[i].defined() || results[i].sizes() != result.sizes()) throw Rejected();
      assign(result, results[i]);
    }
    outputs.push_back(result);
  }
  return capture.body(inputs, outputs, capture.take_checks());
}

// Makes a decomposition the plan's definition, and returns its body.
std::optional<graph::Body> decompose(OpPlan& plan, const Operator& op, Arguments arguments, bool results_known) {
  // An op may call itself once, after canonicalizing its arguments.
  if (std::ranges::count(decomposing, &op) > 1 || decomposing.size() == kMaxNesting) throw Rejected();
  decomposing.push_back(&op);
  auto pop = c10::make_scope_exit([] { decomposing.pop_back(); });
  std::function<bool(Stack&)> by_aten = [&](Stack& stack) {
    std::optional<c10::DispatchKey> key = op.composite_kernel();
    if (key) op.handle.callBoxedForDispatchKey(*key, stack);
    return key.has_value();
  };
  std::function<bool(Stack&)> by_python = [&](Stack& stack) { return callbacks().decompose(op.handle, stack); };
  for (const auto& decomposition : {by_aten, by_python}) {
    try {
      graph::Body body = capture_decomposition(plan, arguments, results_known, decomposition);
      body.define(plan);
      return body;
    } catch (const std::exception& error) {
      if (is_interruption(error)) throw;
    }
  }
  return std::nullopt;
}

}  // namespace

std::shared_ptr<OpPlan> make_plan(const Operator& op, Arguments arguments, bool specialized) {
  CleanState clean;
  auto plan = std::make_shared<OpPlan>();
  plan->op = op.name;
  plan->schema = toString(op.handle.operator_name());
  plan->composite = graph::composite_name(op.name);
  plan->always_composite = !plan->composite.starts_with("composite.");
  plan->promoted = promoted_dtype(op, arguments);
  plan->allows_tf32 = op.tf32_flag && allows_tf32(*op.tf32_flag);
  plan->deterministic = wants_determinism(op);
  auto finish = [&](Action action) {
    plan->action = action;
    return plan;
  };

  Inferred inferred = infer(op, arguments);
  bool known = inferred.returns.has_value();
  if (known ? !describe_results(*plan, *inferred.returns) : !inferred.trusted) return finish(Action::GraphBreak);
  describe_arguments(*plan, op, arguments, specialized);
  if (!specialized) return finish(known && lower(*plan, op) ? Action::Record : Action::SpecializeNumbers);

  if (has_custom_kernel(op)) {
    plan->custom_kernel = std::make_shared<std::atomic<OpPlan::Kernel>>(OpPlan::Kernel::Untried);
  } else if (plan->decomposition = decompose(*plan, op, arguments, known); plan->decomposition) {
    bool whole = is_composite(*settings(), *plan) || !kernels_for(*settings(), *plan).empty();
    return finish(whole ? Action::Record : Action::Inline);
  }
  if (std::ranges::count(decomposing, &op) != 0) throw Rejected();  // The outer call may yet find a definition.
  if (!known || !inferred.trusted || !can_fall_back_in_graph(op)) return finish(Action::GraphBreak);
  plan->definition = make_fallback_kernel(op);
  plan->may_fail = true;
  return finish(Action::Record);
}

std::optional<graph::Body> record_custom_kernel(const Operator& op, OpPlanPtr& plan, Arguments arguments) {
  using enum OpPlan::Kernel;
  std::atomic<OpPlan::Kernel>& state = *plan->custom_kernel;
  if (state == Unrecordable) return std::nullopt;
  CleanState clean;
  auto recorded = std::make_shared<OpPlan>(*plan);
  at::Generator generator = default_generator();
  at::Tensor random_state = generator.get_state();
  std::optional<graph::Body> body = decompose(*recorded, op, arguments, !plan->results.empty());
  if (!body) {
    generator.set_state(random_state);
    if (state == Untried) state = Unrecordable;
    return std::nullopt;
  }
  state = Recorded;
  recorded->action = Action::Record;
  Key key = key_of_body(*body, {}, {});
  key.add(static_cast<int64_t>(plan->id));
  share_id(*recorded, key);
  plan = std::move(recorded);
  return body;
}

std::shared_ptr<OpPlan> plan_of_body(const std::string& name, const graph::Body& body, const Tensors& arguments,
                                     const Tensors& outputs) {
  auto plan = std::make_shared<OpPlan>();
  plan->op = name;
  for (const at::Tensor& argument : arguments) plan->operands.push_back(geometry_of(argument));
  for (const at::Tensor& output : outputs) plan->results.emplace_back(dense_geometry_of(output));
  plan->visible_operands = arguments.size();
  body.define(*plan);
  return plan;
}

Key key_of_body(const graph::Body& body, const Tensors& arguments, const Tensors& outputs) {
  Key key;
  key.add({kBody, std::ssize(arguments), std::ssize(outputs)});
  key.add_text(body.graph->key_with_offsets());
  for (const Tensors* tensors : {&arguments, &outputs}) {
    for (const at::Tensor& tensor : *tensors) key.add_geometry(tensor);
  }
  return key;
}

bool is_being_decomposed(const c10::OperatorHandle& op) {
  return !decomposing.empty() && decomposing.back()->handle == op;
}

bool recording_for_replay() {
  return std::ranges::any_of(decomposing, [](const Operator* op) { return !has_custom_kernel(*op); });
}

void refuse_inside_decomposition() {
  if (!decomposing.empty()) throw Rejected();
}

// A number at its schema's default is a constant. The type must match too, so that a schedule of floats that passes
// through 1.0 does not recompile.
bool is_input_number(const Operator& op, size_t position, const c10::IValue& value) {
  if (!is_number(value) || !op.takes_value(position)) return false;
  const std::optional<c10::IValue>& usual = op.schema().arguments()[position].default_value();
  if (!usual) return true;
  if (usual->isInt() && value.isInt()) return usual->toInt() != value.toInt();
  return !usual->isDouble() || !value.isDouble() || usual->toDouble() != value.toDouble();
}

}  // namespace lazuli
