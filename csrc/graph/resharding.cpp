#include "graph/resharding.h"

#include <map>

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
  signature->resharding = resharding;
  return entry = signature;
}

}  // namespace

const hlo::Sharding* known_sharding(const DatumPtr& datum) {
  std::lock_guard lock(state_mutex());
  if (datum->buffer) return runtime::sharding_of(*datum->buffer);
  if (!datum->node) return nullptr;
  const std::optional<Resharding>& step = datum->node->signature->resharding;
  if (!step) return nullptr;
  return step->kind == Kind::ToLocal ? hlo::Sharding::manual() : step->sharding;
}

Type resharded_type(const Type& type, Resharding resharding) {
  if (resharding.kind == Kind::Constrain) return type;
  if (resharding.kind == Kind::ToLocal) return resharding.sharding->shard_type(type);
  Type whole = type;
  for (int64_t dim = 0; dim < type.rank(); ++dim) whole.shape[dim] *= resharding.sharding->ways(dim);
  return whole;
}

DatumPtr reshard(DatumPtr datum, const Type& type, Resharding resharding) {
  if (!runtime::partitioned()) return datum;
  bool constraining = resharding.kind == Kind::Constrain;
  if (constraining && (type.numel() == 0 || known_sharding(datum) == resharding.sharding)) return datum;
  std::unique_lock lock(state_mutex());
  runtime::BufferPtr buffer = datum->buffer;
  SignaturePtr signature = signature_for(type, resharding);
  lock.unlock();
  if (constraining && buffer && runtime::is_staged(*buffer))
    return make_datum(runtime::place(buffer, resharding.sharding));
  return record(std::move(signature), {std::move(datum)})[0];
}

}  // namespace lazuli::graph
