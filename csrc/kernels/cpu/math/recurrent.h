// The recurrence of an LSTM, a GRU or a plain RNN, and its gradient, as lowering/recurrent.cpp defines them.
#pragma once

#include "kernels/cpu/math/blocking.h"

namespace lazuli::kernels {

/// Matrices for all steps have a row for each step and sequence, steps outermost. Some are absent for some cells.
struct Recurrence {
  lowering::Cell cell;
  int64_t steps, batch;
  const int64_t* batch_sizes;  ///< Null if all sequences have all steps.
  bool reverse;
  Matrix weight, projection;
  Matrix saved;  ///< For all steps, with float rows.
};

struct RecurrentStates {
  Matrix input, bias, first_hidden, first_cell;
  Matrix output, last_cell;
};

struct RecurrentGradients {
  Matrix output, last_cell;
  Matrix gates, input, first_hidden, first_cell, projected;
};

void recur(const Recurrence& rnn, const RecurrentStates& states);
void recur_backward(const Recurrence& rnn, const RecurrentGradients& gradients);

}  // namespace lazuli::kernels
