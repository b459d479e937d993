// Views of ATen tensors as a Matrix. In `accepts`, the `request_` functions ask for the memory layouts that the views
// need; in `run`, the matching `as_` view then always exists.
#pragma once

#include <algorithm>
#include <numeric>
#include <optional>

#include "kernels/api/kernel.h"
#include "kernels/cpu/simd/matrix.h"

namespace lazuli::kernels {

using Dims = c10::SmallVector<int64_t, 8>;

inline Dims dim_range(int64_t first, int64_t end) {
  Dims dims(end - first);
  std::iota(dims.begin(), dims.end(), first);
  return dims;
}

inline Dims joined(Dims outer, const Dims& inner) {
  outer.append(inner);
  return outer;
}

/// Whether these tensors, where present, have elements, and of a type that a Matrix can hold.
inline bool are_matrix_types(std::initializer_list<at::Tensor> tensors) {
  return std::ranges::all_of(tensors, [](const at::Tensor& tensor) {
    if (!tensor.defined()) return true;
    return tensor.numel() > 0 && (tensor.scalar_type() == at::kFloat || tensor.scalar_type() == at::kBFloat16);
  });
}

// Below these sizes XLA's own code is faster: it has no call overhead, and fuses with its neighbours.
inline constexpr int64_t kMinElements = 4096;
inline constexpr int64_t kMinColumns = 16;

/// For rows of this length, with so many elements in all.
inline bool are_worth_a_kernel(int64_t columns, int64_t elements, int64_t min_elements = kMinElements) {
  constexpr int64_t kLongRow = 256;  // Even one takes XLA several loops, each of which is slow to compile.
  return columns >= (elements < min_elements ? kLongRow : kMinColumns);
}

/// Whether these tensors, where present, have these sizes. An op may be called directly, with any shapes, so `accepts`
/// must check all that `run` relies on.
inline bool have_sizes(std::initializer_list<at::Tensor> tensors, at::IntArrayRef sizes) {
  return std::ranges::all_of(tensors, [&](const at::Tensor& t) { return !t.defined() || t.sizes() == sizes; });
}

inline bool have_numel(std::initializer_list<at::Tensor> tensors, int64_t count) {
  return std::ranges::all_of(tensors, [&](const at::Tensor& t) { return !t.defined() || t.numel() == count; });
}

/// The dimensions, outermost first, as one axis, if their strides allow it.
inline std::optional<Axis> collapse(const at::Tensor& tensor, const Dims& dims) {
  Axis axis{1, 1};
  for (const int64_t dim : dims) {
    if (tensor.size(dim) == 1) continue;
    if (axis.size > 1 && axis.stride != tensor.size(dim) * tensor.stride(dim)) return std::nullopt;
    axis = {axis.size * tensor.size(dim), tensor.stride(dim)};
  }
  return axis;
}

/// Absent if the tensor is undefined.
inline Matrix as_matrix(const at::Tensor& tensor, const Dims& row_dims, const Dims& col_dims) {
  if (!tensor.defined()) return {};
  const auto rows = collapse(tensor, row_dims);
  const auto cols = collapse(tensor, col_dims);
  TORCH_INTERNAL_ASSERT(rows && cols, "a kernel got strides ", tensor.strides(), " for sizes ", tensor.sizes());
  const at::ScalarType dtype = tensor.scalar_type();
  const Element element = dtype == at::kBFloat16 ? Element::kBFloat16
                          : dtype == at::kChar   ? Element::kInt8
                                                 : Element::kFloat;
  return {tensor.data_ptr(), element, *rows, *cols};
}

/// The last `inner` dimensions become the columns.
inline Matrix as_rows(const at::Tensor& tensor, int64_t inner = 1) {
  if (!tensor.defined()) return {};
  return as_matrix(tensor, dim_range(0, tensor.dim() - inner), dim_range(tensor.dim() - inner, tensor.dim()));
}

inline Matrix as_row(const at::Tensor& tensor) { return as_rows(tensor, tensor.dim()); }

inline void request_rows(KernelCall& call, std::initializer_list<std::string_view> operands, int64_t inner = 1) {
  for (const std::string_view name : operands) {
    const at::Tensor tensor = call.tensor(name);
    if (!tensor.defined()) continue;
    const int64_t split = tensor.dim() - inner;
    const bool viewable = collapse(tensor, dim_range(0, split)) && collapse(tensor, dim_range(split, tensor.dim()));
    if (!viewable) call.order_operand(name, dim_range(0, tensor.dim()));
  }
}

/// Requests that these operands and results, where present, be dense in the dimension order that `order(rank)` gives.
inline void request_layout(KernelCall& call, Dims (*order)(int64_t), std::initializer_list<std::string_view> operands,
                           std::initializer_list<size_t> results) {
  for (const std::string_view name : operands) {
    if (const at::Tensor tensor = call.tensor(name); tensor.defined()) call.order_operand(name, order(tensor.dim()));
  }
  for (const size_t index : results) {
    if (call.result(index).defined()) call.order_result(index, order(call.result(index).dim()));
  }
}

inline Dims row_major(int64_t rank) { return dim_range(0, rank); }

inline float number(const KernelCall& call, std::string_view name) {
  return static_cast<float>(call[name].toScalar().toDouble());
}

}  // namespace lazuli::kernels
