// linear, matmul and einsum as N-d contractions. ATen would flatten their leading dimensions into a matrix, which mixes
// sharded axes and stops shardings from propagating.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/einsum_native.h>
#include <ATen/ops/linear_native.h>
#include <ATen/ops/matmul_native.h>

#include <algorithm>

#include "device/ops/whole_op.h"
#include "stablehlo/movement.h"

namespace lazuli {
namespace {

using at::Tensor;

constexpr std::string_view kLetters = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";

// Each operand is needed only for the other's gradient.
bool uses_other_factor(size_t position, size_t first, const std::vector<bool>& needed) {
  return (position == first && needed[first + 1]) || (position == first + 1 && needed[first]);
}

// An einsum operand: a tensor with a label for each dimension.
struct Term {
  Tensor tensor;
  std::string labels;

  bool has(char label) const { return labels.find(label) != std::string::npos; }
  int64_t dim(char label) const { return static_cast<int64_t>(labels.find(label)); }
};

Term contract(const Term& a, const Term& b, const std::string& result) {
  static const c10::OperatorHandle kOp = find_op("lazuli::einsum");
  return {call_op(kOp, {a.labels + ',' + b.labels + "->" + result, a.tensor, b.tensor})[0], result};
}

std::array<std::string, 3> split_equation(std::string_view equation) {
  size_t comma = equation.find(',');
  size_t arrow = equation.find("->");
  return {std::string(equation.substr(0, comma)), std::string(equation.substr(comma + 1, arrow - comma - 1)),
          std::string(equation.substr(arrow + 2))};
}

Tensor einsum_meta(std::string_view equation, const Tensor& a, const Tensor& b) {
  auto [left, right, result] = split_equation(equation);
  c10::DimVector sizes;
  for (char label : result) {
    const Term& owner = left.find(label) != std::string::npos ? Term{a, left} : Term{b, right};
    sizes.push_back(owner.tensor.size(owner.dim(label)));
  }
  return meta_tensor(sizes, a.scalar_type());
}

const Derivative kEinsumDerivative{
    .backward =
        [](const Derivative::Context& call) {
          auto [left, right, result] = split_equation(call.arguments[0].toStringView());
          Term grad{call.grad, result};
          Tensors grads(3);
          if (call.needed[1]) grads[1] = contract(grad, {call.arguments[2].toTensor().conj(), right}, left).tensor;
          if (call.needed[2]) grads[2] = contract({call.arguments[1].toTensor().conj(), left}, grad, right).tensor;
          return grads;
        },
    .plain = [](Arguments a) { return at::native::einsum(a[0].toStringView(), {a[1].toTensor(), a[2].toTensor()}); },
    .uses = [](size_t position, const std::vector<bool>& needed) { return uses_other_factor(position, 1, needed); },
};

// Replaces "..." with one label for each of the `count` dimensions that it covers: the last of `spare`.
std::optional<std::string> expand_ellipsis(std::string labels, const std::string& spare, int64_t count) {
  size_t dots = labels.find("...");
  if (count < 0 || count > std::ssize(spare) || (dots == std::string::npos && count != 0)) return std::nullopt;
  if (dots != std::string::npos) labels.replace(dots, 3, spare.substr(spare.size() - count));
  return labels.find_first_not_of(kLetters) == std::string::npos ? std::optional(labels) : std::nullopt;
}

struct Equation {
  std::vector<Term> terms;
  std::string result;
};

std::optional<Equation> parse(std::string text, at::TensorList tensors) {
  std::erase(text, ' ');
  std::string spare(kLetters);
  std::erase_if(spare, [&](char letter) { return text.find(letter) != std::string::npos; });
  size_t arrow = text.find("->");
  std::string inputs = text.substr(0, arrow);
  if (std::ranges::count(inputs, ',') + 1 != std::ssize(tensors)) return std::nullopt;

  Equation equation;
  int64_t broadcast_dims = 0;
  std::istringstream stream(inputs + ',');
  for (const Tensor& tensor : tensors) {
    std::string labels;
    std::getline(stream, labels, ',');
    int64_t covered = tensor.dim() - std::ssize(labels) + std::ranges::count(labels, '.');
    std::optional<std::string> expanded = expand_ellipsis(labels, spare, covered);
    if (!expanded) return std::nullopt;
    equation.terms.push_back({tensor, *expanded});
    broadcast_dims = std::max(broadcast_dims, covered);
  }
  std::string result = arrow == std::string::npos ? "..." : text.substr(arrow + 2);
  for (char letter : kLetters) {
    if (arrow == std::string::npos && std::ranges::count(inputs, letter) == 1) result += letter;
    if (std::ranges::count(result, letter) > std::min<int64_t>(std::ranges::count(inputs, letter), 1))
      return std::nullopt;
  }
  std::optional<std::string> expanded =
      expand_ellipsis(result, spare, result.find("...") == std::string::npos ? 0 : broadcast_dims);
  if (!expanded) return std::nullopt;
  equation.result = *expanded;
  return equation;
}

// Takes diagonals and drops the dimensions that broadcast, so that each label has one place in a term and one size.
bool normalize(std::vector<Term>& terms) {
  std::map<char, int64_t> sizes;
  for (Term& term : terms) {
    for (size_t i = 0; i < term.labels.size();) {
      char label = term.labels[i];
      auto here = static_cast<int64_t>(i);
      size_t again = term.labels.find(label, i + 1);
      int64_t size = term.tensor.size(here);
      if (again != std::string::npos) {
        if (size != term.tensor.size(static_cast<int64_t>(again))) return false;
        term.tensor = term.tensor.diagonal(0, here, static_cast<int64_t>(again));
        term.labels.erase(again, 1).erase(i, 1).push_back(label);
        continue;
      }
      int64_t& known = sizes.try_emplace(label, size).first->second;
      if (known == 1) known = size;
      if (size != known && size != 1) return false;
      ++i;
    }
  }
  for (Term& term : terms) {
    for (char label : std::string(term.labels)) {
      if (term.tensor.size(term.dim(label)) == sizes[label]) continue;
      term.tensor = term.tensor.squeeze(term.dim(label));
      std::erase(term.labels, label);
    }
  }
  return true;
}

Term sum_all_but(Term term, const std::string& wanted) {
  c10::DimVector dims;
  for (char label : term.labels) {
    if (wanted.find(label) == std::string::npos) dims.push_back(term.dim(label));
  }
  if (!dims.empty()) term.tensor = term.tensor.sum(dims);
  std::erase_if(term.labels, [&](char label) { return wanted.find(label) == std::string::npos; });
  return term;
}

// Eager multiplies batches of matrices, so it merges the batch's dimensions, the term's own, and the summed ones.
Term as_eager_saves(Term term, const Term& other, const std::string& result) {
  if (!at::GradMode::is_enabled() || !other.tensor.requires_grad()) return term;
  std::array<hlo::Ints, 3> groups;
  for (char label : term.labels) {
    groups.at(result.find(label) == std::string::npos ? 2 : other.has(label) ? 0 : 1).push_back(term.dim(label));
  }
  if (groups[2].empty()) return term;  // Then it is a plain multiplication.
  term.tensor = copy_unless_viewable(term.tensor, hlo::concat(hlo::concat(groups[0], groups[1]), groups[2]),
                                     {std::ssize(groups[0]), std::ssize(groups[1]), std::ssize(groups[2])});
  return term;
}

// `path` holds pairs of positions, as opt_einsum gives them: each pair is taken out, and its product goes last.
std::optional<Tensor> try_einsum(std::string_view text, at::TensorList tensors, at::OptionalIntArrayRef path) {
  auto fits = [&](const Tensor& t) {
    return can_stay_whole({t}) && t.dtype() == tensors[0].dtype() && (t.is_floating_point() || t.is_complex());
  };
  if (tensors.size() < 2 || !std::ranges::all_of(tensors, fits) || (path && path->size() != 2 * (tensors.size() - 1)))
    return {};
  std::optional<Equation> equation = parse(std::string(text), tensors);
  if (!equation || !normalize(equation->terms)) return {};

  std::vector<Term>& terms = equation->terms;
  for (size_t step = 0; terms.size() > 1; ++step) {
    auto [i, j] = std::minmax({path ? (*path)[2 * step] : 0, path ? (*path)[2 * step + 1] : 1});
    if (i < 0 || i == j || j >= std::ssize(terms)) return {};
    Term a = terms[i];
    Term b = terms[j];
    terms.erase(terms.begin() + j);
    terms.erase(terms.begin() + i);
    std::string wanted = equation->result;
    for (const Term& term : terms) wanted += term.labels;
    std::string labels;
    for (char label : wanted) {
      if ((a.has(label) || b.has(label)) && labels.find(label) == std::string::npos) labels += label;
    }
    a = sum_all_but(a, wanted + b.labels);
    b = sum_all_but(b, wanted + a.labels);
    Term product = contract(as_eager_saves(a, b, labels), as_eager_saves(b, a, labels), labels);
    terms.insert(path ? terms.end() : terms.begin(), product);
  }
  return terms[0].tensor;
}

Tensor einsum(std::string_view equation, at::TensorList tensors, at::OptionalIntArrayRef path) {
  std::optional<Tensor> result = try_einsum(equation, tensors, path);
  return result ? *result : at::native::einsum(equation, tensors, path);
}

Tensor matmul(const Tensor& a, const Tensor& b) {
  std::optional<Tensor> result;
  if (std::max(a.dim(), b.dim()) > 2 && std::min(a.dim(), b.dim()) > 0 && can_stay_whole({a, b}) &&
      a.size(-1) == b.size(b.dim() == 1 ? 0 : -2)) {
    const char* with_matrix = b.dim() == 1 ? "...ik,k->...i" : "...ik,...kj->...ij";
    // Eager copies a batch of matrices to broadcast it.
    auto batch = [](const Tensor& t) { return t.sizes().slice(0, std::max<int64_t>(t.dim() - 2, 0)); };
    auto operand = [&](const Tensor& t, const Tensor& other) {
      bool stretched = c10::multiply_integers(batch(t)) > 1 && !at::is_expandable_to(batch(other), batch(t));
      return stretched ? copy_to_save(t) : t;
    };
    result = try_einsum(a.dim() == 1 ? "k,...kj->...j" : with_matrix, {operand(a, b), operand(b, a)}, std::nullopt);
  }
  return result ? *result : at::native::matmul(a, b);
}

Tensor linear_meta(const Tensor& input, const Tensor& weight, const OptionalTensor& /*bias*/) {
  c10::DimVector sizes(input.sizes());
  sizes.back() = weight.size(0);
  return meta_tensor(sizes, input.scalar_type());
}

std::tuple<Tensor, Tensor, Tensor> linear_backward_meta(const Tensor& /*grad*/, const Tensor& input,
                                                        const Tensor& weight, std::array<bool, 3> mask) {
  auto gradient = [&](bool wanted, c10::IntArrayRef sizes) {
    return wanted ? meta_tensor(sizes, input.scalar_type()) : Tensor();
  };
  return {gradient(mask[0], input.sizes()), meta_like(weight, mask[1]), gradient(mask[2], weight.size(0))};
}

Tensor linear_on_cpu(const Tensor& input, const Tensor& weight, const OptionalTensor& bias) {
  return at::native::linear(is_present(bias) ? input.contiguous() : input, weight, bias);  // That rounds only once.
}

std::tuple<Tensor, Tensor, Tensor> linear_backward_on_cpu(const Tensor& grad, const Tensor& input, const Tensor& weight,
                                                          std::array<bool, 3> mask) {
  int64_t count = c10::multiply_integers(input.sizes().slice(0, input.dim() - 1));
  Tensor rows = grad.reshape({count, weight.size(0)});
  return {mask[0] ? rows.mm(weight).view(input.sizes()) : Tensor(),
          mask[1] ? rows.t().mm(input.reshape({count, weight.size(1)})) : Tensor(), mask[2] ? rows.sum(0) : Tensor()};
}

const Derivative kLinearDerivative{
    .backward =
        [](const Derivative::Context& call) {
          static const c10::OperatorHandle kOp = find_op("lazuli::linear_backward");
          return call_op(kOp, {call.grad, call.arguments[0], call.arguments[1],
                               c10::List<bool>({call.needed[0], call.needed[1], call.needed[2]})});
        },
    .plain =
        [](Arguments a) { return at::native::linear(a[0].toTensor(), a[1].toTensor(), a[2].toOptional<Tensor>()); },
    .uses = [](size_t position, const std::vector<bool>& needed) { return uses_other_factor(position, 0, needed); },
};

Tensor linear(const Tensor& input, const Tensor& weight, const OptionalTensor& bias) {
  static const c10::OperatorHandle kOp = find_op("lazuli::linear");
  bool whole = can_stay_whole_on_shards({input, weight, bias}) && input.is_floating_point() &&
               input.dtype() == weight.dtype() && input.dim() > 0 && weight.dim() == 2 &&
               input.size(-1) == weight.size(1) &&
               (!is_present(bias) || (bias->dtype() == input.dtype() && bias->sizes() == weight.sizes().slice(0, 1)));
  if (!whole) return at::native::linear(input, weight, bias);
  Tensor rows =
      input.is_contiguous() ? input : copy_unless_viewable(input, hlo::range(0, input.dim()), {input.dim() - 1, 1});
  return call_op(kOp, {rows, weight, bias})[0];
}

TORCH_LIBRARY_FRAGMENT(lazuli, m) {
  // The equation is explicit, no label repeats within a term, and each is in at least two of the three terms.
  m.def("einsum(str equation, Tensor a, Tensor b) -> Tensor", torch::dispatch(c10::kMeta, einsum_meta));
  m.impl("einsum", c10::kCPU, [](std::string_view equation, const Tensor& a, const Tensor& b) {
    return at::native::einsum(equation, {a, b});
  });
  m.impl("einsum", c10::kAutograd, differentiate(kEinsumDerivative));
  m.def("linear(Tensor input, Tensor weight, Tensor? bias) -> Tensor", torch::dispatch(c10::kMeta, linear_meta));
  m.impl("linear", c10::kCPU, linear_on_cpu);
  m.impl("linear", c10::kAutograd, differentiate(kLinearDerivative));
  m.def(
      "linear_backward(Tensor grad_output, Tensor input, Tensor weight, bool[3] output_mask) -> (Tensor, Tensor, "
      "Tensor)",
      torch::dispatch(c10::kMeta, linear_backward_meta));
  m.impl("linear_backward", c10::kCPU, linear_backward_on_cpu);
}

FRONT_END("einsum", einsum)
FRONT_END("matmul", matmul)
FRONT_END("linear", linear)

}  // namespace
}  // namespace lazuli
