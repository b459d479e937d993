#include "kernels/api/adapter.h"

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>

#include "graph/aten/aten_call.h"
#include "graph/aten/clean_state.h"
#include "runtime/cpu/host_call.h"
#include "runtime/free_list.h"

namespace lazuli {
namespace {

using Kind = graph::Argument::Kind;

at::Tensor reordered(const at::Tensor& tensor, c10::IntArrayRef order) {
  return meta_tensor(Geometry::ordered(geometry_of(tensor).type, order.vec()));
}

using Addresses = std::span<void* const>;

}  // namespace

/// A call whose tensors view memory at given addresses.
class BoundCall {
 public:
  BoundCall(const graph::Signature& signature, const graph::Replacement& replacement, Addresses operands,
            Addresses results)
      : call_(*signature.aten->schema, {}, {}) {
    c10::Device device = runtime::host_call_device();
    for (size_t i = 0; i < operands.size(); ++i)
      operands_.push_back(tensor_over(operands[i], replacement.operands[i], device));
    auto next = results.begin();
    for (const auto& result : replacement.results)
      call_.results_.push_back(result ? tensor_over(*next++, *result, device) : at::Tensor());
    call_.arguments_ = arguments_around(signature, operands_);
  }

  /// Points the same tensors at other memory on the CPU.
  void rebind(const graph::Signature& signature, Addresses operands, Addresses results) {
    auto point = [](const at::Tensor& tensor, void* data) { tensor.storage().set_data_ptr_noswap({data, at::kCPU}); };
    for (size_t i = 0; i < operands.size(); ++i) point(operands_[i], operands[i]);
    auto next = results.begin();
    for (const at::Tensor& result : call_.results_) {
      if (result.defined()) point(result, *next++);
    }
    update_numbers(signature, operands_, call_.arguments_);
  }

  const KernelCall& call() const { return call_; }

 private:
  Tensors operands_;
  KernelCall call_;
};

namespace {

// Making a small call's tensors takes as long as its kernel. A built-in kernel keeps none, so the next call reuses
// them.
class BuiltinCall {
 public:
  BuiltinCall(const graph::Signature& signature, graph::Replacement replacement, decltype(TensorKernel::run) run)
      : signature_(signature), replacement_(std::move(replacement)), run_(std::move(run)) {}
  ~BuiltinCall() { delete idle_.load(); }
  BuiltinCall(BuiltinCall&&) = delete;

  void operator()(Addresses operands, Addresses results) {
    if (!runtime::inside_host_call()) return run(operands, results);
    // Built-in kernels call no Python and record no gradients, so it is enough to reset the dispatch keys.
    c10::impl::ForceDispatchKeyGuard clean(c10::default_included_set,
                                           c10::default_excluded_set | c10::autograd_dispatch_keyset);
    int outer = at::get_num_threads();  // A small graph runs on the user's own thread.
    runtime::set_aten_threads(1, 1);
    auto restore = c10::make_scope_exit([&] { runtime::set_aten_threads(outer, 0); });
    run(operands, results);
  }

 private:
  void run(Addresses operands, Addresses results) {
    std::unique_ptr<BoundCall> bound(idle_.exchange(nullptr));  // Null at first, or while another thread has it.
    if (bound) {
      bound->rebind(signature_, operands, results);
    } else {
      bound = std::make_unique<BoundCall>(signature_, replacement_, operands, results);
    }
    run_(bound->call());
    // Tensors that are kept lie between arrays in the heap, and fragment it. Only small, frequent calls repay that.
    constexpr int64_t kFrequent = 64;
    if (is_small_ && ++calls_ > kFrequent) bound.reset(idle_.exchange(bound.release()));
  }

  const graph::Signature& signature_;
  graph::Replacement replacement_;
  decltype(TensorKernel::run) run_;
  bool is_small_ = std::ranges::all_of(replacement_.results, [](const std::optional<Geometry>& result) {
    return !result || static_cast<size_t>(result->type.bytes()) <= runtime::kLargestListedArray;
  });
  std::atomic<int64_t> calls_ = 0;
  std::atomic<BoundCall*> idle_ = nullptr;
};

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
    if (threads_ == Threads::OfAten) {
      replacement.may_throw = true;
      replacement.function = [&signature, replacement, run = kernel_.run](auto operands, auto results) {
        CleanState clean;
        if (runtime::inside_host_call()) runtime::set_aten_threads(runtime::thread_limit(), 0);
        run(BoundCall(signature, replacement, operands, results).call());
      };
    } else {
      replacement.function = [builtin = std::make_shared<BuiltinCall>(signature, replacement, kernel_.run)](
                                 auto operands, auto results) { (*builtin)(operands, results); };
    }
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
    KernelCall call(*signature.aten->schema, arguments_around(signature, operands), std::move(results));
    call.needs_result = signature.needs_result;
    return call;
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

bool register_interpreter_kernel(std::string_view schemas, TensorKernel kernel) {
  return graph::register_builtin_kernel(graph::kInterpreter, schemas, adapt_kernel(std::move(kernel), Threads::OfXla));
}

}  // namespace lazuli
