// LSTM, GRU and RNN. Each direction of each layer is a Linear over all steps, and then one op, `lazuli::rnn`, for the
// recurrence. ATen would record every step.
#include "lowering/recurrent.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros_like.h>

#include "device/ops/whole_op.h"

namespace lazuli {
namespace {

using at::Tensor;
using at::TensorList;
using lowering::Cell;

enum RnnArgument : uint8_t { kMode, kInput, kHidden, kCell, kWeight, kBias, kProjection, kBatchSizes, kReverse };

// What both ops take. `sequence` is [steps, batch, any]. Returns the cell's kind, and the hidden size.
std::pair<Cell, int64_t> check_recurrence(std::string_view mode, const Tensor& sequence, const OptionalTensor& cell,
                                          const Tensor& weight, const OptionalTensor& projection,
                                          const OptionalTensor& batch_sizes) {
  std::optional<Cell> type = Cell::named(mode);
  TORCH_CHECK(type && sequence.dim() == 3 && sequence.numel() > 0 && weight.dim() == 2 && weight.is_floating_point(),
              "rnn expected a mode of RNNBase, a sequence [steps, batch, features] and a matrix, but got ", mode, ", ",
              sequence.sizes(), " and ", weight.sizes());
  int64_t size = weight.size(0) / type->gates;
  auto is = [&](const OptionalTensor& t, c10::IntArrayRef sizes) {
    return is_present(t) && t->sizes() == sizes && t->dtype() == weight.dtype();
  };
  bool is_lstm = type->kind == Cell::Kind::Lstm;
  TORCH_CHECK(
      sequence.dtype() == weight.dtype() && weight.size(0) == size * type->gates &&
          (is_lstm ? is(cell, {sequence.size(1), size}) : !is_present(cell)) &&
          (is_present(projection) ? is_lstm && is(projection, {weight.size(1), size}) : weight.size(1) == size) &&
          (!is_present(batch_sizes) ||
           (batch_sizes->dtype() == at::kLong && batch_sizes->sizes().equals(sequence.size(0)))),
      "rnn expected operands of one dtype that suit the mode ", mode, " and a weight ", weight.sizes(),
      ", but got a sequence ", sequence.sizes(), " of ", sequence.scalar_type(), " and a cell ",
      is_present(cell) ? cell->sizes() : c10::IntArrayRef());
  return {*type, size};
}

std::tuple<Tensor, Tensor, Tensor> rnn_meta(std::string_view mode, const Tensor& input, const Tensor& hidden,
                                            const OptionalTensor& cell, const Tensor& weight,
                                            const OptionalTensor& bias, const OptionalTensor& projection,
                                            const OptionalTensor& batch_sizes, bool /*reverse*/) {
  auto [type, size] = check_recurrence(mode, input, cell, weight, projection, batch_sizes);
  TORCH_CHECK(input.size(2) == weight.size(0) && hidden.sizes().equals({input.size(1), weight.size(1)}) &&
                  hidden.dtype() == weight.dtype() &&
                  (!is_present(bias) || (bias->sizes().equals(weight.size(0)) && bias->dtype() == weight.dtype())),
              "rnn expected an input, a state and a bias that suit a weight ", weight.sizes(), " of ",
              weight.scalar_type(), ", but got an input ", input.sizes(), " and a state ", hidden.sizes(), " of ",
              hidden.scalar_type());
  at::ScalarType dtype = input.scalar_type();
  return {meta_tensor({input.size(0), input.size(1), weight.size(1)}, dtype),
          is_present(cell) ? meta_tensor(cell->sizes(), dtype) : Tensor(),
          meta_tensor({input.size(0), input.size(1), type.saved * size}, at::toOpMathType(dtype))};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> rnn_backward_meta(
    std::string_view mode, const Tensor& grad, const OptionalTensor& grad_cell, const Tensor& saved,
    const Tensor& weight, const OptionalTensor& projection, const OptionalTensor& batch_sizes, bool /*reverse*/) {
  auto [type, size] = check_recurrence(mode, grad, grad_cell, weight, projection, batch_sizes);
  at::ScalarType dtype = grad.scalar_type();
  TORCH_CHECK(grad.size(2) == weight.size(1) && saved.sizes().equals({grad.size(0), grad.size(1), type.saved * size}) &&
                  saved.dtype() == at::toOpMathType(dtype),
              "rnn_backward expected what rnn returns for a weight ", weight.sizes(), ", but got ", grad.sizes(),
              " and ", saved.sizes());
  Tensor gates = meta_tensor({grad.size(0), grad.size(1), weight.size(0)}, dtype);
  return {gates, type.kind == Cell::Kind::Gru ? gates : Tensor(), meta_tensor(grad.sizes().slice(1), dtype),
          is_present(grad_cell) ? meta_tensor(grad_cell->sizes(), dtype) : Tensor(),
          is_present(projection) ? meta_tensor(grad.sizes(), dtype) : Tensor()};
}

Tensor optional(const c10::IValue& value) { return value.isNone() ? Tensor() : value.toTensor(); }

// The loop returns the gradients of the gates. Those of the weights are then one product for all steps.
Tensors rnn_backward(const Derivative::Context& call) {
  static const c10::OperatorHandle kOp = find_op("lazuli::rnn_backward");
  static const c10::OperatorHandle kLinear = find_op("lazuli::linear_backward");
  const Stack& a = call.arguments;
  const Tensor& output = call.results[0];
  const Tensor& saved = call.results[2];
  auto or_zeros = [](const Tensor& grad, const Tensor& like) {
    return grad.defined() || !like.defined() ? grad : at::zeros_like(like);
  };
  Tensors found =
      call_op(kOp, {a[kMode], or_zeros(call.grad, output), OptionalTensor(or_zeros(call.second_grad, call.results[1])),
                    saved, a[kWeight], a[kProjection], a[kBatchSizes], a[kReverse]});
  Tensors grads{{}, found[1].defined() ? found[1] : found[0], found[2], found[3], {}, {}, {}};
  if (call.needed[kWeight] || call.needed[kBias]) {
    Tensor first = a[kHidden].toTensor().unsqueeze(0);
    Tensor previous =
        a[kReverse].toBool() ? at::cat({output.slice(0, 1), first}) : at::cat({first, output.slice(0, 0, -1)});
    Tensors linear = call_op(
        kLinear, {found[0], previous, a[kWeight], c10::List<bool>({false, call.needed[kWeight], call.needed[kBias]})});
    grads[kWeight] = linear[1];
    grads[kBias] = linear[2];
  }
  if (call.needed[kProjection]) {
    Tensors parts = saved.chunk(6, 2);
    Tensor unprojected = parts[3].mul(parts[5]).to(output.scalar_type());
    grads[kProjection] =
        call_op(kLinear, {found[4], unprojected, a[kProjection], c10::List<bool>({false, true, false})})[1];
  }
  return grads;
}

Tensors rnn_step_by_step(Arguments a) {
  Cell type = Cell::named(a[kMode].toStringView()).value();
  Tensor hidden = a[kHidden].toTensor();
  Tensor cell = optional(a[kCell]);
  Tensor batch_sizes = optional(a[kBatchSizes]);
  Tensors steps = a[kInput].toTensor().unbind();
  for (size_t i = 0; i < steps.size(); ++i) {
    size_t t = a[kReverse].toBool() ? steps.size() - 1 - i : i;
    auto advance = [&](Tensor& state, const Tensor& next) {
      if (!batch_sizes.defined()) return void(state = next);
      Tensor row_numbers = batch_sizes.new_ones({state.size(0), 1}).cumsum(0);
      state = next.where(row_numbers.le(batch_sizes[static_cast<int64_t>(t)]), state);
    };
    Tensors x = steps[t].chunk(type.gates, 1);
    Tensors h = at::linear(hidden, a[kWeight].toTensor(), optional(a[kBias])).chunk(type.gates, 1);
    auto gate = [&](size_t k) { return x[k].add(h[k]); };
    if (type.kind == Cell::Kind::Lstm) {
      advance(cell, gate(1).sigmoid().mul(cell).add(gate(0).sigmoid().mul(gate(2).tanh())));
      Tensor next = gate(3).sigmoid().mul(cell.tanh());
      advance(hidden, optional(a[kProjection]).defined() ? at::linear(next, a[kProjection].toTensor()) : next);
    } else if (type.kind == Cell::Kind::Gru) {
      advance(hidden, x[2].add(gate(0).sigmoid().mul(h[2])).tanh().lerp(hidden, gate(1).sigmoid()));
    } else {
      advance(hidden, type.kind == Cell::Kind::Tanh ? gate(0).tanh() : gate(0).relu());
    }
    steps[t] = hidden;
  }
  return {at::stack(steps), cell};
}

const Derivative kRnnDerivative{
    .backward = rnn_backward,
    .plain_pair = rnn_step_by_step,
    .uses_results = true,
};

// Moves between the rows of a PackedSequence and [steps, batch, features].
class Packing {
 public:
  explicit Packing(const Tensor& sizes) : batch_sizes(sizes.to(at::kXLA)), batch_(sizes[0].item<int64_t>()) {
    std::vector<int64_t> sources;
    std::vector<int64_t> places;
    Tensor dense = sizes.contiguous();
    for (int64_t size : std::span(dense.const_data_ptr<int64_t>(), dense.numel())) {
      for (int64_t row = 0; row < batch_; ++row) {
        sources.push_back(row < size ? std::ssize(places) : 0);
        if (row < size) places.push_back(std::ssize(sources) - 1);
      }
    }
    sources_ = at::tensor(sources).to(at::kXLA);
    places_ = at::tensor(places).to(at::kXLA);
  }

  static bool is_valid(const Tensor& data, const Tensor& sizes) {
    return data.dim() == 2 && sizes.is_cpu() && sizes.dtype() == at::kLong && sizes.dim() == 1 && sizes.numel() > 0 &&
           sizes.sum().item<int64_t>() == data.size(0) && sizes.min().item<int64_t>() > 0 &&
           sizes.diff().le(0).all().item<bool>();
  }

  Tensor padded(const Tensor& rows) const { return rows.index_select(0, sources_).unflatten(0, {-1, batch_}); }
  Tensor packed(const Tensor& steps) const { return steps.flatten(0, 1).index_select(0, places_); }

  Tensor batch_sizes;

 private:
  int64_t batch_;
  Tensor sources_, places_;
};

// The arguments that all of ATen's recurrent ops have.
struct Network {
  std::string_view mode;
  TensorList states, parameters;
  bool has_biases;
  int64_t layers;
  double dropout;
  bool train, bidirectional;

  int64_t directions() const { return bidirectional ? 2 : 1; }
  bool has_projections() const { return states.size() == 2 && states[0].size(2) != states[1].size(2); }
  size_t parameters_each() const { return (has_biases ? 4 : 2) + (has_projections() ? 1 : 0); }

  bool is_whole(const Tensor& input) const {
    auto is_plain = [&](const Tensor& t) {
      return t.defined() && can_stay_whole({t}) && t.dtype() == input.dtype() && t.numel() > 0;
    };
    auto is_state = [&](const Tensor& t) { return is_plain(t) && t.dim() == 3 && t.size(0) == layers * directions(); };
    return input.is_floating_point() && is_plain(input) && states.size() == (mode == "LSTM" ? 2 : 1) &&
           std::ranges::all_of(states, is_state) && std::ranges::all_of(parameters, is_plain) &&
           parameters.size() == parameters_each() * layers * directions();
  }

  // Returns the output, then each of the last states.
  Tensors run(Tensor x, const std::optional<Packing>& packing) const {
    static const c10::OperatorHandle kOp = find_op("lazuli::rnn");
    std::vector<Tensors> last(states.size());
    for (int64_t layer = 0; layer < layers; ++layer) {
      Tensors outputs;
      for (int64_t i = layer * directions(); i < (layer + 1) * directions(); ++i) {
        TensorList own = parameters.slice(i * parameters_each(), parameters_each());
        bool reverse = i % directions() == 1;
        bool two_biases = has_biases && mode == "GRU";  // Its reset gate comes between them.
        Tensor gates = at::linear(x, own[0], !has_biases ? Tensor() : two_biases ? own[2] : own[2].add(own[3]));
        auto if_so = [](bool present, auto make) { return present ? c10::IValue(make()) : c10::IValue(); };
        Tensors made = call_op(
            kOp, {mode, packing ? packing->padded(gates) : gates, states[0][i],
                  if_so(states.size() == 2, [&] { return states[1][i]; }), own[1],
                  if_so(two_biases, [&] { return own[3]; }), if_so(has_projections(), [&] { return own.back(); }),
                  if_so(packing.has_value(), [&] { return packing->batch_sizes; }), reverse});
        outputs.push_back(packing ? packing->packed(made[0]) : made[0]);
        last[0].push_back(made[0][reverse ? 0 : -1]);
        if (states.size() == 2) last[1].push_back(made[1]);
      }
      x = bidirectional ? at::cat(outputs, -1) : outputs[0].clone();  // The op has saved its own.
      if (layer + 1 < layers) x = at::dropout(x, dropout, train);
    }
    Tensors results{x};
    for (const Tensors& each : last) results.push_back(at::stack(each));
    return results;
  }
};

// Serves all eight of ATen's ops. The packed forms have the batch sizes second, and the others `batch_first` last.
void recurrent_network(const c10::OperatorHandle& op, Stack* stack) {
  static const std::map<std::string, std::string_view> kModes{
      {"aten::lstm", "LSTM"}, {"aten::gru", "GRU"}, {"aten::rnn_tanh", "RNN_TANH"}, {"aten::rnn_relu", "RNN_RELU"}};
  size_t count = op.schema().arguments().size();
  Arguments all = torch::jit::last(*stack, count);
  bool is_packed = op.operator_name().overload_name == "data";
  Arguments a = all.slice(is_packed ? 2 : 1);
  Tensors states = flatten_returns({a[0]});
  Tensors parameters = a[1].toTensorVector();
  Network network{kModes.at(op.operator_name().name),
                  states,
                  parameters,
                  a[2].toBool(),
                  a[3].toInt(),
                  a[4].toDouble(),
                  a[5].toBool(),
                  a[6].toBool()};
  const Tensor& input = all[0].toTensor();
  if (!network.is_whole(input) || !(is_packed ? Packing::is_valid(input, all[1].toTensor()) : input.dim() == 3)) {
    return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
  }
  auto steps_first = [&](const Tensor& x) { return !is_packed && a[7].toBool() ? x.transpose(0, 1) : x; };
  Tensors results =
      network.run(steps_first(input), is_packed ? std::optional(Packing(all[1].toTensor())) : std::nullopt);
  results[0] = steps_first(results[0]);
  torch::jit::drop(*stack, count);
  stack->insert(stack->end(), results.begin(), results.end());
}

// The interpreter compiles the calls that the built-in kernel declines.
void only_compiled(const c10::OperatorHandle& op, Stack* /*stack*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, op.operator_name(), " runs only on the xla device");
}

TORCH_LIBRARY_FRAGMENT(lazuli, m) {
  m.def(
      "rnn(str mode, Tensor input, Tensor hidden, Tensor? cell, Tensor weight, Tensor? bias, Tensor? projection, "
      "Tensor? batch_sizes, bool reverse) -> (Tensor output, Tensor last_cell, Tensor saved)",
      torch::dispatch(c10::kMeta, rnn_meta));
  m.impl("rnn", c10::kAutograd, differentiate(kRnnDerivative));
  m.def(
      "rnn_backward(str mode, Tensor grad_output, Tensor? grad_last_cell, Tensor saved, Tensor weight, Tensor? "
      "projection, "
      "Tensor? batch_sizes, bool reverse) -> (Tensor grad_gates, Tensor grad_input, Tensor grad_hidden, Tensor "
      "grad_cell, "
      "Tensor grad_projected)",
      torch::dispatch(c10::kMeta, rnn_backward_meta));
  for (const char* name : {"rnn", "rnn_backward"})
    m.impl(name, c10::kCPU, torch::CppFunction::makeFromBoxedFunction<&only_compiled>());
}

void serve_recurrent_networks(torch::Library& library) {
  for (std::string name : {"lstm", "gru", "rnn_tanh", "rnn_relu"}) {
    for (const char* form : {".input", ".data"})
      library.impl((name + form).c_str(), torch::CppFunction::makeFromBoxedFunction<&recurrent_network>());
  }
}

TORCH_LIBRARY_IMPL(aten, AutogradXLA, m) { serve_recurrent_networks(m); }
TORCH_LIBRARY_IMPL(aten, XLA, m) { serve_recurrent_networks(m); }

}  // namespace
}  // namespace lazuli
