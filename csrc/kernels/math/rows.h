// Softmax and cross entropy over each row of a matrix.
#pragma once

#include "kernels/math/work.h"

namespace lazuli::kernels {

void softmax(const Matrix& x, bool logarithmic, const Matrix& out);
void softmax_backward(const Matrix& grad, const Matrix& output, bool logarithmic, const Matrix& out);

struct CrossEntropy {
  Matrix logits;
  const int64_t* targets;  ///< A row whose target is out of range is ignored.
  Matrix weight;           ///< A single row, or absent.
  bool mean;
  int64_t ignore_index;
  float smoothing;
};

/// `out` is a column with each row's loss, or else one element for their sum or mean.
void cross_entropy(const CrossEntropy& loss, const Matrix& out);
/// `grad` is a column with an element for each row.
void cross_entropy_backward(const CrossEntropy& loss, const Matrix& grad, const Matrix& out);

}  // namespace lazuli::kernels
