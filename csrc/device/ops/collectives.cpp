#include "device/ops/collectives.h"

#include <ATen/ops/zeros.h>

#include "device/ops/whole_op.h"
#include "graph/aten/clean_state.h"
#include "graph/exec/executor.h"
#include "stablehlo/movement.h"

namespace lazuli {
namespace {

using at::Tensor;
using c10::IntArrayRef;
using Results = std::tuple<Tensor, Tensor>;

// The latest collective's token, which keeps all the pending ones alive, and the ranks that their program runs on.
struct Chain {
  ArrayPtr token;
  hlo::Ints replicas;
};

// Guarded by the graph's state mutex.
Chain& chain() {
  static auto* instance = new Chain;
  return *instance;
}

Chain pending_chain() {
  std::lock_guard lock(graph::state_mutex());
  return chain().token && chain().token->node ? chain() : Chain();
}

Results results_of(IntArrayRef sizes, const Tensor& self) {
  return {meta_tensor(sizes, self.scalar_type()), meta_tensor({}, at::kBool)};
}

template <typename... Options>
Results same_size(const Tensor& self, const Tensor& /*token*/, IntArrayRef /*group*/, IntArrayRef /*replicas*/,
                  Options... /*options*/) {
  return results_of(self.sizes(), self);
}

Results stacked(const Tensor& self, const Tensor& /*token*/, IntArrayRef group, IntArrayRef /*replicas*/) {
  return results_of(hlo::concat({std::ssize(group)}, self.sizes().vec()), self);
}

Results one_row(const Tensor& self, const Tensor& /*token*/, IntArrayRef /*group*/, IntArrayRef /*replicas*/,
                std::string_view /*reduction*/) {
  return results_of(self.sizes().slice(1), self);
}

// What is gathered is stacked along a new first dimension, and what is scattered has a row for each rank.
TORCH_LIBRARY_FRAGMENT(lazuli, m) {
  auto define = [&](const char* name, const char* options, auto meta) {
    std::string schema =
        hlo::str(name, "(Tensor self, Tensor token, int[] group, int[] replicas", options, ") -> (Tensor, Tensor)");
    m.def(schema.c_str(), torch::dispatch(c10::kMeta, meta));
  };
  define("all_reduce", ", str reduction", same_size<std::string_view>);
  define("all_gather", "", stacked);
  define("reduce_scatter", ", str reduction", one_row);
  define("all_to_all", "", same_size<>);
  define("collective_permute", ", int[] pairs", same_size<IntArrayRef>);
}

}  // namespace

Tensor record_collective(const std::string& name, const Tensor& tensor, const hlo::Ints& group, int64_t world,
                         const std::vector<c10::IValue>& options) {
  TORCH_CHECK_NOT_IMPLEMENTED(!graph::ActiveScope::current(), name,
                              " cannot be part of a composite or of a captured graph, but is inside ",
                              graph::ActiveScope::current()->name);
  TORCH_CHECK(tensor.is_xla(), name, " expected a tensor on the xla device, but got one on ", tensor.device());
  // XLA divides a program's replicas into groups of one size. A group that does not fit has its program to itself.
  hlo::Ints replicas = world % std::ssize(group) == 0 ? hlo::range(0, world) : group;
  std::ranges::sort(replicas);
  if (pending_chain().replicas != replicas) launch_collectives("a collective among other processes");

  CleanState clean;
  ArrayPtr latest = pending_chain().token;
  Tensor token = latest ? make_tensor(std::move(latest), hlo::Type{hlo::DType::Bool, {}})
                        : at::zeros({}, tensor.options().dtype(at::kBool));
  Stack arguments{tensor, token, group, replicas};
  arguments.insert(arguments.end(), options.begin(), options.end());
  Tensors results = call_op(find_op(("lazuli::" + name).c_str()), std::move(arguments));
  Chain next{read(results[1]), replicas};
  std::lock_guard lock(graph::state_mutex());
  std::swap(chain(), next);
  return results[0];
}

void launch_collectives(std::string_view cause) {
  if (ArrayPtr token = pending_chain().token) graph::launch({&token, 1}, cause);
}

}  // namespace lazuli
