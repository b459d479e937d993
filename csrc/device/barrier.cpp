// An identity that XLA does not optimize across.
#include "device/whole_op.h"

namespace lazuli {
namespace {

Tensors barrier_meta(at::TensorList tensors) {
  Tensors results;
  for (const at::Tensor& tensor : tensors) results.push_back(meta_like(tensor));
  return results;
}

TORCH_LIBRARY_FRAGMENT(lazuli, m) {
  m.def("optimization_barrier(Tensor[] tensors) -> Tensor[]", torch::dispatch(c10::kMeta, barrier_meta));
}

}  // namespace
}  // namespace lazuli
