// Convolution over up to three dimensions, without groups or depthwise, and its gradients.
#pragma once

#include <array>

#include "kernels/cpu/math/blocking.h"

namespace lazuli::kernels {

/// Images are channels-last matrices [batch * pixels, channels]. Weights are [output channels, input channels * taps].
struct Convolution {
  struct Dimension {
    int64_t input = 1, output = 1, kernel = 1, stride = 1, padding = 0, dilation = 1;
  };
  int64_t batch = 1;
  std::array<Dimension, 3> dimensions;
  bool depthwise = false;  ///< Each channel has a filter of its own, so the weight is [channels, taps].
};

/// `bias` is a single row, or absent.
void convolve(const Convolution& shape, const Matrix& input, const Matrix& weight, const Matrix& bias,
              const Matrix& output);

/// The adjoint of `convolve`, which is the gradient of its input and the transposed convolution.
void convolve_transposed(const Convolution& shape, const Matrix& output, const Matrix& weight, const Matrix& bias,
                         const Matrix& input);

void convolve_weight_gradient(const Convolution& shape, const Matrix& input, const Matrix& grad_output,
                              const Matrix& grad_weight);

}  // namespace lazuli::kernels
