#include "graph/spmd/resharding.h"

#include <map>

#include "graph/ir/writes.h"

namespace lazuli::graph {
namespace {

using Kind = Resharding::Kind;

// Needs `state_mutex`.
SignaturePtr signature_for(const Type& type, Resharding resharding) {
  static auto& known = *new std::map<std::tuple<DType, hlo::Ints, Kind, const hlo::Sharding*>, SignaturePtr>;
  SignaturePtr& entry = known[{type.dtype, type.shape, resharding.kind, resharding.sharding}];
  if (entry) return entry;
  constexpr std::array kNames{"xla::mark_sharding", "xla::enable_manual_sharding", "xla::disable_manual_sharding",
                              "xla::enable_manual_sharding_backward"};
  auto signature = std::make_shared<Signature>();
  signature->op = kNames.at(static_cast<size_t>(resharding.kind));
  signature->arguments = {{"self", Argument::Kind::Tensor, {}, {0}},
                          {"sharding", Argument::Kind::Constant, resharding.sharding->hlo()}};
  signature->operands = {Geometry::contiguous(type)};
  signature->visible_operands = 1;
  signature->results = {Geometry::contiguous(resharded_type(type, resharding))};
  signature->definition = resharding;
  return entry = signature;
}

}  // namespace

const hlo::Sharding* known_sharding(const ArrayPtr& given) {
  std::lock_guard lock(state_mutex());
  const ArrayPtr& array = assigned_value(given);
  if (array->buffer) return runtime::sharding_of(*array->buffer);
  if (!array->node) return nullptr;
  const auto* resharding = array->node->signature->get<Resharding>();
  if (resharding == nullptr) return nullptr;
  return resharding->kind == Kind::ToLocal ? hlo::Sharding::manual() : resharding->sharding;
}

Type resharded_type(const Type& type, Resharding resharding) {
  if (resharding.kind == Kind::Constrain) return type;
  if (resharding.kind == Kind::ToLocal) return resharding.sharding->shard_type(type);
  Type whole = type;
  for (int64_t dim = 0; dim < type.rank(); ++dim) whole.shape[dim] *= resharding.sharding->ways(dim);
  return whole;
}

ArrayPtr reshard(ArrayPtr array, const Type& type, Resharding resharding) {
  if (!runtime::partitioned()) return array;
  bool constraining = resharding.kind == Kind::Constrain;
  if (constraining && (type.numel() == 0 || known_sharding(array) == resharding.sharding)) return array;
  std::unique_lock lock(state_mutex());
  runtime::BufferPtr buffer = array->buffer;
  SignaturePtr signature = signature_for(type, resharding);
  lock.unlock();
  if (constraining && buffer && runtime::is_staged(*buffer))
    return make_array(runtime::place(buffer, resharding.sharding));
  return record(std::move(signature), {std::move(array)})[0];
}

}  // namespace lazuli::graph
