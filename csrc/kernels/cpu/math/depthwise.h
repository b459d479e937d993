// The depthwise case of convolution.h, which has no product of matrices.
#pragma once

#include "kernels/cpu/math/convolution.h"

namespace lazuli::kernels {

/// From the input to the output, or the reverse if `transposed`.
void filter_channels(const Convolution& shape, bool transposed, const Matrix& source, const Matrix& weight,
                     const Matrix& bias, const Matrix& target);

void filter_channels_weight_gradient(const Convolution& shape, const Matrix& input, const Matrix& grad_output,
                                     const Matrix& grad_weight);

}  // namespace lazuli::kernels
