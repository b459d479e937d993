// The kinds of recurrent cell, as `lazuli::rnn` and its kernel know them.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace lazuli::lowering {

/// Sizes are multiples of the hidden size. The gates, and what a step saves for the backward pass, are in this order:
///
///   LSTM   input, forget, candidate, output   those after their activations, the previous cell, and tanh(cell)
///   GRU    reset, update, candidate           those, the recurrent part of the candidate, and the previous state
///   RNN    one                                the new state
struct Cell {
  enum class Kind : uint8_t { Lstm, Gru, Tanh, Relu };

  /// By the `mode` of PyTorch's `RNNBase`.
  static std::optional<Cell> named(std::string_view mode) {
    if (mode == "LSTM") return Cell{Kind::Lstm, 4, 6};
    if (mode == "GRU") return Cell{Kind::Gru, 3, 5};
    if (mode == "RNN_TANH") return Cell{Kind::Tanh, 1, 1};
    return mode == "RNN_RELU" ? std::optional(Cell{Kind::Relu, 1, 1}) : std::nullopt;
  }

  Kind kind;
  int64_t gates, saved;
};

}  // namespace lazuli::lowering
