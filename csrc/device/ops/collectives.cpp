#include "device/ops/collectives.h"

#include <ATen/ops/zeros.h>
#include <c10/util/Synchronized.h>

#include <set>

#include "config/callbacks.h"
#include "device/ops/whole_op.h"
#include "graph/aten/clean_state.h"
#include "graph/exec/executor.h"
#include "stablehlo/movement.h"

namespace lazuli {
namespace {

using at::Tensor;
using c10::IntArrayRef;

template <typename... Options>
Tensor same_size(const Tensor& self, IntArrayRef /*group*/, IntArrayRef /*replicas*/, Options... /*options*/) {
  return meta_tensor(self.sizes(), self.scalar_type());
}

Tensor stacked(const Tensor& self, IntArrayRef group, IntArrayRef /*replicas*/) {
  return meta_tensor(hlo::concat({std::ssize(group)}, self.sizes().vec()), self.scalar_type());
}

Tensor one_row(const Tensor& self, IntArrayRef /*group*/, IntArrayRef /*replicas*/, std::string_view /*reduction*/) {
  return meta_tensor(self.sizes().slice(1), self.scalar_type());
}

// What is gathered is stacked along a new first dimension, and what is scattered has a row for each rank.
TORCH_LIBRARY_FRAGMENT(lazuli, m) {
  auto define = [&](const char* name, const char* options, auto meta) {
    std::string schema = hlo::str(name, "(Tensor self, int[] group, int[] replicas", options, ") -> Tensor");
    m.def(schema.c_str(), torch::dispatch(c10::kMeta, meta));
  };
  define("all_reduce", ", str reduction", same_size<std::string_view>);
  define("all_gather", "", stacked);
  define("reduce_scatter", ", str reduction", one_row);
  define("all_to_all", "", same_size<>);
  define("collective_permute", ", int[] pairs", same_size<IntArrayRef>);
}

// XLA connects a group at its first collective, and gives up for good if a member is 30 seconds late.
void connect(const hlo::Ints& group, const hlo::Ints& replicas) {
  static auto& connected = *new c10::Synchronized<std::set<hlo::Ints>>;
  if (connected.withLock([&](auto& groups) { return groups.contains(group); })) return;
  graph::ActiveScope outside(nullptr);
  graph::launch_collectives("a group's first collective");
  callbacks().meet_group(group);
  call_op(find_op("lazuli::all_reduce"), {at::zeros({}, at::kXLA), group, replicas, "sum"})[0].item();
  connected.withLock([&](auto& groups) { groups.insert(group); });
}

}  // namespace

Tensor record_collective(const std::string& name, const Tensor& tensor, const hlo::Ints& group, int64_t world,
                         const std::vector<c10::IValue>& options) {
  TORCH_CHECK(tensor.is_xla(), name, " expected a tensor on the xla device, but got one on ", tensor.device());
  // XLA divides a program's replicas into groups of one size. A group that does not fit has its program to itself.
  bool divides = world % std::ssize(group) == 0;
  const graph::ScopePtr& scope = graph::ActiveScope::current();
  TORCH_CHECK_NOT_IMPLEMENTED(!scope || scope->writes == graph::Scope::Writes::Anything, name,
                              " cannot be part of a composite, a branch or a loop, but is inside ", scope->name);
  TORCH_CHECK_NOT_IMPLEMENTED(!scope || divides, name, " in a replayed step expected a group whose size divides ",
                              world, ", but got one of ", group.size());
  hlo::Ints replicas = divides ? hlo::range(0, world) : group;
  std::ranges::sort(replicas);

  CleanState clean;
  connect(group, replicas);
  Stack arguments{tensor, group, replicas};
  arguments.insert(arguments.end(), options.begin(), options.end());
  if (!divides) graph::launch_collectives("a collective among other processes");
  Tensor result = call_op(find_op(("lazuli::" + name).c_str()), std::move(arguments))[0];
  if (!divides) graph::launch_collectives("a collective among some of the processes");
  return result;
}

}  // namespace lazuli
