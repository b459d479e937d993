// Softmax, cross entropy, GELU and the gradient of an embedding: operations on each row of a matrix.
#pragma once

#include "kernels/math/work.h"

namespace lazuli::kernels {

void softmax(const Matrix& x, bool logarithmic, const Matrix& out);
void softmax_backward(const Matrix& grad, const Matrix& output, bool logarithmic, const Matrix& out);

void gelu(const Matrix& x, bool use_tanh, const Matrix& out);
void gelu_backward(const Matrix& grad, const Matrix& x, bool use_tanh, const Matrix& out);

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

/// Row r of `out` becomes the sum of the rows i of `x` with index[i] == r, except that row `skipped` stays zero.
void sum_rows_by_index(const Matrix& x, const int64_t* index, int64_t skipped, const Matrix& out);

}  // namespace lazuli::kernels
