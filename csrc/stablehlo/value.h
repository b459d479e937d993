// An SSA value. It is valid only in its own function.
#pragma once

#include <memory>
#include <stdexcept>
#include <vector>

#include "stablehlo/type.h"

namespace lazuli::hlo {

/// Operands whose types do not fit an op.
struct TypeError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Transposition;

class Value {
 public:
  /// An undefined value, such as a gradient that the output mask leaves out.
  Value() = default;
  Value(int id, Type type) : id_(id), type_(std::move(type)) {}

  bool defined() const { return id_ >= 0; }
  int id() const { return id_; }
  const Type& type() const { return type_; }
  DType dtype() const { return type_.dtype; }
  const Ints& shape() const { return type_.shape; }
  int64_t rank() const { return type_.rank(); }
  int64_t numel() const { return type_.numel(); }
  /// A negative `dim` counts from the end.
  int64_t size(int64_t dim) const { return shape().at(dim < 0 ? dim + rank() : dim); }

  /// How it was made, if that lets transposes sink past the ops that use it. movement.h says why they do.
  std::shared_ptr<const Transposition> transposition;
  bool is_broadcast = false;

 private:
  int id_ = -1;
  Type type_;
};

struct Transposition {
  Value source;
  Ints permutation;
};

using Values = std::vector<Value>;
using Types = std::vector<Type>;

inline Types types_of(const Values& values) { return map_vector(values, &Value::type); }

}  // namespace lazuli::hlo
