// RMS norm, forward and backward, as XLA FFI handlers. docs/tutorial.md builds and uses them.
//
// A handler's arguments are the composite's operands, dense and row-major, then its attributes by name.
#include <xla/ffi/api/ffi.h>

#include <algorithm>
#include <cmath>
#include <span>

namespace {

namespace ffi = xla::ffi;
using Input = ffi::Buffer<ffi::F32>;
using Output = ffi::ResultBuffer<ffi::F32>;

float inverse_rms(std::span<const float> row, double epsilon) {
  double squares = 0;
  for (float value : row) squares += value * value;
  return static_cast<float>(1 / std::sqrt(squares / static_cast<double>(row.size()) + epsilon));
}

ffi::Error forward(Input x, Input weight, double epsilon, Output y) {
  size_t width = weight.element_count();
  for (size_t start = 0; start < x.element_count(); start += width) {
    std::span<const float> row(x.typed_data() + start, width);
    float scale = inverse_rms(row, epsilon);
    for (size_t i = 0; i < width; ++i) y->typed_data()[start + i] = row[i] * scale * weight.typed_data()[i];
  }
  return ffi::Error::Success();
}

// The gradient of the result comes first, then the forward operands. It returns a gradient for each of those.
ffi::Error backward(Input grad, Input x, Input weight, double epsilon, Output grad_x, Output grad_weight) {
  size_t width = weight.element_count();
  const float* w = weight.typed_data();
  std::fill_n(grad_weight->typed_data(), width, 0.0F);
  for (size_t start = 0; start < x.element_count(); start += width) {
    std::span<const float> row(x.typed_data() + start, width);
    const float* g = grad.typed_data() + start;
    float scale = inverse_rms(row, epsilon);
    float along_row = 0;
    for (size_t i = 0; i < width; ++i) along_row += g[i] * w[i] * row[i];
    along_row *= scale * scale / static_cast<float>(width);
    for (size_t i = 0; i < width; ++i) {
      grad_x->typed_data()[start + i] = scale * (g[i] * w[i] - row[i] * along_row);
      grad_weight->typed_data()[i] += g[i] * row[i] * scale;
    }
  }
  return ffi::Error::Success();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(RmsNorm, forward,
                              ffi::Ffi::Bind().Arg<Input>().Arg<Input>().Attr<double>("variance_epsilon").Ret<Input>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    RmsNormBackward, backward,
    ffi::Ffi::Bind().Arg<Input>().Arg<Input>().Arg<Input>().Attr<double>("variance_epsilon").Ret<Input>().Ret<Input>());
