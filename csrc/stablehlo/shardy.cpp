#include "stablehlo/shardy.h"

#include <algorithm>

#include "stablehlo/elementwise.h"
#include "stablehlo/movement.h"
#include "stablehlo/reduce.h"

namespace lazuli::hlo {
namespace {

std::string spell_sharding(const Sharding* sharding, int64_t rank) {
  Function::current().declare(sharding->is_split() ? sharding->mesh() : Mesh::empty());
  return (sharding->is_split() ? sharding : Sharding::unmarked())->sdy(rank);
}

// The same axes on `mesh`, after those of any new leading dimensions.
const Sharding* on_mesh(const Mesh* mesh, const Sharding* sharding, int64_t rank, std::vector<Ints> dims = {}) {
  for (int64_t dim = 0; dim < rank; ++dim) dims.push_back(sharding->axes(dim));
  return Sharding::of(mesh, dims);
}

}  // namespace

std::string sharding_attribute(const Sharding* sharding, int64_t rank) {
  return "sdy.sharding = #sdy.sharding" + spell_sharding(sharding, rank);
}

Value constrain(const Value& x, const Sharding* sharding) {
  return emit("sdy.sharding_constraint", {x}, x.type(),
              "sharding = #sdy.sharding" + spell_sharding(sharding, x.rank()));
}

Value replicate_dims(const Value& x, const Ints& dims) {
  if (!target().partitioned || dims.empty()) return x;
  Function::current().declare(Mesh::empty());
  auto dimension = [&](int64_t dim) { return std::ranges::count(dims, dim) != 0 ? "{}" : "{?}"; };
  return emit(
      "sdy.sharding_constraint", {x}, x.type(),
      str("sharding = #sdy.sharding<", Mesh::empty()->symbol, ", [", join(range(0, x.rank()), dimension), "]>"));
}

Value without_padding(const Value& stored, const Type& type, const Sharding* sharding) {
  if (stored.type() == type) return stored;
  return constrain(slice(stored, Ints(type.rank(), 0), type.shape, Ints(type.rank(), 1)), sharding);
}

Value with_padding(const Value& x, const Sharding* sharding) {
  Ints extra = sharding->padded_type(x.type()).shape;
  if (extra == x.shape()) return x;
  for (int64_t dim = 0; dim < x.rank(); ++dim) extra[dim] -= x.size(dim);
  return pad(x, constant(x.dtype(), 0), Ints(x.rank(), 0), extra);
}

// Partial sums are returned along a new sharded dimension and reduced outside, so that the partitioner chooses the
// collective (all-reduce or reduce-scatter).
Values manual_computation(const Mesh* mesh, const Values& operands, const Shardings& shardings,
                          const Types& local_results, const std::vector<ResultSharding>& assemblies,
                          const std::function<Values(const Values&)>& body) {
  Types arguments;
  Types results;
  std::vector<std::string> inward;
  std::vector<std::string> outward;
  for (size_t i = 0; i < operands.size(); ++i) {
    arguments.push_back(shardings[i]->shard_type(operands[i].type()));
    inward.push_back(on_mesh(mesh, shardings[i], operands[i].rank())->sdy(operands[i].rank()));
  }
  for (size_t i = 0; i < local_results.size(); ++i) {
    Type& type = results.emplace_back(local_results[i]);
    std::vector<Ints> leading(assemblies[i].summed.empty() ? 0 : 1, assemblies[i].summed);
    const Sharding* sharding = on_mesh(mesh, assemblies[i].sharding, type.rank(), leading);
    type.shape = concat(Ints(leading.size(), 1), type.shape);
    for (int64_t dim = 0; dim < type.rank(); ++dim) type.shape[dim] *= sharding->ways(dim);
    outward.push_back(sharding->sdy(type.rank()));
  }
  auto with_terms = [&](const Values& shards) {
    Override on_one_device(target().partitioned, false);
    Values made = body(shards);
    for (size_t i = 0; i < made.size(); ++i) {
      if (!assemblies[i].summed.empty()) made[i] = unsqueeze(made[i], 0);
    }
    return made;
  };
  Function::current().declare(mesh);
  Values values = Function::current().emit(
      "sdy.manual_computation", operands, results,
      str("in_shardings = #sdy.sharding_per_value<[", join(inward, std::identity()),
          "]>, out_shardings = #sdy.sharding_per_value<[", join(outward, std::identity()),
          "]>, manual_axes = #sdy<manual_axes", axis_names(range(0, std::ssize(mesh->sizes))), '>'),
      {{arguments, with_terms, "sdy.return"}});
  for (size_t i = 0; i < values.size(); ++i) {
    if (assemblies[i].summed.empty()) continue;
    DType dtype = values[i].dtype();
    values[i] = convert(sum(convert(values[i], is_low_precision(dtype) ? DType::F32 : dtype), {0}), dtype);
  }
  return values;
}

}  // namespace lazuli::hlo
