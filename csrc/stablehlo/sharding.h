// Device meshes and shardings for SPMD. Both are interned and never freed, so they compare by address. A device is
// identified by its global ordinal: its position among the devices of all processes.
#pragma once

#include "stablehlo/type.h"

namespace lazuli::hlo {

/// A device mesh in canonical form: each axis has a prime size. Users' meshes of shapes (4,), (4, 1) and (2, 2) are
/// then one mesh, which matters because Shardy does not propagate shardings between meshes.
struct Mesh {
  /// `devices` is in row-major order. Each axis of `shape` becomes as many as it has prime factors.
  static const Mesh* of(const Ints& shape, const Ints& devices);
  /// It has no axes, so Shardy treats it as compatible with any other.
  static const Mesh* empty();
  /// Its `sdy.mesh` op.
  std::string declaration() const;

  Ints sizes, devices;
  std::string symbol;
};

/// The part of a tensor that one device holds.
struct Tile {
  Ints starts, sizes;
};

/// With uneven sharding, all shards have the size of the first, and the last ones are padded.
class Sharding {
 public:
  /// `dims` has the axes of `mesh` that split each dimension, outermost first.
  static const Sharding* of(const Mesh* mesh, const std::vector<Ints>& dims);
  /// The same, with axes numbered as in the user's `mesh_shape`, before it is factored.
  static const Sharding* of(const Ints& mesh_shape, const Ints& devices, const std::vector<Ints>& dims);
  /// Replicated by default: nobody has annotated the tensor.
  static const Sharding* unmarked();
  /// Manual sharding: each device has its own value, which the program treats as the whole tensor.
  static const Sharding* manual();
  /// From the text of an `sdy.sharding` attribute; `unmarked` if that splits nothing.
  static const Sharding* parse(std::string_view attribute);

  /// Null for `unmarked` and `manual`.
  const Mesh* mesh() const { return mesh_; }
  const Ints& axes(int64_t dim) const;
  /// The number of shards along a dimension.
  int64_t ways(int64_t dim) const;
  bool is_split() const;
  /// Whether the devices' values may differ.
  bool varies() const { return is_split() || this == manual(); }

  Type shard_type(Type whole) const;
  Type padded_type(Type whole) const;
  Tile tile(const Type& whole, int64_t device) const;

  /// `<@mesh, [{"a0"}, {}]>`
  std::string sdy(int64_t rank) const;
  /// `{devices=[2,1]0,1}`; empty for `unmarked`.
  std::string hlo() const;

 private:
  Sharding(const Mesh* mesh, std::vector<Ints> dims) : mesh_(mesh), dims_(std::move(dims)) {}
  /// For each dimension, the index of the shard that a device holds.
  Ints parts(int64_t device) const;

  const Mesh* mesh_;
  std::vector<Ints> dims_;
};

using Shardings = std::vector<const Sharding*>;

/// `{"a0", "a1"}`
std::string axis_names(const Ints& axes);

}  // namespace lazuli::hlo
