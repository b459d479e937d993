#include "device/record/recorder.h"

#include <c10/core/AutogradState.h>
#include <torch/library.h>

#include "device/record/fallback.h"
#include "device/record/recomputation.h"
#include "device/record/shape_inference.h"
#include "device/tensor/generator.h"
#include "graph/aten/clean_state.h"
#include "graph/exec/executor.h"
#include "graph/ir/kernel.h"

namespace lazuli {
namespace {

using Action = OpPlan::Action;
using Kind = graph::Argument::Kind;

void add_host_scalar(Key& key, const at::Tensor& tensor) {
  key.add({kHostScalar, static_cast<int64_t>(tensor.scalar_type()), tensor.unsafeGetTensorImpl()->is_wrapped_number()});
}

// arange's bounds are inputs, and only the length that they give is a constant.
void add_length_of_range(Key& key, Arguments arguments) {
  auto given = static_cast<size_t>(std::ranges::find_if_not(arguments, is_number) - arguments.begin());
  given = std::min(given, arguments.size() - 4);  // The dtype is a number too.
  bool integers = std::ranges::all_of(arguments.slice(0, given), &c10::IValue::isInt);
  std::optional<at::ScalarType> dtype = arguments[given].toOptional<at::ScalarType>();
  auto length = [&]<typename T>(T one) {
    auto number = [&](size_t i) {
      return integers ? T(arguments[i].toInt()) : T(arguments[i].toScalar().toComplexDouble().real());
    };
    T steps = given == 1 ? number(0) : (number(1) - number(0)) / (given == 3 ? number(2) : one);
    return static_cast<double>(steps < 0 ? steps : std::ceil(steps));
  };
  // Eager counts in double precision, but exactly for int64, all of whose values a long double holds.
  key.add(std::bit_cast<int64_t>(integers && dtype.value_or(at::kLong) == at::kLong ? length(1.0L) : length(1.0)));
  bool truncated = !integers && dtype && c10::isIntegralType(*dtype, true);  // Eager truncates these first.
  for (size_t i = 0; i < given && truncated; ++i) add_to_key(key, arguments[i]);
}

void add_call(Key& key, const Operator& op, Arguments arguments, bool specialized) {
  key.add(reinterpret_cast<intptr_t>(&op));
  key.add(static_cast<int64_t>(c10::get_default_dtype_as_scalartype()));
  key.add(static_cast<int64_t>(specialized) + 2 * static_cast<int64_t>(wants_determinism(op)));
  for (at::Float32Op flag : {at::Float32Op::MATMUL, at::Float32Op::CONV}) {  // A decomposition may have either.
    if (specialized || op.tf32_flag == flag) key.add(static_cast<int64_t>(allows_tf32(flag)));
  }
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::IValue& value = arguments[i];
    if (value.isTensor() && value.toTensor().defined() && is_host_scalar(value.toTensor())) {
      add_host_scalar(key, value.toTensor());
      if (specialized) add_to_key(key, value.toTensor().item());
    } else if (!specialized && is_input_number(op, i, value)) {
      key.add({kInputNumber, static_cast<int64_t>(value.toScalar().type())});
    } else {
      add_to_key(key, value);
    }
  }
  if (op.is_arange) add_length_of_range(key, arguments);
}

// A definition sees dense operands, so calls whose strides differ only in their gaps share an id, and their programs.
// The last column of a matrix that grows at each step is such an operand.
void share_id_across_gaps(OpPlan& plan, const Operator& op, Arguments arguments, bool specialized) {
  auto without_gaps = [](const at::Tensor& tensor) {
    return tensor.is_xla() ? make_empty(tensor.sizes(), dense_geometry_of(tensor).strides, tensor.scalar_type())
                           : tensor;
  };
  Stack dense;
  for (const c10::IValue& argument : arguments) dense.push_back(map_tensors(argument, without_gaps));
  Key key;
  add_call(key, op, dense, specialized);
  for (const std::optional<Geometry>& result : plan.results) key.add(result ? result->order() : hlo::Ints{-1});
  if (plan.decomposition) key.add_text(plan.decomposition->graph->key_with_offsets());
  share_id(plan, key);
}

OpPlanPtr find_plan(const Operator& op, Arguments arguments, bool specialized) {
  static auto& memo = *new Memo<OpPlan>;
  Key key;
  add_call(key, op, arguments, specialized);
  // Whether a decomposed op stays whole depends on the settings.
  if (specialized) key.add(static_cast<int64_t>(settings()->generation));
  return memo.get(key, [&] {
    std::shared_ptr<OpPlan> plan = make_plan(op, arguments, specialized);
    if (plan->action == Action::Record || plan->custom_kernel) share_id_across_gaps(*plan, op, arguments, specialized);
    return plan;
  });
}

ArrayPtr make_number(const at::Scalar& scalar, hlo::DType dtype) {
  if (scalar.isIntegral(true)) {
    return graph::make_number(
        {dtype, scalar.type() == at::kUInt64 ? static_cast<int64_t>(scalar.toUInt64()) : scalar.toLong()});
  }
  return graph::make_number({dtype, 0, std::complex<double>(scalar.toComplexDouble())});
}

at::Scalar scalar_in(const at::Tensor& tensor) {
  if (tensor.scalar_type() == at::kDouble && !tensor.is_neg()) return *tensor.const_data_ptr<double>();
  return tensor.item();
}

// Eager refuses some numbers that the result's dtype cannot hold, and a memoized plan was checked with another number.
bool may_overflow(const OpPlan& plan, Arguments arguments) {
  hlo::DType dtype = plan.results[0] ? plan.results[0]->type.dtype : hlo::DType::Bool;
  if (!hlo::is_integer(dtype) && dtype != hlo::DType::F16) return false;
  double limit = dtype == hlo::DType::F16 ? 65504 : std::ldexp(1, 8 * static_cast<int>(byte_size(dtype)) - 1) - 1;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (plan.arguments[i].kind != Kind::Number) continue;
    double size = std::abs(arguments[i].toScalar().toComplexDouble());
    if (size > limit || std::isnan(size)) return true;
  }
  return false;
}

// Has eager check the numbers, once for each choice of them.
void check_numbers(const Operator& op, Arguments arguments) {
  static auto& passed = *new Memo<bool>;
  Key key;
  add_call(key, op, arguments, true);
  passed.get(key, [&] {
    CleanState clean;
    infer(op, arguments);
    return std::make_shared<bool>(true);
  });
}

graph::Arrays read_operands(const Operator& op, const OpPlan& plan, Arguments arguments) {
  graph::Arrays operands;
  operands.reserve(plan.operands.size());
  auto next_dtype = [&] { return plan.operands[operands.size()].type.dtype; };
  for (size_t i = 0; i < arguments.size(); ++i) {
    Kind kind = plan.arguments[i].kind;
    if (kind == Kind::Number) {
      operands.push_back(op.seed_argument == i ? graph::make_random_key(arguments[i].toInt())
                                               : make_number(arguments[i].toScalar(), next_dtype()));
    }
    if (kind != Kind::Tensor && kind != Kind::TensorList) continue;
    for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
      if (tensor.is_xla()) return operands.push_back(read(tensor));
      operands.push_back(kind == Kind::Tensor ? make_number(scalar_in(tensor), next_dtype())
                                              : read(tensor.to(at::kXLA)));
    });
  }
  return operands;
}

// Adds new random keys, and what a decomposition uses from outside.
graph::Arrays with_trailing_operands(const Operator& op, const OpPlan& plan, Arguments arguments,
                                     graph::Arrays operands) {
  auto draw = [&](int64_t /*recorded*/) -> int64_t {
    if (recording_for_replay()) return 0;  // A decomposition is recorded once and then replayed, and only replays draw.
    return next_random_key(op.generator_argument ? arguments[*op.generator_argument].toOptional<at::Generator>()
                                                 : std::nullopt);
  };
  if (plan.decomposition) return plan.decomposition->bind(std::move(operands), draw);
  while (operands.size() < plan.operands.size()) operands.push_back(graph::make_random_key(draw(0)));
  return operands;
}

// As on CUDA, the host may supply scalars, indices and the lengths of sequences.
void check_devices(const Operator& op, Arguments arguments) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
      if (tensor.is_xla() || is_host_scalar(tensor)) return;
      const std::string& name = op.schema().arguments()[i].name();
      TORCH_CHECK(tensor.is_cpu() && (arguments[i].isOptionalTensorList() || name.ends_with("_lengths")),
                  "Expected all tensors to be on the same device, but found at least two devices, xla:0 and ",
                  tensor.device(), "! (argument '", name, "' of ", op.name, ')');
    });
  }
  if (op.device_argument && arguments[*op.device_argument].isDevice())
    check_device(arguments[*op.device_argument].toDevice());
}

void push_returns(const OpPlan& plan, c10::SmallVector<at::Tensor, 3> results, Stack& stack) {
  auto* next = results.begin();
  for (int length : plan.returns) {
    if (length < 0) {
      stack.emplace_back(std::move(*next++));
    } else {
      stack.emplace_back(std::vector<at::Tensor>(next, next + length));
      next += length;
    }
  }
}

class Recorder final : public c10::OperatorKernel {
 public:
  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet /*keys*/, Stack* stack) {
    if (op_ == nullptr) op_ = &Operator::of(handle);
    record_call(*op_, *stack);
  }

 private:
  std::atomic<const Operator*> op_ = nullptr;  // Described at first use, which keeps importing quick.
};

void record_by_schema(const c10::OperatorHandle& handle, Stack* stack) { record_call(Operator::of(handle), *stack); }

void record_any(const c10::OperatorHandle& handle, Stack* stack) {
  // PyTorch does not register these kernels for xla, which it assumes has no views. They must see the real strides.
  constexpr auto kWithViews = c10::DispatchKey::CompositeExplicitAutogradNonFunctional;
  if (handle.hasKernelForDispatchKey(kWithViews) && !is_recorded(handle)) {
    return handle.callBoxedForDispatchKey(kWithViews, *stack);
  }
  record_by_schema(handle, stack);
}

}  // namespace

void run_if_eager() {
  if (!settings()->eager || graph::ActiveScope::current()) return;
  graph::launch_pending("eager mode");
  graph::wait();
}

c10::SmallVector<at::Tensor, 3> record_plan(const OpPlanPtr& plan, graph::Arrays operands) {
  bool inlined = plan->action == Action::Inline;
  graph::Arrays data =
      inlined ? graph::replay(*plan->decomposition->graph, operands) : graph::record(plan, std::move(operands));
  c10::SmallVector<at::Tensor, 3> tensors;
  auto* next = data.begin();
  for (const std::optional<Geometry>& result : plan->results) {
    tensors.push_back(result ? make_tensor(std::move(*next), GeometryPtr(plan, &*result)) : at::Tensor());
    if (result || !inlined) ++next;
  }
  run_if_eager();
  return tensors;
}

std::optional<std::pair<OpPlanPtr, graph::Arrays>> record_lowered(const Operator& op, Arguments arguments) {
  if (op.lowering == nullptr || in_backward_pass()) return std::nullopt;
  OpPlanPtr plan = find_plan(op, arguments, false);
  bool lowered = plan->action == Action::Record && plan->get<const lowering::Lowering*>() != nullptr;
  if (!lowered || plan->checks_numbers || may_overflow(*plan, arguments)) return std::nullopt;
  if (graph::should_launch_before(*plan)) graph::launch_pending("the limit on pending work");
  graph::Arrays operands = with_trailing_operands(op, *plan, arguments, read_operands(op, *plan, arguments));
  return std::pair(plan, graph::record(plan, std::move(operands)));
}

void record_call(const Operator& op, Stack& stack) {
  runtime::refuse_if_forked();
  // Backward passes stay on this thread, as the CPU's do. On autograd's own thread, a dry run or a host read would
  // start a second OpenMP pool, and with more threads than cores, every pool sleeps between ops.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  size_t count = op.schema().arguments().size();
  Arguments arguments = torch::jit::last(stack, count);
  check_devices(op, arguments);
  if (!op.written.empty()) return record_mutation(op, stack);

  bool backward = in_backward_pass();
  if (backward) add_recomputation_barriers(std::span(stack).last(count));
  OpPlanPtr plan = find_plan(op, arguments, op.lowering == nullptr);
  if (plan->action == Action::SpecializeNumbers) plan = find_plan(op, arguments, true);
  // What a custom kernel captured is for this call alone, and a program that keeps the plan must not keep that.
  std::optional<graph::Body> custom = plan->custom_kernel ? record_custom_kernel(op, plan, arguments) : std::nullopt;
  if (plan->action == Action::GraphBreak) return break_graph_and_run_on_cpu(op, stack);
  if (plan->checks_numbers || may_overflow(*plan, arguments)) check_numbers(op, arguments);
  if (plan->get<graph::KernelPtr>() != nullptr && kernels_for(*settings(), *plan).empty())
    report_fallback(op, arguments);
  if (graph::should_launch_before(*plan)) graph::launch_pending("the limit on pending work");
  graph::Arrays operands = read_operands(op, *plan, arguments);
  operands =
      custom ? custom->bind(std::move(operands)) : with_trailing_operands(op, *plan, arguments, std::move(operands));
  auto results = record_plan(plan, std::move(operands));
  if (backward && !results.empty()) note_gradient(results[0]);
  torch::jit::drop(stack, count);
  push_returns(*plan, std::move(results), stack);
}

void record_custom_op(const std::string& space, const std::string& name) {
  auto& library = *new torch::Library(torch::Library::IMPL, space, c10::DispatchKey::XLA, __FILE__, __LINE__);
  library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&record_by_schema>());
}

void register_recorder() {
  using torch::Library;
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  // ATen's composite kernels take precedence over a backend fallback, so each op needs its own registration.
  for (const char* space : {"aten", "lazuli"}) {
    auto& library = *new Library(Library::IMPL, space, c10::DispatchKey::XLA, __FILE__, __LINE__);
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      std::optional<c10::OperatorHandle> handle =
          name.getNamespace() == space ? dispatcher.findSchema(name) : std::nullopt;
      if (!handle || handle->hasKernelForDispatchKey(c10::DispatchKey::XLA) || !is_recorded(*handle)) continue;
      library.impl(toString(name).c_str(), torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Recorder>()));
    }
  }
  auto& others = *new Library(Library::IMPL, "_", c10::DispatchKey::XLA, __FILE__, __LINE__);
  others.fallback(torch::CppFunction::makeFromBoxedFunction<&record_any>());
}

}  // namespace lazuli
