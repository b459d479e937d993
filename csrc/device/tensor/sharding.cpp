#include "device/tensor/sharding.h"

#include <ATen/ops/empty.h>

#include "graph/exec/executor.h"
#include "graph/spmd/resharding.h"

namespace lazuli {
namespace {

using graph::Resharding;
using hlo::Sharding;

runtime::BufferPtr computed_buffer(const at::Tensor& tensor) {
  ArrayPtr array = read(tensor);
  return graph::buffers_of({&array, 1})[0];
}

}  // namespace

const Sharding* sharding_of(const at::Tensor& tensor) {
  const Sharding* known = graph::known_sharding(read(tensor));
  return known != nullptr ? known : Sharding::unmarked();
}

void mark_sharding(const at::Tensor& tensor, const Sharding* sharding) {
  ArrayPtr before = read(tensor);
  ArrayPtr after = graph::reshard(before, geometry_of(tensor).type, {Resharding::Kind::Constrain, sharding});
  if (after != before) write(tensor, std::move(after), KeepSharding::No);
}

at::Tensor resharded(const at::Tensor& tensor, Resharding resharding) {
  hlo::Type type = geometry_of(tensor).type;
  return make_tensor(graph::reshard(read(tensor), type, resharding), graph::resharded_type(type, resharding));
}

const Sharding* computed_sharding(const at::Tensor& tensor) { return runtime::sharding_of(*computed_buffer(tensor)); }

at::Tensor download_shard(const at::Tensor& tensor, size_t n) {
  runtime::BufferPtr buffer = computed_buffer(tensor);
  hlo::Tile tile = runtime::sharding_of(*buffer)->tile(geometry_of(tensor).type, runtime::devices().local.at(n));
  at::Tensor shard = at::empty(tile.sizes, at::TensorOptions(tensor.dtype()).device(at::kCPU));
  runtime::download_shard(*buffer, n, shard.mutable_data_ptr());
  return shard;
}

at::Tensor from_shards(const std::vector<at::Tensor>& shards, c10::IntArrayRef sizes, const Sharding* sharding) {
  hlo::Ints devices = runtime::devices().local;
  if (!runtime::partitioned()) devices.resize(1);
  TORCH_CHECK_VALUE(shards.size() == devices.size(), "expected a shard for each of this process's ", devices.size(),
                    " devices, but got ", shards.size());
  hlo::Type type{dtype_of(shards[0].scalar_type()), sizes.vec()};
  std::vector<at::Tensor> dense;
  std::vector<const void*> data;
  for (size_t n = 0; n < shards.size(); ++n) {
    hlo::Ints wanted = sharding->tile(type, devices[n]).sizes;
    TORCH_CHECK_VALUE(shards[n].is_cpu() && shards[n].sizes() == wanted && shards[n].dtype() == shards[0].dtype(),
                      "expected the shard of device ", devices[n], " to be a CPU tensor of size ", hlo::list(wanted),
                      " and dtype ", shards[0].dtype(), ", but got ", shards[n].toString(), shards[n].sizes());
    data.push_back(dense.emplace_back(shards[n].resolve_conj().resolve_neg().contiguous()).const_data_ptr());
  }
  runtime::BufferPtr buffer =
      runtime::partitioned() ? runtime::upload_shards(type, sharding, data) : runtime::upload(type, data[0]);
  return make_tensor(graph::make_array(std::move(buffer)), type);
}

}  // namespace lazuli
