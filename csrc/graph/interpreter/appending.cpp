// A `cat` that appends a little to a large array which dies there, as a growing cache of keys does at each token. The
// result is stored with that dimension outermost, and with room behind it, so the next one copies only what is new.
#include <ATen/ops/cat.h>

#include "graph/aten/aten_array.h"
#include "graph/interpreter/aten_op.h"
#include "runtime/cpu/arena.h"
#include "runtime/free_list.h"
#include "stablehlo/movement.h"

namespace lazuli::graph {
namespace {

Tensors append(const Signature& signature, Stack& arguments, const Tensors& operands) {
  const Type& type = signature.results[0]->type;
  int64_t given = arguments[1].toInt();
  arguments.clear();  // They refer to the operands too.
  const at::Tensor& old = operands[0];
  if (operands.size() != 2 || !old.is_cpu() || old.nbytes() <= runtime::kLargestListedArray ||
      operands[1].dtype() != old.dtype() || operands[1].dim() != old.dim() || 8 * operands[1].numel() > old.numel() ||
      !is_exclusive(old))
    return {at::cat(operands, given)};

  int64_t dim = c10::maybe_wrap_dim(given, old.dim());
  hlo::Ints order = hlo::concat({dim}, hlo::other_dims(old.dim(), {dim}));
  Geometry geometry = Geometry::ordered(type, order);
  auto bytes = static_cast<size_t>(type.bytes());
  c10::DataPtr memory =
      has_strides(old, geometry.strides) ? runtime::share_block(old.data_ptr(), bytes) : c10::DataPtr();
  bool is_in_place = memory.get() != nullptr;
  if (!is_in_place) memory = c10::GetAllocator(c10::kCPU)->allocate(bytes + bytes / 8);
  at::Tensor result =
      old.new_empty({0}).set_(c10::Storage({}, bytes, std::move(memory)), 0, type.shape, geometry.strides);
  if (!is_in_place) result.narrow(dim, 0, old.size(dim)).copy_(old);
  result.slice(dim, old.size(dim)).copy_(operands[1]);
  return {result};
}

[[maybe_unused]] const bool kAppends = register_override("aten::cat", {append});

}  // namespace
}  // namespace lazuli::graph
