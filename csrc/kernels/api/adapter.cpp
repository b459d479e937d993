#include "kernels/api/adapter.h"

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>

#include "graph/aten/aten_call.h"
#include "graph/aten/clean_state.h"
#include "runtime/cpu/host_call.h"

namespace lazuli {
namespace {

using Kind = graph::Argument::Kind;

at::Tensor reordered(const at::Tensor& tensor, c10::IntArrayRef order) {
  return meta_tensor(Geometry::ordered(geometry_of(tensor).type, order.vec()));
}

class Adapter final : public graph::Kernel {
 public:
  Adapter(TensorKernel kernel, Threads threads) : kernel_(std::move(kernel)), threads_(threads) {}

  std::optional<graph::Replacement> accept(const graph::Signature& signature,
                                           const std::vector<Geometry>& offered) const override {
    CleanState clean;
    KernelCall call = meta_call(signature, offered);
    if (!kernel_.accepts(call)) return std::nullopt;

    graph::Replacement replacement{offered, {}};
    for (size_t i = 0; i < signature.arguments.size(); ++i) {
      const graph::Argument& argument = signature.arguments[i];
      if (argument.kind != Kind::Tensor || argument.operands[0] < 0 || !signature.aten->prototype[i].isNone()) continue;
      replacement.operands[argument.operands[0]] = geometry_of(call.arguments()[i].toTensor());
    }
    for (const at::Tensor& result : call.results()) {
      replacement.results.push_back(result.defined() ? std::optional(geometry_of(result)) : std::nullopt);
    }
    // Whatever holds this function holds the signature too.
    replacement.function = [&signature, replacement, run = kernel_.run, threads = threads_](auto operands,
                                                                                            auto results) {
      if (threads == Threads::OfAten) {
        CleanState clean;
        if (runtime::inside_host_call()) runtime::set_aten_threads(runtime::thread_limit(), 0);
        return run(bind(signature, replacement, operands, results));
      }
      if (!runtime::inside_host_call()) return run(bind(signature, replacement, operands, results));
      // Built-in kernels call no Python and record no gradients, so it is enough to reset the dispatch keys.
      c10::impl::ForceDispatchKeyGuard clean(c10::default_included_set,
                                             c10::default_excluded_set | c10::autograd_dispatch_keyset);
      int outer = at::get_num_threads();  // A small graph runs on the user's own thread.
      runtime::set_aten_threads(1, 1);
      auto restore = c10::make_scope_exit([&] { runtime::set_aten_threads(outer, 0); });
      run(bind(signature, replacement, operands, results));
    };
    return replacement;
  }

  std::string split(const graph::Signature& signature) const override {
    if (const auto* rule = std::get_if<std::string>(&kernel_.split)) return *rule;
    CleanState clean;
    return std::get<1>(kernel_.split)(meta_call(signature, signature.operands));
  }

 private:
  static KernelCall meta_call(const graph::Signature& signature, const std::vector<Geometry>& geometries) {
    Tensors operands;
    Tensors results;
    for (const Geometry& operand : geometries) operands.push_back(meta_tensor(operand));
    for (const auto& result : signature.results) results.push_back(result ? meta_tensor(*result) : at::Tensor());
    return {*signature.aten->schema, arguments_around(signature, operands), std::move(results)};
  }

  static KernelCall bind(const graph::Signature& signature, const graph::Replacement& replacement,
                         std::span<void* const> operand_data, std::span<void* const> result_data) {
    Tensors operands;
    Tensors results;
    c10::Device device = runtime::host_call_device();
    for (size_t i = 0; i < operand_data.size(); ++i)
      operands.push_back(tensor_over(operand_data[i], replacement.operands[i], device));
    auto next = result_data.begin();
    for (const auto& result : replacement.results)
      results.push_back(result ? tensor_over(*next++, *result, device) : at::Tensor());
    return {*signature.aten->schema, arguments_around(signature, operands), std::move(results)};
  }

  TensorKernel kernel_;
  Threads threads_;
};

}  // namespace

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

bool register_builtin_kernel(std::string_view schemas, TensorKernel kernel) {
  return graph::register_builtin_kernel("CPU", schemas, adapt_kernel(std::move(kernel), Threads::OfXla));
}

}  // namespace lazuli
