// Routines that process a matrix row by row: softmax, cross entropy, and the backward of GELU and of embedding.
#pragma once

#include <optional>

#include "kernels/cpu/math/blocking.h"

namespace lazuli::kernels {

void softmax(const Matrix& x, bool logarithmic, const Matrix& out);
void softmax_backward(const Matrix& grad, const Matrix& output, bool logarithmic, const Matrix& out);

void gelu(const Matrix& x, const Matrix& out);
void gelu_backward(const Matrix& grad, const Matrix& x, const Matrix& out);

/// `table` starts as `start`, or zeros. Then for each i in order, its row index[i] gains alpha * rows[i], or with no
/// alpha becomes rows[i]. Indices that are `skipped`, or out of range, are ignored.
void scatter_rows(const Matrix& rows, const int64_t* index, int64_t skipped, std::optional<float> alpha,
                  const Matrix& start, const Matrix& table);

struct CrossEntropy {
  Matrix logits;
  const int64_t* targets;  ///< A row whose target is out of range is ignored.
  Matrix weight;           ///< A single row, or absent.
  bool mean;
  int64_t ignore_index;
  float smoothing;
};

/// The weight of all the rows for a mean, and otherwise 1. It reads no logits.
double divisor_of(const CrossEntropy& loss);
/// `out` is a column with each row's loss, or else one element for their sum or mean.
void cross_entropy(const CrossEntropy& loss, const Matrix& out);
/// `grad` is a column with an element for each row. `out` may be the logits.
void cross_entropy_backward(const CrossEntropy& loss, const Matrix& grad, const Matrix& out);

}  // namespace lazuli::kernels
