#include "stablehlo/sharding.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "stablehlo/movement.h"

namespace lazuli::hlo {
namespace {

struct InternTable {
  std::mutex mutex;
  std::map<std::string, Mesh, std::less<>> meshes;
  std::map<std::pair<const Mesh*, std::vector<Ints>>, Sharding> shardings;
};

InternTable& interned() {
  static auto* instance = new InternTable;
  return *instance;
}

Ints prime_factors(int64_t number) {
  Ints factors;
  for (int64_t factor = 2; number > 1; ++factor) {
    for (; number % factor == 0; number /= factor) factors.push_back(factor);
  }
  return factors;
}

std::string numbers(const Ints& values, std::string_view separator) {
  return join(values, [](int64_t value) { return std::to_string(value); }, separator);
}

}  // namespace

const Mesh* Mesh::of(const Ints& shape, const Ints& devices) {
  Ints sizes;
  for (int64_t size : shape) sizes = concat(sizes, prime_factors(size));
  // The symbol encodes the whole mesh, so that every process prints the same module.
  std::string symbol = "@mesh_" + numbers(sizes, "x");
  if (!std::ranges::is_sorted(devices)) symbol += "_on_" + numbers(devices, "_");
  std::lock_guard lock(interned().mutex);
  return &interned().meshes.try_emplace(symbol, Mesh{sizes, devices, symbol}).first->second;
}

const Mesh* Mesh::empty() {
  static const auto* instance = new Mesh{{}, {}, "@empty_mesh"};
  return instance;
}

std::string Mesh::declaration() const {
  auto axis = [&](int64_t i) { return str("\"a", i, "\"=", sizes[i]); };
  return str("sdy.mesh ", symbol, " = <[", join(range(0, std::ssize(sizes)), axis), ']',
             std::ranges::is_sorted(devices) ? "" : ", device_ids=" + list(devices), '>');
}

const Sharding* Sharding::of(const Mesh* mesh, const std::vector<Ints>& dims) {
  std::lock_guard lock(interned().mutex);
  return &interned().shardings.try_emplace({mesh, dims}, Sharding(mesh, dims)).first->second;
}

const Sharding* Sharding::of(const Ints& mesh_shape, const Ints& devices, const std::vector<Ints>& dims) {
  Ints firsts{0};
  for (int64_t size : mesh_shape) firsts.push_back(firsts.back() + std::ssize(prime_factors(size)));
  std::vector<Ints> factored(dims.size());
  for (size_t dim = 0; dim < dims.size(); ++dim) {
    for (int64_t axis : dims[dim]) factored[dim] = concat(factored[dim], range(firsts.at(axis), firsts.at(axis + 1)));
  }
  return of(Mesh::of(mesh_shape, devices), factored);
}

const Sharding* Sharding::unmarked() {
  static const auto* instance = new Sharding(nullptr, {});
  return instance;
}

const Sharding* Sharding::manual() {
  static const auto* instance = new Sharding(nullptr, {});
  return instance;
}

const Sharding* Sharding::parse(std::string_view attribute) {
  size_t at = attribute.find('@');
  if (at == std::string_view::npos || attribute.find('"') == std::string_view::npos) return unmarked();
  size_t comma = attribute.find(',', at);
  std::vector<Ints> dims;
  for (size_t i = comma; attribute.at(i) != ']'; ++i) {
    if (attribute[i] == '{') dims.emplace_back();
    if (attribute[i] == 'a') dims.back().push_back(std::stoi(std::string(attribute.substr(i + 1))));
  }
  std::unique_lock lock(interned().mutex);
  const Mesh* mesh = &interned().meshes.at(std::string(attribute.substr(at, comma - at)));
  lock.unlock();
  return of(mesh, dims);
}

const Ints& Sharding::axes(int64_t dim) const {
  static const Ints kNone;
  return dim < std::ssize(dims_) ? dims_[dim] : kNone;
}

int64_t Sharding::ways(int64_t dim) const { return axes(dim).empty() ? 1 : product(pick(mesh_->sizes, axes(dim))); }

bool Sharding::is_split() const { return !std::ranges::all_of(dims_, &Ints::empty); }

Type Sharding::shard_type(Type whole) const {
  for (int64_t dim = 0; dim < whole.rank(); ++dim) whole.shape[dim] = (whole.shape[dim] + ways(dim) - 1) / ways(dim);
  return whole;
}

Type Sharding::padded_type(Type whole) const {
  Type padded = shard_type(std::move(whole));
  for (int64_t dim = 0; dim < padded.rank(); ++dim) padded.shape[dim] *= ways(dim);
  return padded;
}

Ints Sharding::parts(int64_t device) const {
  Ints coordinates(mesh_->sizes.size());
  int64_t position = std::ranges::find(mesh_->devices, device) - mesh_->devices.begin();
  for (int64_t axis = std::ssize(coordinates) - 1; axis >= 0; --axis) {
    coordinates[axis] = position % mesh_->sizes[axis];
    position /= mesh_->sizes[axis];
  }
  Ints found(dims_.size());
  for (size_t dim = 0; dim < dims_.size(); ++dim) {
    for (int64_t axis : dims_[dim]) found[dim] = found[dim] * mesh_->sizes[axis] + coordinates[axis];
  }
  return found;
}

Tile Sharding::tile(const Type& whole, int64_t device) const {
  Tile tile{is_split() ? parts(device) : Ints(whole.rank()), shard_type(whole).shape};
  for (int64_t dim = 0; dim < whole.rank(); ++dim) {
    tile.starts[dim] = std::min(tile.starts[dim] * tile.sizes[dim], whole.shape[dim]);
    tile.sizes[dim] = std::min(tile.sizes[dim], whole.shape[dim] - tile.starts[dim]);
  }
  return tile;
}

std::string Sharding::sdy(int64_t rank) const {
  auto names = [&](int64_t dim) { return axis_names(axes(dim)); };
  return str('<', (mesh_ != nullptr ? mesh_ : Mesh::empty())->symbol, ", [", join(range(0, rank), names), "]>");
}

std::string Sharding::hlo() const {
  if (mesh_ == nullptr) return this == manual() ? "{manual}" : "";
  if (!is_split()) return "{replicated}";
  Ints grid = map_vector(range(0, std::ssize(dims_)), [&](int64_t dim) { return ways(dim); });
  int64_t copies = std::ssize(mesh_->devices) / product(grid);
  if (copies > 1) grid.push_back(copies);
  std::multimap<Ints, int64_t> by_part;
  for (int64_t device = 0; device < std::ssize(mesh_->devices); ++device) by_part.emplace(parts(device), device);
  std::string order = join(by_part, [](auto& entry) { return str(entry.second); }, ",");
  return str("{devices=[", numbers(grid, ","), ']', order, copies > 1 ? " last_tile_dim_replicate}" : "}");
}

std::string axis_names(const Ints& axes) {
  return '{' + join(axes, [](int64_t axis) { return str("\"a", axis, '"'); }) + '}';
}

}  // namespace lazuli::hlo
