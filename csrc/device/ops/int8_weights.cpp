// Products whose weight is int8, and stands for the same numbers in the input's dtype. A pass makes them.
#include <ATen/ops/linear.h>

#include "device/ops/whole_op.h"
#include "stablehlo/movement.h"

namespace lazuli {
namespace {

using at::Tensor;

Tensor int8_linear_meta(const Tensor& input, const Tensor& weight, const OptionalTensor& bias) {
  TORCH_CHECK(input.is_floating_point() && input.dim() > 0 && weight.dtype() == at::kChar && weight.dim() == 2 &&
                  input.size(-1) == weight.size(1) &&
                  (!is_present(bias) || bias->sizes() == weight.sizes().slice(0, 1)),
              "int8_weight_linear expected floats and an int8 matrix that fit, but got ", input.sizes(), " and ",
              weight.sizes());
  return meta_tensor(hlo::replace_at(input.sizes().vec(), input.dim() - 1, weight.size(0)), input.scalar_type());
}

Tensor int8_linear_on_cpu(const Tensor& input, const Tensor& weight, const OptionalTensor& bias) {
  return at::linear(input, weight.to(input.dtype()), bias);
}

template <auto kLinear>
Tensor as_mm(const Tensor& self, const Tensor& mat2) {
  return kLinear(self, mat2.t(), {});
}

TORCH_LIBRARY_FRAGMENT(lazuli, m) {
  m.def("int8_weight_linear(Tensor input, Tensor weight, Tensor? bias) -> Tensor",
        torch::dispatch(c10::kMeta, int8_linear_meta));
  m.def("int8_weight_mm(Tensor self, Tensor mat2) -> Tensor", torch::dispatch(c10::kMeta, as_mm<int8_linear_meta>));
  m.impl("int8_weight_linear", c10::kCPU, int8_linear_on_cpu);
  m.impl("int8_weight_mm", c10::kCPU, as_mm<int8_linear_on_cpu>);
}

}  // namespace
}  // namespace lazuli
