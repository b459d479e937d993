// The weight is packed once. Sequences are independent, so each thread takes some through all steps, and never waits.
#include "kernels/cpu/math/recurrent.h"

#include <optional>

#include "kernels/cpu/math/gemm.h"

namespace lazuli::kernels {
namespace {

/// Some of the sequences.
struct Sequences {
  const Recurrence& rnn;
  int64_t first, count;

  Matrix of(const Matrix& matrix, int64_t step = 0) const { return matrix.slice_rows(step * rnn.batch + first, count); }
  /// How many of them have this step. Those come first.
  int64_t active(int64_t step) const {
    return rnn.batch_sizes == nullptr ? count
                                      : std::clamp<int64_t>(rnn.batch_sizes[step], first, first + count) - first;
  }
  int64_t hidden_size() const { return rnn.weight.rows.size / rnn.cell.gates; }
};

void in_parallel(const Recurrence& rnn, const std::function<void(Sequences)>& task) {
  const int64_t threads = threads_for(rnn.steps * rnn.batch * rnn.weight.rows.size * rnn.weight.cols.size);
  const int64_t size = ceil_div(rnn.batch, threads);
  run_tasks(ceil_div(rnn.batch, size), threads,
            [&](int64_t i) { task({rnn, i * size, std::min(size, rnn.batch - i * size)}); });
}

void copy_if_present(const Matrix& from, const Matrix& to) {
  if (from && to) simd().copy(from, to);
}

/// Zeroes the rows from `first` on.
void clear_rest(const Matrix& matrix, int64_t first) {
  if (matrix) fill(matrix.slice_rows(first, matrix.rows.size - first), 0);
}

}  // namespace

void recur(const Recurrence& rnn, const RecurrentStates& states) {
  const PackedMatrix weight(rnn.weight.transposed());
  std::optional<PackedMatrix> projection;
  if (rnn.projection) projection.emplace(rnn.projection.transposed());
  const RowOrConstant bias(states.bias, rnn.weight.rows.size, 0);
  in_parallel(rnn, [&](Sequences own) {
    const int64_t size = own.hidden_size();
    const Scratch hidden(own.count, rnn.weight.cols.size);
    const Scratch cell(own.count, size);
    const Scratch unprojected(own.count, size);
    const Scratch recurrent(own.count, rnn.weight.rows.size);
    simd().copy(own.of(states.first_hidden), hidden.matrix());
    copy_if_present(own.of(states.first_cell), cell.matrix());
    for (int64_t i = 0; i < rnn.steps; ++i) {
      const int64_t step = rnn.reverse ? rnn.steps - 1 - i : i;
      const int64_t active = own.active(step);
      const Matrix state = hidden.matrix().slice_rows(0, active);
      const Matrix next = projection ? unprojected.matrix().slice_rows(0, active) : state;
      const Matrix saved = own.of(rnn.saved, step);
      const InputRows input(own.of(states.input, step));
      weight.multiply(state, 0, 0, {recurrent.matrix().slice_rows(0, active), repeat_row(bias.matrix(), active)});
      for (int64_t r = 0; r < active; ++r) {
        simd().cell_step(rnn.cell.kind, input[r], recurrent.matrix().row(r), state.row(r), next.row(r),
                         cell.matrix().row(r), saved.row(r), size);
      }
      if (projection) projection->multiply(next, 0, 0, {state});
      clear_rest(saved, active);
      const Matrix output = own.of(states.output, step);
      simd().copy(hidden.matrix(), output);
      if (output.element != Element::kFloat) simd().copy(output, hidden.matrix());  // The next step sees it rounded.
    }
    copy_if_present(cell.matrix(), own.of(states.last_cell));
  });
}

void recur_backward(const Recurrence& rnn, const RecurrentGradients& gradients) {
  const PackedMatrix weight(rnn.weight);
  std::optional<PackedMatrix> projection;
  if (rnn.projection) projection.emplace(rnn.projection);
  in_parallel(rnn, [&](Sequences own) {
    const int64_t size = own.hidden_size();
    const Scratch hidden(own.count, rnn.weight.cols.size);
    const Scratch cell(own.count, size);
    const Scratch unprojected(own.count, size);
    fill(hidden.matrix(), 0);
    copy_if_present(own.of(gradients.last_cell), cell.matrix());
    for (int64_t i = 0; i < rnn.steps; ++i) {
      const int64_t step = rnn.reverse ? i : rnn.steps - 1 - i;
      const int64_t active = own.active(step);
      add_to(hidden.matrix(), InputRows(own.of(gradients.output, step)).matrix());
      const Matrix state = hidden.matrix().slice_rows(0, active);
      const Matrix incoming = projection ? unprojected.matrix().slice_rows(0, active) : state;
      const OutputRows gates(own.of(gradients.gates, step));
      const OutputRows input(own.of(gradients.input, step));
      if (projection) {
        simd().copy(hidden.matrix(), own.of(gradients.projected, step));
        projection->multiply(state, 0, 0, {incoming});
      }
      for (int64_t r = 0; r < active; ++r) {
        simd().cell_step_backward(rnn.cell.kind, own.of(rnn.saved, step).row(r), incoming.row(r), cell.matrix().row(r),
                                  gates[r], gradients.input ? input[r] : nullptr, size);
      }
      weight.multiply(gates.matrix().slice_rows(0, active), 0, 0, {state, projection ? Matrix{} : state});
      for (const Matrix& written : {gates.matrix(), input.matrix(), own.of(gradients.projected, step)})
        clear_rest(written, active);
    }
    simd().copy(hidden.matrix(), own.of(gradients.first_hidden));
    copy_if_present(cell.matrix(), own.of(gradients.first_cell));
  });
}

}  // namespace lazuli::kernels
