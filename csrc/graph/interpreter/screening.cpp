#include "graph/interpreter/screening.h"

#include <ATen/ExpandUtils.h>
#include <ATen/WrapDimUtils.h>
#include <ATen/ops/aminmax.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/where.h>

#include <algorithm>
#include <map>
#include <ranges>

#include "stablehlo/movement.h"

namespace lazuli::graph {

using at::Tensor;

/// A call's arguments by their names, and what is required of them so far.
class ScreeningRule::Call {
 public:
  Call(const Signature& signature, const Tensors& operands) : signature(signature), operands_(operands) {}

  const c10::IValue& constant(std::string_view name) const { return signature.aten->prototype[index_of(name)]; }
  const std::vector<int>& positions(std::string_view name) const {
    return signature.arguments[index_of(name)].operands;
  }
  const Tensor& operand(int position) const { return operands_[position]; }
  /// A Python number is a scalar on the host.
  Tensor operator[](std::string_view name) const {
    const std::vector<int>& found = positions(name);
    if (!found.empty()) return operands_[found[0]];
    c10::Scalar number = constant(name).isTensor() ? constant(name).toTensor().item() : constant(name).toScalar();
    return at::scalar_tensor(number, number.type());
  }
  bool is_number(std::string_view name) const { return !constant(name).isNone(); }

  void require(const Tensor& condition) {
    found.conditions.push_back(condition.dim() == 0 ? condition : condition.all());
  }
  void require_range(const Tensor& values, int64_t low, int64_t limit) {
    if (values.numel() == 0) return;
    Tensor distinct = values;  // An index is often expanded along the features.
    for (int64_t dim = 0; dim < values.dim(); ++dim) {
      if (values.stride(dim) == 0) distinct = distinct.narrow(dim, 0, 1);
    }
    auto [least, greatest] = at::aminmax(distinct.to(at::kLong));
    require(least.ge(low));
    require(greatest.lt(limit));
    found.is_declined = found.is_declined || limit <= 0;
  }
  /// In `[0, limit)`, or if they may count from the end, in `[-limit, limit)`.
  void require_indices(int position, int64_t limit, bool wraps = false) {
    require_range(operands_[position], wraps ? -limit : 0, limit);
    found.indices.push_back(position);
  }
  void require_indices(std::string_view name, int64_t limit, bool wraps = false) {
    require_indices(positions(name)[0], limit, wraps);
  }

  const Signature& signature;
  Screening found;

 private:
  size_t index_of(std::string_view name) const { return signature.aten->schema->argumentIndexWithName(name).value(); }

  const Tensors& operands_;
};

namespace {

using Call = ScreeningRule::Call;

template <bool kWraps>
void along_dim(Call& call) {
  const Tensor& x = call.operand(0);
  if (x.dim() > 0) call.found.dims = {at::maybe_wrap_dim(call.constant("dim").toInt(), x.dim())};
  call.require_indices("index", x.dim() == 0 ? 1 : x.size(call.found.dims[0]), kWraps);
}

void subscripts(Call& call) {
  for (int64_t dim = 0; int position : call.positions("indices")) {
    if (position >= 0) {
      call.require_indices(position, call.operand(0).size(dim), true);
      call.found.dims.push_back(dim);
    }
    ++dim;
  }
}

void elements(Call& call) {
  call.require_indices("index", call.operand(0).numel(), true);
  call.found.dims = hlo::range(0, call.operand(0).dim());
}

void enough_source(Call& call) {
  Tensor mask = call["mask"].expand(at::infer_size(call["self"].sizes(), call["mask"].sizes()));
  call.require(mask.sum().le(call["source"].numel()));
  call.found.indices = {call.positions("mask")[0]};
}

void require_classes(Call& call, int64_t count) {
  Tensor target = call["target"];
  if (target.is_floating_point()) return;
  target = target.to(at::kLong);
  call.require_range(target.masked_fill(target.eq(call.constant("ignore_index").toInt()), 0), 0, count);
  call.found.indices = {call.positions("target")[0]};
}

void classes(Call& call) { require_classes(call, call["self"].size(call["self"].dim() == 1 ? 0 : 1)); }
void classes_of_weight(Call& call) { require_classes(call, call["linear_weight"].size(0)); }

void alignments(Call& call) {
  Tensor log_probs = call["log_probs"];
  call.require_indices("targets", log_probs.size(2));
  call.require_indices("input_lengths", log_probs.size(0) + 1);
  call.require_indices("target_lengths", call["targets"].size(1) + 1);
}

void is_true(Call& call) { call.require(call["condition"]); }

// Only a triangle of a Hermitian matrix is read.
void finite_matrix(Call& call) {
  Tensor a = call["A"];
  if (call.signature.op == "aten::_linalg_eigh") a = call.constant("UPLO").toStringView() == "L" ? a.tril() : a.triu();
  call.require(a.isfinite());
  call.found.indices = {call.positions("A")[0]};
}

// No pivot is 0, so there is nothing that could take the place of a bad one.
void pivots(Call& call) {
  if (call.signature.checks) call.require_range(call.operand(1), 1, call.operand(0).size(-2) + 1);
  call.found.is_declined = call.found.is_declined || !call.operand(0).is_cpu();
}

void probabilities(Call& call) {
  for (const char* name : {"self", "target"}) {
    call.require(call[name].clamp(0, 1).eq(call[name]));
    call.found.indices.push_back(call.positions(name)[0]);
  }
}

void rows(Call& call) {
  bool has_table = call.signature.aten->schema->argumentIndexWithName("weight").has_value();
  call.require_indices("indices", has_table ? call["weight"].size(0) : call.constant("num_weights").toInt());
}

void bags(Call& call) {
  rows(call);
  Tensor offsets = call["offsets"];
  call.require_indices("offsets", call["indices"].numel() + 1);
  if (offsets.numel() == 0) return;
  call.require(offsets[0].eq(0));
  call.require(offsets.diff().ge(0));
}

// The result is the image, in unpooling as in the backward ops.
template <int kRank>
void pixels(Call& call) {
  const hlo::Ints& shape = call.signature.results[0]->type.shape;
  call.require_indices("indices", c10::multiply_integers(shape.end() - kRank, shape.end()));
}

// The processor also traps when the lowest integer is divided by -1, which would end the process.
void divisor(Call& call) {
  if (!call.signature.checks && !call.signature.checks_numbers) return;
  DType dtype = call.signature.results[0]->type.dtype;
  Tensor other = call["other"].to(scalar_type_of(dtype));
  bool can_overflow = dtype == DType::I64 || dtype == DType::I32;
  if (call.is_number("other")) {
    auto value = other.item<int64_t>();
    call.found.is_declined = value == 0 || (value == -1 && can_overflow);
    return;
  }
  call.found.divisor = call.positions("other")[0];
  call.found.divisor_type = other.scalar_type();
  call.found.traps = other.eq(0);
  call.require(other.ne(0));
  if (!can_overflow) return;
  Tensor is_lowest = call["self"].to(other.scalar_type()).eq(dtype == DType::I64 ? INT64_MIN : INT32_MIN);
  call.found.traps = call.found.traps.logical_or(other.eq(-1).logical_and(is_lowest));
}

void repeats(Call& call) {
  call.require(call["repeats"].ge(0));
  call.require(call["repeats"].sum().eq(call.signature.results[0]->type.numel()));
}

// If the range is left to the data, ATen reads it.
void bin_range(Call& call) {
  auto low = call["min"].item<double>();
  auto high = call["max"].item<double>();
  call.found.is_declined = !std::isfinite(low) || !std::isfinite(high) || low >= high;
}

void group_ends(Call& call) {
  if (call.positions("offs").empty() || call.positions("offs")[0] < 0) return;
  call.require(call["offs"].ge(0));
  call.require(call["offs"].diff().ge(0));
}

}  // namespace

const ScreeningRule* ScreeningRule::of(const std::string& op) {
  static const auto& rules = *[] {
    auto* by_name = new std::map<std::string, ScreeningRule>;
    auto add = [&](std::string_view ops, ScreeningRule rule) {
      for (auto name : std::views::split(ops, ' ')) (*by_name)[{name.begin(), name.end()}] = rule;
    };
    add("index_add index_copy index_reduce scatter scatter_add scatter_reduce", {along_dim<false>});
    add("index_select gather", {along_dim<false>, true});
    add("index_fill", {along_dim<true>});
    add("index_put _unsafe_index_put _index_put_impl", {subscripts});
    add("index _unsafe_index", {subscripts, true});
    add("put", {elements});
    add("take", {elements, true});
    add("masked_scatter", {enough_source});
    add("cross_entropy_loss", {classes});
    add("cross_entropy_loss_backward nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward",
        {classes, true});
    add("linear_cross_entropy linear_cross_entropy_backward", {classes_of_weight});
    add("ctc_loss", {alignments});
    add("assert_async", {is_true});
    add("_linalg_eigh _linalg_svd", {finite_matrix});
    add("linalg_lu_solve lu_unpack", {pivots});
    add("binary_cross_entropy", {probabilities, true});
    add("embedding", {rows, true});
    add("embedding_dense_backward", {rows});
    add("_embedding_bag _embedding_bag_forward_only", {bags});
    add("_embedding_bag_backward _embedding_bag_per_sample_weights_backward", {bags, true});
    add("max_unpool2d max_pool2d_with_indices_backward adaptive_max_pool2d_backward", {pixels<2>, true});
    add("max_unpool3d max_pool3d_with_indices_backward adaptive_max_pool3d_backward", {pixels<3>, true});
    add("div floor_divide fmod remainder", {divisor});
    add("repeat_interleave", {repeats});
    add("histc", {bin_range, true});
    add("_grouped_mm", {group_ends});
    return by_name;
  }();
  auto found = rules.find(op.substr(op.find("::") + 2));
  return found != rules.end() ? &found->second : nullptr;
}

Screening ScreeningRule::operator()(const Signature& signature, const Tensors& operands) const {
  Call call(signature, operands);
  screen(call);
  return std::move(call.found);
}

bool Screening::holds() const {
  auto is_met = [](const Tensor& condition) { return condition.item<bool>(); };
  return !is_declined && std::ranges::all_of(conditions, is_met) && !(traps.defined() && is_met(traps.any()));
}

Tensor Screening::passed() const {
  Tensor all;
  for (const Tensor& condition : conditions) all = all.defined() ? all.logical_and(condition) : condition;
  return all;
}

void Screening::disarm(Tensors& operands, const Tensor& valid) const {
  if (traps.defined()) operands[divisor] = at::where(traps, 1, operands[divisor].to(divisor_type));
  for (size_t i = 0; valid.defined() && i < indices.size(); ++i) {
    Tensor& operand = operands[indices[i]];
    operand = operand.is_floating_point() || operand.is_complex() ? at::where(valid, operand, 0) : operand.mul(valid);
  }
}

bool takes_indices(const Signature& signature) {
  auto is_integer = [&](int position) {
    return position >= 0 && hlo::is_integer(signature.operands[position].type.dtype);
  };
  return std::ranges::any_of(signature.arguments, [&](const Argument& argument) {
    auto is_in_name = [&](const char* word) { return argument.name.find(word) != std::string::npos; };
    return argument.kind != Argument::Kind::Number && std::ranges::any_of(argument.operands, is_integer) &&
           std::ranges::any_of(std::array{"ind", "target", "offs", "sorter"}, is_in_name);
  });
}

}  // namespace lazuli::graph
