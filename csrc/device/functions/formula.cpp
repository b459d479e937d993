#include "device/functions/formula.h"

#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <map>

#include "graph/aten/clean_state.h"

namespace lazuli {
namespace {

using AutogradNode = torch::autograd::Node;

constexpr int kMostTerms = 256;

// Each op of a formula, with the name of its node in autograd. `cat` only moves, and may be left out of the graph.
const std::map<std::string, std::string, std::less<>> kArithmetic{
    {"aten::add", "Add"},   {"aten::sub", "Sub"},
    {"aten::mul", "Mul"},   {"aten::div", "Div"},
    {"aten::neg", "Neg"},   {"aten::pow", "Pow"},
    {"aten::sqrt", "Sqrt"}, {"aten::rsqrt", "Rsqrt"},
    {"aten::sum", "Sum"},   {"aten::mean", "Mean"},
    {"aten::silu", "Silu"}, {"aten::sigmoid", "Sigmoid"},
    {"aten::cat", ""},      {"aten::reciprocal", "Reciprocal"},
    {"aten::norm", "Norm"}, {"aten::linalg_vector_norm", "LinalgVectorNorm"}};

struct NoFormula : std::exception {};

void require(bool condition) {
  if (!condition) throw NoFormula();
}

// "Mul" for MulBackward0. Empty for a node that is not one of PyTorch's own derivatives.
std::string derivative_name(const AutogradNode& node) {
  constexpr std::string_view kSuffix = "Backward";
  std::string name = node.name();
  size_t end = name.rfind(kSuffix);
  bool is_generated = end != std::string::npos && end + kSuffix.size() + 1 == name.size() && std::isdigit(name.back());
  return is_generated ? name.substr(0, end) : "";
}

graph::NodePtr pending_node(const ArrayPtr& array) {
  std::lock_guard lock(graph::state_mutex());
  return array ? array->node : nullptr;
}

// Where the view's rows start in those of `base`, if it has each of them. Dimensions of size 1 don't count.
std::optional<int64_t> start_in_rows(const Geometry& view, int64_t offset, const Geometry& base) {
  auto dimensions = [](const Geometry& geometry, int64_t count) {
    hlo::Ints kept;
    for (int64_t i = 0; i < count; ++i) {
      if (geometry.type.shape[i] != 1) kept.insert(kept.end(), {geometry.type.shape[i], geometry.strides[i]});
    }
    return kept;
  };
  int64_t rank = view.type.rank();
  int64_t base_rank = base.type.rank();
  if (view.type.dtype != base.type.dtype || view.conjugated || view.negated) return std::nullopt;
  if (offset == 0 && dimensions(view, rank) == dimensions(base, base_rank)) return 0;
  if (rank == 0 || base_rank == 0 || dimensions(view, rank - 1) != dimensions(base, base_rank - 1)) return std::nullopt;
  int64_t stride = base.strides.back();
  if (stride == 0 || view.strides.back() != stride || offset < 0 || offset % stride != 0) return std::nullopt;
  int64_t start = offset / stride;
  return start + view.type.shape.back() <= base.type.shape.back() ? std::optional(start) : std::nullopt;
}

hlo::Ints with_few_rows(hlo::Ints shape) {
  for (size_t i = 0; i + 1 < shape.size(); ++i) shape[i] = std::min<int64_t>(shape[i], 2);
  return shape;
}

// Passes the gradient on to one of two tensors that are equal.
struct Either : torch::autograd::Function<Either> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& own, const at::Tensor& equal,
                            const std::vector<AutogradNode*>* inside) {
    context->saved_data["inside"] =
        hlo::map_vector(*inside, [](AutogradNode* node) -> int64_t { return reinterpret_cast<intptr_t>(node); });
    context->set_materialize_grads(false);
    return make_tensor(read(equal), std::make_shared<Geometry>(dense_geometry_of(own)));
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& incoming) {
    const auto* requests = torch::autograd::get_current_graph_task_exec_info();
    auto is_watched = [&](int64_t address) {
      auto* node = reinterpret_cast<AutogradNode*>(address);  // NOLINT(performance-no-int-to-ptr)
      return (requests != nullptr && requests->contains(node) && requests->at(node).captures_) ||
             !node->pre_hooks().empty() || !node->post_hooks().empty() || !node->tensor_pre_hooks().empty() ||
             !node->retains_grad_hooks().empty();
    };
    Tensors grads(3);
    grads[std::ranges::any_of(context->saved_data["inside"].toIntVector(), is_watched) ? 0 : 1] = incoming[0];
    return grads;
  }
};

}  // namespace

struct Formula::Term {
  enum class Kind : uint8_t { Input, Number, Empty, Columns, Arithmetic };

  at::Tensor evaluate(const Tensors& inputs) const {
    Tensors values = hlo::map_vector(operands, [&](const Term& operand) { return operand.evaluate(inputs); });
    if (kind == Kind::Input) return inputs.at(position);
    if (kind == Kind::Number) return at::scalar_tensor(number, inputs.at(0).options());
    hlo::Ints shape = with_few_rows(signature->results[0]->type.shape);
    if (kind == Kind::Empty) return at::zeros(shape, inputs.at(0).options());
    if (kind == Kind::Columns) {
      bool is_whole = values[0].numel() == c10::multiply_integers(shape);
      return (is_whole ? values[0] : values[0].narrow(-1, position, shape.back())).reshape(shape);
    }
    Stack stack = arguments_around(*signature, values);
    if (auto dtype = signature->aten->schema->argumentIndexWithName("dtype")) stack[*dtype] = c10::IValue();
    return call_op(signature->aten->op.value(), std::move(stack))[0];
  }

  Kind kind;
  int64_t position = 0;  // Of the input, or of the first column.
  graph::SignaturePtr signature{};
  std::vector<Term> operands{};
  double number = 0;
};

// Walks the recorded graph and the autograd graph back from the result, and notes the paths to each input.
class Formula::Reader {
 public:
  Reader(Formula& formula, const Tensors& inputs)
      : formula_(formula), inputs_(inputs), contents_(hlo::map_vector(inputs, content_of)) {
    for (const at::Tensor& input : inputs) {
      edges_.push_back(input.requires_grad() ? torch::autograd::impl::gradient_edge(input) : torch::autograd::Edge());
    }
  }

  Term term_of(const ArrayPtr& array, const std::string& path) {
    require(++terms_ <= kMostTerms);
    if (array->number) return number(*array->number);
    for (size_t i = 0; i < inputs_.size(); ++i) {
      if (contents_[i].array == array && has_layout(inputs_[i], *contents_[i].layout)) return input(i, path);
    }
    graph::NodePtr node = pending_node(array);
    require(node != nullptr && array->result_index == 0);
    const graph::Signature& signature = *node->signature;
    const hlo::Type& type = signature.results[0]->type;
    graph::append(formula_.key_, signature.id);
    if (type.numel() == 0) return {Term::Kind::Empty, 0, node->signature};
    require(keeps_precision(scalar_type_of(type.dtype)));
    if (signature.op == "aten::as_strided") return columns(*node, path);
    if (signature.op == "aten::_to_copy" || signature.op == "lazuli::optimization_barrier")
      return term_of(node->operands[0], path);

    auto known = kArithmetic.find(signature.op);
    require(known != kArithmetic.end() && !signature.schema.ends_with("_mode"));
    Term term{Term::Kind::Arithmetic, 0, node->signature};
    for (const ArrayPtr& operand : node->operands) term.operands.push_back(term_of(operand, path + known->second));
    return term;
  }

  void follow(const torch::autograd::Edge& edge, std::string path) {
    if (!edge.is_valid()) return;
    if (auto found = std::ranges::find(edges_, edge); found != edges_.end()) {
      differentiated_.emplace(found - edges_.begin(), path);
      return;
    }
    std::string name = derivative_name(*edge.function);
    require(++terms_ <= 2 * kMostTerms && !name.empty());
    formula_.backward_nodes_.push_back(edge.function.get());
    if (c10::multiply_integers(edge.function->input_metadata(edge.input_nr).shape_as_dim_vector()) == 0) return;
    if (std::ranges::any_of(kArithmetic, [&](const auto& op) { return op.second == name; })) path += name;
    for (const torch::autograd::Edge& next : edge.function->next_edges()) follow(next, path);
  }

  // A `detach` takes a path away, and a write under `no_grad` an op.
  bool autograd_saw_all() const { return computed_ == differentiated_; }

 private:
  using Paths = std::multiset<std::pair<size_t, std::string>>;

  Term number(const graph::Number& value) {
    require(value.real.imag() == 0);
    value.append_to(formula_.key_ += 'n');
    double real = hlo::is_floating(value.dtype) ? value.real.real() : static_cast<double>(value.integer);
    return {.kind = Term::Kind::Number, .number = formula_.numbers_.emplace_back(real)};
  }

  Term input(size_t i, const std::string& path) {
    graph::append(formula_.key_ += 'i', i);
    if (edges_[i].is_valid()) computed_.emplace(i, path);
    return {Term::Kind::Input, static_cast<int64_t>(i)};
  }

  Term columns(const graph::Node& node, const std::string& path) {
    const Geometry& view = *node.signature->get<graph::View>();
    auto term = [&](int64_t start, Term whole) -> Term {
      graph::append(formula_.key_, start);
      return {Term::Kind::Columns, start, node.signature, {std::move(whole)}};
    };
    for (size_t i = 0; i < inputs_.size(); ++i) {
      if (contents_[i].array != node.operands[0]) continue;
      if (auto start = start_in_rows(view, node.offset - inputs_[i].storage_offset(), geometry_of(inputs_[i])))
        return term(*start, input(i, path));
    }
    if (auto start = start_in_rows(view, node.offset, node.signature->operands[0]))
      return term(*start, term_of(node.operands[0], path));
    throw NoFormula();
  }

  // Rounding to any other dtype is a part of what the layer computes.
  bool keeps_precision(at::ScalarType type) const {
    auto has_it = [&](const at::Tensor& each) { return each.is_floating_point() && each.scalar_type() == type; };
    return type == at::kFloat || type == at::kDouble || std::ranges::any_of(inputs_, has_it);
  }

  Formula& formula_;
  const Tensors& inputs_;
  std::vector<Content> contents_;
  std::vector<torch::autograd::Edge> edges_;
  Paths computed_, differentiated_;
  int terms_ = 0;
};

std::optional<Formula> Formula::of(const at::Tensor& result, const Tensors& inputs) {
  Formula formula;
  formula.result_ = result;
  Reader reader(formula, inputs);
  try {
    formula.root_ = std::make_shared<Term>(reader.term_of(read(result), ""));
    if (result.requires_grad()) reader.follow(torch::autograd::impl::gradient_edge(result), "");
    require(!at::GradMode::is_enabled() || reader.autograd_saw_all());
  } catch (const NoFormula&) {
    return std::nullopt;
  }
  for (const at::Tensor& input : inputs) {
    graph::append(formula.key_, input.dim());
    for (int64_t size : input.sizes()) graph::append(formula.key_, size);
  }
  return formula;
}

at::Tensor Formula::evaluate(const Tensors& inputs) const {
  CleanState clean;
  return root_->evaluate(inputs);
}

at::Tensor Formula::replaced_by(const at::Tensor& equal) const {
  TORCH_CHECK(equal.is_xla() && equal.sizes() == result_.sizes() && equal.dtype() == result_.dtype(),
              "a formula's replacement should be like its result, ", result_.toString(), result_.sizes(), ", but is ",
              equal.toString(), equal.sizes());
  return Either::apply(result_, equal, &backward_nodes_);
}

std::pair<std::string, Tensors> producer_of(const at::Tensor& tensor) {
  graph::NodePtr node = pending_node(read(tensor));
  auto known = node ? kArithmetic.find(node->signature->op) : kArithmetic.end();
  const auto& derivative = tensor.grad_fn();
  if (known == kArithmetic.end() || (derivative && derivative_name(*derivative) != known->second)) return {};
  Tensors operands;
  for (size_t i = 0; i < node->operands.size() && !node->operands[i]->number; ++i) {
    at::Tensor operand = make_tensor(node->operands[i], node->signature->operands[i].type);
    if (derivative && i < derivative->num_outputs() && derivative->next_edge(i).is_valid())
      torch::autograd::impl::set_gradient_edge(operand, derivative->next_edge(i));
    operands.push_back(std::move(operand));
  }
  return {known->first, operands};
}

}  // namespace lazuli
