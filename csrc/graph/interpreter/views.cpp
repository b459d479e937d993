#include "graph/interpreter/views.h"

#include <algorithm>

namespace lazuli::graph {
namespace {

at::Tensor over_same_memory(const at::Tensor& owner, const View& view, c10::IntArrayRef strides, int64_t offset) {
  at::Tensor tensor =
      recycled_tensor(owner.storage(), dispatch_key_of(owner.device()), scalar_type_of(view.type.dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(view.type.shape, strides, offset);
  tensor._set_conj(view.conjugated);
  tensor._set_neg(view.negated);
  return tensor;
}

// A run of a storage's dimensions that is evenly spaced both in its layout and in its value's memory.
struct Axis {
  int64_t size, stride_in_layout, stride_in_memory;
  int64_t reached = 0;  // The greatest index that the view has along it.
};

// Outermost first.
c10::SmallVector<Axis, 6> axes_of(const at::Tensor& storage, const Geometry& layout) {
  c10::SmallVector<Axis, 6> axes;
  for (int64_t dim : layout.order()) {
    Axis axis{storage.size(dim), layout.strides[dim], storage.stride(dim)};
    if (axis.size == 1) continue;
    if (!axes.empty() && axes.back().stride_in_memory == axis.size * axis.stride_in_memory) {
      axis.size *= axes.pop_back_val().size;
    }
    axes.push_back(axis);
  }
  return axes;
}

// Undefined unless each of the view's dimensions runs along one axis, and stays within it.
at::Tensor try_view(const at::Tensor& storage, const Geometry& layout, const View& view, int64_t offset) {
  int64_t start = storage.storage_offset();
  bool reinterprets = view.type.dtype != layout.type.dtype;
  if (has_strides(storage, layout.strides) && (!reinterprets || start == 0)) {
    return over_same_memory(storage, view, view.strides, start + offset);
  }
  if (reinterprets) return {};
  c10::SmallVector<Axis, 6> axes = axes_of(storage, layout);
  for (Axis& axis : axes) {
    axis.reached = offset / axis.stride_in_layout % axis.size;
    start += axis.reached * axis.stride_in_memory;
  }
  hlo::Ints strides = view.strides;
  for (size_t dim = 0; dim < strides.size(); ++dim) {
    if (view.type.shape[dim] == 1 || strides[dim] == 0) continue;
    auto* axis = std::ranges::find_if(axes, [&](const Axis& each) { return each.stride_in_layout <= strides[dim]; });
    if (axis == axes.end() || strides[dim] % axis->stride_in_layout != 0) return {};
    int64_t step = strides[dim] / axis->stride_in_layout;
    axis->reached += step * (view.type.shape[dim] - 1);
    if (axis->reached >= axis->size) return {};
    strides[dim] = step * axis->stride_in_memory;
  }
  return over_same_memory(storage, view, strides, start);
}

// Replaces `storage` by a copy in its own layout, which any view can express.
at::Tensor view_of_copy(const Signature& signature, at::Tensor& storage, int64_t offset) {
  storage = allocate(signature.operands[0], storage.device()).copy_(storage);
  return over_same_memory(storage, *signature.get<View>(), signature.get<View>()->strides, offset);
}

}  // namespace

bool is_same_view(const at::Tensor& view, const at::Tensor& other) {
  return view.defined() && view.const_data_ptr() == other.const_data_ptr() && has_strides(other, view.strides()) &&
         !view.is_conj() && !view.is_neg();
}

AtenArray read_view(const Signature& signature, AtenArray array, int64_t offset) {
  if (array.has_strides(signature.operands[0])) {
    if (std::optional<AtenArray> view = array.try_view(*signature.get<View>(), offset)) return std::move(*view);
  }
  at::Tensor storage = std::move(array).tensor();
  at::Tensor view = try_view(storage, signature.operands[0], *signature.get<View>(), offset);
  if (!view.defined()) view = view_of_copy(signature, storage, offset);
  return view.is_conj() || view.is_neg() ? view.clone() : view;
}

at::Tensor write_view(const Signature& signature, at::Tensor& storage, int64_t offset, at::Tensor update) {
  if (!is_exclusive(storage) &&
      is_same_view(try_view(storage, signature.operands[0], *signature.get<View>(), offset), update))
    return storage;
  at::Tensor view =
      is_exclusive(storage) ? try_view(storage, signature.operands[0], *signature.get<View>(), offset) : at::Tensor();
  if (!view.defined()) view = view_of_copy(signature, storage, offset);
  for (int64_t dim = 0; dim < view.dim(); ++dim) {  // `fill_` may write to an expanded tensor, which `copy_` refuses.
    if (view.stride(dim) != 0 || view.size(dim) == 1) continue;
    view = view.narrow(dim, -1, 1);
    update = update.narrow(dim, -1, 1);
  }
  view.copy_(update);
  return storage;
}

}  // namespace lazuli::graph
