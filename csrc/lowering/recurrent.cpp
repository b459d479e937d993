// One direction of one layer of an LSTM, a GRU or a plain RNN, as a loop over [steps, batch, features]. The input has
// been multiplied by its weight already. A sequence that has ended, or not yet begun, keeps its state.
#include "lowering/recurrent.h"

#include "lowering/numerics.h"

namespace lazuli::lowering {
namespace {

using enum Cell::Kind;

Values split(V x, int64_t parts) {
  int64_t width = x.size(1) / parts;
  return map_vector(range(0, parts), [&](int64_t i) { return slice(x, 1, i * width, (i + 1) * width); });
}

// `x @ weight` or `x @ weight.T`, in the weight's dtype with an unrounded result.
Value times(V x, V weight, int64_t dim) { return wide_dot(convert(x, weight.dtype()), weight, {{1}}, {{dim}}); }

// `now` for the sequences that are active at this step, and `otherwise` for the rest.
Value if_active(const OptionalValue& batch_sizes, V step, V now, Operand otherwise) {
  if (!batch_sizes) return now;
  return where(iota({DType::I64, now.shape()}, 0) < row_at(*batch_sizes, step), now, otherwise);
}

struct Step {
  Value hidden, cell;
  Values saved;
};

Step forward(Cell type, V input, V recurrent, V hidden, V cell) {
  if (type.kind == Gru) {
    Values x = split(input, 3);
    Values h = split(recurrent, 3);
    Value reset = sigmoid(x[0] + h[0]);
    Value update = sigmoid(x[1] + h[1]);
    Value candidate = tanh(x[2] + reset * h[2]);
    return {candidate + update * (hidden - candidate), {}, {reset, update, candidate, h[2], hidden}};
  }
  Values gates = split(input + recurrent, type.gates);
  if (type.kind != Lstm) {
    Value next = type.kind == Tanh ? tanh(gates[0]) : max(gates[0], 0);
    return {next, {}, {next}};
  }
  gates = {sigmoid(gates[0]), sigmoid(gates[1]), tanh(gates[2]), sigmoid(gates[3])};
  Value next = gates[1] * cell + gates[0] * gates[2];
  Value squashed = tanh(next);
  return {gates[3] * squashed, next, concat(gates, {cell, squashed})};
}

struct Gradients {
  Values input, recurrent;
  Value hidden, cell;  // The first is the part that does not pass through the weight.
};

Gradients backward(Cell type, const Values& s, V grad, Value grad_cell) {
  auto of_sigmoid = [](V y) { return y * (1 - y); };
  auto of_tanh = [](V y) { return 1 - y * y; };
  if (type.kind == Gru) {
    Value candidate = grad * (1 - s[1]) * of_tanh(s[2]);
    Values gates{candidate * s[3] * of_sigmoid(s[0]), grad * (s[4] - s[2]) * of_sigmoid(s[1])};
    return {concat(gates, {candidate}), concat(gates, {candidate * s[0]}), grad * s[1], {}};
  }
  Values gates{type.kind == Relu ? where(s[0] <= 0, 0, grad) : grad * of_tanh(s[0])};
  if (type.kind != Lstm) return {gates, gates, {}, {}};
  grad_cell = grad_cell + grad * s[3] * of_tanh(s[5]);
  gates = {grad_cell * s[2] * of_sigmoid(s[0]), grad_cell * s[4] * of_sigmoid(s[1]), grad_cell * s[0] * of_tanh(s[2]),
           grad * s[5] * of_sigmoid(s[3])};
  return {gates, gates, {}, grad_cell * s[1]};
}

// Both loops carry the state and the cell, which is a dummy unless it is an LSTM's.
LOWER("lazuli::rnn",
      [](std::string_view mode, V input, V hidden, const OptionalValue& cell, V weight, const OptionalValue& bias,
         const OptionalValue& projection, const OptionalValue& batch_sizes, bool reverse) {
        Cell type = Cell::named(mode).value();
        auto step = [&](V t, const Values& now) {
          Value recurrent = times(now[0], weight, 1);
          Step next = forward(type, widen(now[2]), bias ? recurrent + widen(*bias) : recurrent, widen(now[0]), now[1]);
          if (projection) next.hidden = times(next.hidden, *projection, 1);
          Value output = if_active(batch_sizes, t, convert(next.hidden, hidden.dtype()), now[0]);
          return Values{output, cell ? if_active(batch_sizes, t, next.cell, now[1]) : now[1], output,
                        if_active(batch_sizes, t, concatenate(next.saved, 1), 0)};
        };
        Values last = for_each_row(input.size(0), reverse, {hidden, cell ? widen(*cell) : constant(DType::F32, 0)},
                                   {input}, {result_type(0), result_type(2)}, step);
        return Values{last[2], last[1], last[3]};
      });

LOWER("lazuli::rnn_backward", [](std::string_view mode, V grad_output, const OptionalValue& grad_cell, V saved,
                                 V weight, const OptionalValue& projection, const OptionalValue& batch_sizes,
                                 bool reverse) {
  Cell type = Cell::named(mode).value();
  auto step = [&](V t, const Values& now) {
    Value grad = now[0] + widen(now[2]);
    Gradients of = backward(type, split(now[3], type.saved), projection ? times(grad, *projection, 0) : grad, now[1]);
    auto row = [&](V x) { return convert(if_active(batch_sizes, t, x, 0), weight.dtype()); };
    Value recurrent = row(concatenate(of.recurrent, 1));
    Value previous = times(recurrent, weight, 0);
    Values next{if_active(batch_sizes, t, of.hidden.defined() ? previous + of.hidden : previous, grad),
                grad_cell ? if_active(batch_sizes, t, of.cell, now[1]) : now[1], recurrent};
    if (type.kind == Gru || projection) next.push_back(row(projection ? grad : concatenate(of.input, 1)));
    return next;
  };
  hlo::Types stacked{result_type(0)};
  if (type.kind == Gru || projection) stacked.push_back(result_type(projection ? 4 : 1));
  Values start{full({saved.dtype(), result_type(2).shape}, 0), grad_cell ? widen(*grad_cell) : constant(DType::F32, 0)};
  Values last = for_each_row(saved.size(0), !reverse, start, {grad_output, saved}, stacked, step);
  return Values{last[2], last.back(), last[0], last[1], last.back()};
});

}  // namespace
}  // namespace lazuli::lowering
