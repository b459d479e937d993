// One step of a recurrent cell, for one sequence. primitives.h says what each function does.
#pragma once

#include "kernels/cpu/simd/primitives.h"
#include "kernels/cpu/simd/vector.h"

namespace lazuli::kernels::LAZULI_ISA {

using CellKind = lowering::Cell::Kind;

inline Vec sigmoid(Vec x) {
  const Vec small = exponential(x < 0 ? x : -x);
  return (x < 0 ? small : splat(1)) / (1 + small);
}

/// Near zero the quotient would cancel, so there it is the Taylor series.
inline Vec tanh(Vec x) {
  const Vec small = exponential(2 * (x < 0 ? x : -x));
  const Vec s = x * x;
  const Vec series = x + x * s * (-1.0F / 3 + s * (2.0F / 15 + s * (-17.0F / 315 + s * (62.0F / 2835))));
  return s < 0.0625F ? series : (x < 0 ? small - 1 : 1 - small) / (1 + small);
}

[[gnu::flatten]] inline void cell_step(CellKind kind, const float* input, const float* recurrent, const float* previous,
                                       float* hidden, float* cell, float* saved, int64_t n) {
  for_each_vector(n, [&](int64_t i, int64_t count) {
    const auto part = [&](const float* x, int k = 0) { return load(x + k * n + i, count); };
    const auto gate = [&](int k) { return part(input, k) + part(recurrent, k); };
    const auto save = [&](int k, Vec x) {
      store(saved + k * n + i, x, count);
      return x;
    };
    Vec next;
    if (kind == CellKind::Lstm) {
      const Vec written = save(0, sigmoid(gate(0))) * save(2, tanh(gate(2)));
      const Vec memory = save(1, sigmoid(gate(1))) * save(4, part(cell)) + written;
      store(cell + i, memory, count);
      next = save(3, sigmoid(gate(3))) * save(5, tanh(memory));
    } else if (kind == CellKind::Gru) {
      const Vec candidate = save(2, tanh(part(input, 2) + save(0, sigmoid(gate(0))) * save(3, part(recurrent, 2))));
      next = candidate + save(1, sigmoid(gate(1))) * (save(4, part(previous)) - candidate);
    } else {
      const Vec x = gate(0);
      next = save(0, kind == CellKind::Tanh ? tanh(x) : x < 0 ? Vec{} : x);
    }
    store(hidden + i, next, count);
  });
}

[[gnu::flatten]] inline void cell_step_backward(CellKind kind, const float* saved, float* grad_hidden, float* grad_cell,
                                                float* grad_gates, float* grad_input, int64_t n) {
  for_each_vector(n, [&](int64_t i, int64_t count) {
    const auto s = [&](int k) { return load(saved + k * n + i, count); };
    const auto of_sigmoid = [&](int k) { return s(k) * (1 - s(k)); };
    const auto of_tanh = [&](int k) { return 1 - s(k) * s(k); };
    const auto write = [&](float* to, int k, Vec x) { store(to + k * n + i, x, count); };
    const Vec grad = load(grad_hidden + i, count);
    write(grad_hidden, 0, kind == CellKind::Gru ? grad * s(1) : Vec{});
    if (kind == CellKind::Lstm) {
      const Vec memory = load(grad_cell + i, count) + grad * s(3) * of_tanh(5);
      write(grad_gates, 0, memory * s(2) * of_sigmoid(0));
      write(grad_gates, 1, memory * s(4) * of_sigmoid(1));
      write(grad_gates, 2, memory * s(0) * of_tanh(2));
      write(grad_gates, 3, grad * s(5) * of_sigmoid(3));
      write(grad_cell, 0, memory * s(1));
    } else if (kind == CellKind::Gru) {
      const Vec candidate = grad * (1 - s(1)) * of_tanh(2);
      for (float* to : {grad_gates, grad_input}) {
        write(to, 0, candidate * s(3) * of_sigmoid(0));
        write(to, 1, grad * (s(4) - s(2)) * of_sigmoid(1));
        write(to, 2, to == grad_gates ? candidate * s(0) : candidate);
      }
    } else {
      write(grad_gates, 0, kind == CellKind::Tanh ? grad * of_tanh(0) : s(0) <= 0 ? Vec{} : grad);
    }
  });
}

}  // namespace lazuli::kernels::LAZULI_ISA
