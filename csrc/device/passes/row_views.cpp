#include "device/passes/row_views.h"

#include "lowering/lowering.h"
#include "stablehlo/movement.h"

namespace lazuli {
namespace {

bool is_cast(const graph::Signature& signature) { return signature.op == "aten::_to_copy"; }

bool may_move_rows(const graph::Signature& signature) {
  return signature.operands.size() == 1 &&
         (signature.get<graph::View>() != nullptr || is_cast(signature) || signature.op == "aten::slice_backward");
}

// In the storage, the elements of a row are `step` apart, and the other dimensions lie inside or outside that one.
std::optional<Rows> view_rows(const Rows& rows, int64_t width, const Geometry& layout, const Geometry& view,
                              int64_t offset) {
  if (view.type.dtype != layout.type.dtype || view.negated) return std::nullopt;
  const int64_t step = layout.strides[rows.dim];
  const int64_t block = step * width;
  const int64_t new_width = rows.tensor.size(rows.dim);
  auto scaled = [&](int64_t distance) { return distance / block * step * new_width + distance % block; };
  std::optional<int64_t> dim;
  int64_t inside = offset % block;
  for (int64_t i = 0; i < view.type.rank(); ++i) {
    if (!dim && view.type.shape[i] == width && view.strides[i] == step) {
      dim = i;
    } else {
      inside += (view.type.shape[i] - 1) * (view.strides[i] % block);
    }
  }
  if (!dim || inside >= step) return std::nullopt;
  hlo::Ints strides = Geometry::ordered({layout.type.dtype, rows.tensor.sizes().vec()}, layout.order()).strides;
  at::Tensor storage = rows.tensor.new_empty_strided(rows.tensor.sizes(), strides).copy_(rows.tensor);
  return Rows{storage.as_strided(hlo::replace_at(view.type.shape, *dim, new_width),
                                 hlo::map_vector(view.strides, scaled), scaled(offset)),
              *dim};
}

// The rows that the slice left out are zero.
std::optional<Rows> unslice_rows(const Rows& rows, const graph::Signature& signature) {
  const hlo::Ints& shape = signature.results[0]->type.shape;
  if (shape[rows.dim] != signature.operands[0].type.shape[rows.dim]) return std::nullopt;
  if (shape == signature.operands[0].type.shape) return rows;
  Stack arguments = signature.aten->prototype;
  arguments[0] = rows.tensor;
  arguments[1] = hlo::replace_at(shape, rows.dim, rows.tensor.size(rows.dim));
  return Rows{call_op(signature.aten->op.value(), std::move(arguments))[0], rows.dim};
}

}  // namespace

RowViews::RowViews(const graph::Rewrite& rewrite, int end) : rewrite_(rewrite), values_{end} {
  for (auto maker = rewrite.producer(end); maker && may_move_rows(rewrite.signature(*maker));
       maker = rewrite.producer(values_[0])) {
    instructions_.insert(instructions_.begin(), *maker);
    values_.insert(values_.begin(), rewrite.graph().operands_of(rewrite.graph().instructions[*maker])[0]);
  }
}

bool RowViews::keeps_precision_of(hlo::DType dtype) const {
  return std::ranges::all_of(values_, [&](int id) {
    hlo::DType own = rewrite_.graph().type_of(id).dtype;
    return own == dtype || own == lowering::opmath_dtype(dtype);
  });
}

void RowViews::add_to(Key& key) const {
  key.add(std::ssize(instructions_));
  for (size_t i : instructions_)
    key.add({static_cast<int64_t>(rewrite_.signature(i).id), rewrite_.graph().instructions[i].offset});
}

std::optional<Rows> RowViews::operator()(Rows rows, int64_t width) const {
  std::optional<Rows> moved = std::move(rows);
  for (size_t i : instructions_) {
    const graph::Signature& signature = rewrite_.signature(i);
    if (!moved || is_cast(signature)) continue;
    const auto* view = signature.get<graph::View>();
    moved = view == nullptr
                ? unslice_rows(*moved, signature)
                : view_rows(*moved, width, signature.operands[0], *view, rewrite_.graph().instructions[i].offset);
  }
  return moved;
}

}  // namespace lazuli
