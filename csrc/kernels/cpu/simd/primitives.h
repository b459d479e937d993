// The SIMD inner loops, as a table of function pointers. They are written once, compiled for each instruction set, and
// single-threaded. Unless a Matrix says otherwise, they work on dense rows of n floats, and `out` may alias an input.
#pragma once

#include <cstdint>
#include <span>

#include "graph/interpreter/loop.h"
#include "kernels/cpu/simd/matrix.h"
#include "lowering/recurrent.h"

namespace lazuli::kernels {

constexpr int64_t kMaxDepth = 256;

/// The packed right operand of a GEMM: panels of `Primitives::panel_width` columns, each dense and row-major.
struct Panels {
  float* data = nullptr;
  int64_t depth = 0;  ///< The rows that each panel has room for.
};

/// A GEMM's epilogue: out = alpha * product + beta * addend. The addend may be absent, or `out` itself.
struct Epilogue {
  Matrix out;
  Matrix addend = {};
  float alpha = 1;
  float beta = 1;
};

/// The coefficients of one step of Adam.
struct AdamStep {
  float sign, shrink, penalty, average_weight, square_decay, square_weight, step_size, correction, eps;
};

/// How far one factor of a product lies from `x`, and the other from `y`.
struct Term {
  int64_t x, y;
};

struct Primitives {
  int64_t panel_width;

  /// Converts, transposes and gathers as the two views require.
  void (*copy)(const Matrix& from, const Matrix& to);
  void (*pack)(const Matrix& from, Panels to);
  /// The GEMM macro-kernel. `a` holds floats and has at most kMaxDepth columns; the output's matrices have float rows.
  void (*multiply)(const Matrix& a, Panels b, const Epilogue& output);
  /// out[i] = the dot product of x with row i of `a`, whose rows are dense.
  void (*gemv)(const Matrix& a, const float* x, float* out);
  /// out = the sum of x[i] times row i of `a`, whose rows are dense.
  void (*gemv_transposed)(const Matrix& a, const float* x, float* out);
  /// Interleaves two rows as bfloat16, which they must hold exactly: the VNNI layout.
  void (*pack_vnni)(const float* even, const float* odd, void* out, int64_t n);

  /// NaN if any element is.
  float (*max)(const float* x, int64_t n);
  float (*sum)(const float* x, int64_t n);
  float (*dot)(const float* x, const float* y, int64_t n);
  /// out = exp(x - shift), if `out` is not null, for x - shift below 70. Returns the sum.
  float (*exp)(const float* x, float shift, float* out, int64_t n);
  /// out = (x - shift) * scale
  void (*rescale)(const float* x, float shift, float scale, float* out, int64_t n);
  /// out = (x - shift) * y
  void (*mul)(const float* x, float shift, const float* y, float* out, int64_t n);
  /// out = x + scale * y
  void (*add)(const float* x, float scale, const float* y, float* out, int64_t n);
  /// A step of a fused loop. The matrices hold floats, and each row of an operand is dense or one element repeated.
  void (*elementwise)(graph::Loop::Function function, const std::array<Matrix, 3>& operands, const Matrix& out);
  /// out = 1 / (1 - p) where dropout keeps the element numbered `first + i`, else 0.
  void (*dropout)(uint64_t seed, int64_t first, float p, float* out, int64_t n);
  /// out = 0 where `allowed[i * stride]`, else minus infinity.
  void (*additive_mask)(const uint8_t* allowed, int64_t stride, float* out, int64_t n);

  /// out = grad times the derivative of the exact (erf) GELU at x.
  void (*gelu)(const float* x, float* out, int64_t n);
  void (*gelu_backward)(const float* grad, const float* x, float* out, int64_t n);

  /// The sum of (x - mean)^2.
  float (*squared_deviations)(const float* x, float mean, int64_t n);
  /// out = (x - mean) * scale * weight + bias
  void (*normalize)(const float* x, float mean, float scale, const float* weight, const float* bias, float* out,
                    int64_t n);
  /// Writes the gradient of x, and adds to those of the weight and the bias. `centered`: the mean came from x.
  void (*normalize_backward)(const float* grad, const float* x, float mean, float scale, bool centered,
                             const float* weight, float* out, float* grad_weight, float* grad_bias, int64_t n);

  /// Updates x and its two moments in place.
  void (*adam)(AdamStep step, const float* grad, float* x, float* average, float* square, int64_t n);

  /// out = start, or 0 if that is null, plus the product of x and y at each sum of an outer and an inner term.
  void (*sum_products)(const float* x, const float* y, std::span<const Term> outer, std::span<const Term> inner,
                       const float* start, float* out, int64_t n);

  /// From the two parts of the gates, writes the next `hidden` and `saved`, and updates an LSTM's `cell`.
  void (*cell_step)(lowering::Cell::Kind kind, const float* input, const float* recurrent, const float* previous,
                    float* hidden, float* cell, float* saved, int64_t n);
  /// Writes the gradient of the recurrent part of the gates, and for a GRU that of the other. `grad_cell` becomes that
  /// of the previous cell, and `grad_hidden` the part of the previous state's that does not pass through the weight.
  void (*cell_step_backward)(lowering::Cell::Kind kind, const float* saved, float* grad_hidden, float* grad_cell,
                             float* grad_gates, float* grad_input, int64_t n);

  // These three take matrices with float rows, and an element of each array for each column.
  void (*column_sums)(const Matrix& x, float* out);
  /// The sums of x - x_shift, and of (x - x_shift) * (y - y_shift).
  void (*column_products)(const Matrix& x, const float* x_shift, const Matrix& y, const float* y_shift, float* sums,
                          float* products);
  /// out = (x - shift) * scale + offset, plus y * y_scale if there is a y.
  void (*column_affine)(const Matrix& x, const float* shift, const float* scale, const float* offset, const Matrix& y,
                        const float* y_scale, const Matrix& out);
};

namespace portable {
extern const Primitives kPrimitives;
}
namespace avx2 {
extern const Primitives kPrimitives;
}
namespace avx512 {
extern const Primitives kPrimitives;
}

}  // namespace lazuli::kernels
