#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/ScopeExit.h>
#include <dlfcn.h>

#include "device/clean_state.h"
#include "device/kernel_adapter.h"
#include "device/recipe.h"
#include "runtime/host_call.h"

namespace lazuli {
namespace {

using Kind = graph::Argument::Kind;

at::Tensor without_data(const Geometry& geometry) {
  return at::detail::empty_strided_meta(geometry.type.shape, geometry.strides, scalar_type_of(geometry.type.dtype));
}

at::Tensor reordered(const at::Tensor& tensor, c10::IntArrayRef order) {
  return without_data(Geometry::ordered(geometry_of(tensor).type, order.vec()));
}

// OpenMP and MKL keep a thread count for each thread. They come with libtorch, where it has them.
void set_threads_here(int openmp, int mkl) {
  using Setter = void (*)(int);
  static void* const kTorch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  static const auto kSetOpenMp = reinterpret_cast<Setter>(dlsym(kTorch, "omp_set_num_threads"));
  static const auto kSetMkl = reinterpret_cast<Setter>(dlsym(kTorch, "MKL_Set_Num_Threads_Local"));
  if (kSetOpenMp != nullptr && openmp > 0) kSetOpenMp(openmp);
  if (kSetMkl != nullptr) kSetMkl(mkl);
}

void use_one_thread() {
  at::internal::lazy_init_num_threads();
  set_threads_here(1, 1);
}

void use_all_threads() {
  at::internal::lazy_init_num_threads();
  set_threads_here(runtime::thread_limit(), 0);
}

[[maybe_unused]] const bool kPrepared = (runtime::prepare_helper_threads_with(use_one_thread), true);

class Adapter final : public graph::Kernel {
 public:
  Adapter(TensorKernel kernel, Threads threads) : kernel_(std::move(kernel)), threads_(threads) {}

  std::optional<graph::Replacement> accept(const graph::Signature& signature,
                                           const std::vector<Geometry>& offered) const override {
    CleanState clean;
    const auto& recipe = static_cast<const Recipe&>(signature);
    KernelCall call = call_without_data(recipe, offered);
    if (!kernel_.accepts(call)) return std::nullopt;

    graph::Replacement plan{offered, {}};
    for (size_t i = 0; i < recipe.arguments.size(); ++i) {
      const graph::Argument& argument = recipe.arguments[i];
      if (argument.kind != Kind::Tensor || argument.operands[0] < 0 || !recipe.prototype[i].isNone()) continue;
      plan.operands[argument.operands[0]] = geometry_of(call.arguments()[i].toTensor());
    }
    for (const at::Tensor& result : call.results()) {
      plan.results.push_back(result.defined() ? std::optional(geometry_of(result)) : std::nullopt);
    }
    // The program that holds this function holds the recipe too.
    plan.function = [&recipe, plan, run = kernel_.run, threads = threads_](auto operands, auto results) {
      if (threads == Threads::OfAten) {
        CleanState clean;
        use_all_threads();
        return run(bind(recipe, plan, operands, results));
      }
      // Ours call no Python and record no gradients, so for them the dispatch keys are all of a clean state.
      c10::impl::ForceDispatchKeyGuard clean(c10::default_included_set,
                                             c10::default_excluded_set | c10::autograd_dispatch_keyset);
      int outer = at::get_num_threads();  // A small graph runs on the user's own thread.
      use_one_thread();
      auto restore = c10::make_scope_exit([&] { set_threads_here(outer, 0); });
      run(bind(recipe, plan, operands, results));
    };
    return plan;
  }

  std::string split(const graph::Signature& signature) const override {
    if (const auto* rule = std::get_if<std::string>(&kernel_.split)) return *rule;
    CleanState clean;
    return std::get<1>(kernel_.split)(call_without_data(static_cast<const Recipe&>(signature), signature.operands));
  }

 private:
  static KernelCall call_without_data(const Recipe& recipe, const std::vector<Geometry>& geometries) {
    std::vector<at::Tensor> operands;
    std::vector<at::Tensor> results;
    for (const Geometry& operand : geometries) operands.push_back(without_data(operand));
    for (const auto& result : recipe.results) results.push_back(result ? without_data(*result) : at::Tensor());
    return {*recipe.schema, arguments_around(recipe, operands), std::move(results)};
  }

  static KernelCall bind(const Recipe& recipe, const graph::Replacement& plan, std::span<void* const> operand_data,
                         std::span<void* const> result_data) {
    std::vector<at::Tensor> operands;
    std::vector<at::Tensor> results;
    for (size_t i = 0; i < operand_data.size(); ++i) operands.push_back(tensor_over(operand_data[i], plan.operands[i]));
    auto next = result_data.begin();
    for (const auto& result : plan.results) results.push_back(result ? tensor_over(*next++, *result) : at::Tensor());
    return {*recipe.schema, arguments_around(recipe, operands), std::move(results)};
  }

  TensorKernel kernel_;
  Threads threads_;
};

}  // namespace

at::Tensor tensor_over(void* data, const Geometry& geometry) {
  return at::for_blob(data, geometry.type.shape)
      .strides(geometry.strides)
      .options(scalar_type_of(geometry.type.dtype))
      .target_device(c10::Device(at::kCPU))
      .make_tensor();
}

Stack arguments_around(const Recipe& recipe, const std::vector<at::Tensor>& operands) {
  Stack stack = recipe.prototype;
  for (size_t i = 0; i < stack.size(); ++i) {
    const graph::Argument& argument = recipe.arguments[i];
    auto operand = [&](int position) { return position < 0 ? c10::IValue() : c10::IValue(operands[position]); };
    if (argument.kind == Kind::TensorList) {
      c10::impl::GenericList list(stack[i].toList().elementType());
      for (int position : argument.operands) list.push_back(operand(position));
      stack[i] = list;
    } else if (argument.kind == Kind::Tensor && stack[i].isNone()) {
      stack[i] = operand(argument.operands[0]);
    } else if (argument.kind != Kind::Constant && !operands[argument.operands[0]].is_meta()) {
      const at::Tensor& number = operands[argument.operands[0]];
      if (argument.kind == Kind::Number) {
        stack[i] = number.item();
      } else {
        at::Tensor scalar = number.to(stack[i].toTensor().scalar_type(), false, true);
        scalar.unsafeGetTensorImpl()->set_wrapped_number(
            stack[i].toTensor().unsafeGetTensorImpl()->is_wrapped_number());
        stack[i] = scalar;
      }
    }
  }
  return stack;
}

size_t KernelCall::position(std::string_view name) const {
  std::optional<int> index = schema_->argumentIndexWithName(name);
  TORCH_CHECK(index, schema_->name(), " has no argument named ", name);
  return *index;
}

at::Tensor KernelCall::tensor(std::string_view name) const {
  const c10::IValue& value = (*this)[name];
  return value.isNone() ? at::Tensor() : value.toTensor();
}

void KernelCall::order_operand(std::string_view name, c10::IntArrayRef order) {
  if (at::Tensor operand = tensor(name); operand.defined()) arguments_[position(name)] = reordered(operand, order);
}

void KernelCall::order_result(size_t index, c10::IntArrayRef order) {
  if (results_.at(index).defined()) results_[index] = reordered(results_[index], order);
}

std::shared_ptr<const graph::Kernel> adapt_kernel(TensorKernel kernel, Threads threads) {
  return std::make_shared<Adapter>(std::move(kernel), threads);
}

void deliver(const std::string& kernel, const std::vector<at::Tensor>& returned,
             const std::vector<at::Tensor>& results) {
  TORCH_CHECK(returned.size() == results.size(), kernel, " should return ", results.size(), " tensors, but returned ",
              returned.size());
  for (size_t i = 0; i < results.size(); ++i) {
    if (!results[i].defined()) continue;
    const at::Tensor& got = returned[i];
    TORCH_CHECK(got.defined() && got.is_cpu() && got.sizes() == results[i].sizes() && got.dtype() == results[i].dtype(),
                kernel, " should return a CPU tensor of dtype ", results[i].scalar_type(), " and shape ",
                results[i].sizes(), " as result ", i, ", but returned ",
                got.defined() ? c10::str("dtype ", got.scalar_type(), " and shape ", got.sizes(), " on ", got.device())
                              : "None");
    results[i].copy_(got);
  }
}

bool register_builtin_kernel(std::string name, TensorKernel kernel) {
  graph::change_settings([&](graph::Settings& settings) {
    settings.kernels.push_back({std::move(name), "CPU", adapt_kernel(std::move(kernel), Threads::OfXla), true});
  });
  return true;
}

}  // namespace lazuli
