// Joins a Linear and the cross entropy after it, so that neither the logits nor their gradient exist whole:
//
//   cross_entropy(rows(linear(x, w, b)), t)  ->  linear_cross_entropy(rows(x), w, b, t)
//   linear_backward(unrows(cross_entropy_backward(g, rows(linear(x, w, b)), t)), x, w)
//                                            ->  dx, dw, db = linear_cross_entropy_backward(g, rows(x), w, b, t)
//                                                unrows(dx), dw, db
//
// Where a graph has both, the second also gives the loss, so no product is computed twice. Logits that must exist
// anyway are its operand.
#include <ATen/ops/arange.h>

#include "device/passes/replacement.h"
#include "device/passes/row_views.h"
#include "device/record/operators.h"
#include "graph/ir/kernel.h"
#include "stablehlo/movement.h"

namespace lazuli {
namespace {

using at::Tensor;
using graph::Rewrite;

constexpr int64_t kLeastLogits = 1 << 18;  // Fewer fit the cache.
constexpr std::string_view kLoss = "lazuli::cross_entropy_loss";
constexpr std::string_view kLossBackward = "lazuli::cross_entropy_loss_backward";

// With class indices for targets.
bool is_large_loss(const graph::Signature& signature) {
  if (signature.op != kLoss && signature.op != kLossBackward) return false;
  size_t logits = signature.op == kLoss ? 0 : 1;
  const hlo::Type& type = signature.operands[logits].type;
  return type.numel() >= kLeastLogits && type.rank() > 1 && type.shape[1] > 1 &&
         signature.operands[logits + 1].type.dtype == hlo::DType::I64;
}

// A user who has listed or replaced one of the ops gets it. The default list has the loss, and the joined op too.
bool may_join(const Settings& settings, const graph::Signature& signature) {
  bool is_covered = is_large_loss(signature) && settings.composites.contains("linear_cross_entropy");
  return !is_replaced(settings, signature) && (is_covered || !is_composite(settings, signature)) &&
         (!signature.has_products || signature.allows_tf32 == allows_tf32(at::Float32Op::MATMUL));
}

// A cross entropy or its backward op, and the Linear that it has its logits from, if the graph shows that.
struct Loss {
  Loss(const Rewrite& rewrite, const Settings& settings, size_t instruction)
      : rewrite(rewrite), instruction(instruction), rows(rewrite, *operand("self")) {
    std::optional<size_t> source = rewrite.producer(rows.values()[0]);
    if (!source || rewrite.signature(*source).op != "lazuli::linear") return;
    const graph::Signature& product = rewrite.signature(*source);
    if (may_join(settings, product) && rows.keeps_precision_of(product.results[0]->type.dtype) &&
        product.operands[0].type.numel() > 0)
      linear = source;
  }

  std::optional<int> operand(std::string_view name) const { return rewrite.operand(instruction, name); }
  /// The reduction, the ignored index and the smoothing.
  Arguments options() const {
    const Stack& all = rewrite.signature(instruction).aten->prototype;
    return Arguments(all).slice(all.size() - 3);
  }
  Key key() const {
    Key key;
    key.add({static_cast<int64_t>(rewrite.signature(instruction).id), allows_tf32(at::Float32Op::MATMUL)});
    if (linear) rows.add_to(key);
    return key;
  }
  /// The input's rows, in the order of the targets.
  std::optional<Tensor> select(const Tensor& input, int64_t classes) const {
    std::optional<Rows> selected = rows({input, input.dim() - 1}, classes);
    return selected && selected->dim == 1 ? std::optional(selected->last()) : std::nullopt;
  }

  const Rewrite& rewrite;
  size_t instruction;
  RowViews rows;
  std::optional<size_t> linear;
};

bool have_same_arguments(const Loss& a, const Loss& b) {
  auto is_same = [&](const char* name) { return a.rewrite.are_equal(a.operand(name), b.operand(name)); };
  return std::ranges::all_of(std::array{"self", "target", "weight"}, is_same) && a.options().equals(b.options());
}

// Whether the logits are needed by more than these instructions. Those that autograd holds can stay pending.
bool needs_logits(const Loss& loss, std::set<size_t> joined) {
  const Rewrite& rewrite = loss.rewrite;
  bool defers = rewrite.may_defer() && rewrite.is_output(loss.rows.values().back());
  joined.insert(loss.rows.instructions().begin(), loss.rows.instructions().end());
  return std::ranges::any_of(loss.rows.values(), [&](int id) {
    return (rewrite.is_output(id) && !defers) ||
           !std::ranges::all_of(rewrite.readers(id), [&](size_t reader) { return joined.contains(reader); });
  });
}

void defer_logits(Rewrite& rewrite, const Loss& loss) {
  if (!rewrite.may_defer() || !rewrite.is_output(loss.rows.values().back())) return;
  rewrite.defer({&loss.linear.value(), 1});
  rewrite.defer(loss.rows.instructions());
}

at::ScalarType dtype_of_result(const Rewrite& rewrite, size_t instruction) {
  return scalar_type_of(rewrite.signature(instruction).results[0]->type.dtype);
}

void join_forward(Rewrite& rewrite, const Loss& loss) {
  if (!loss.linear || needs_logits(loss, {loss.instruction})) return;
  auto of_linear = [&](const char* name) { return rewrite.operand(*loss.linear, name); };
  ValueIds operands{of_linear("input"), of_linear("weight"), of_linear("bias"), loss.operand("target"),
                    loss.operand("weight")};
  Replacement joined("lazuli::joined_loss", loss.key(), operands, rewrite, [&](const Tensors& x) -> Tensors {
    static const c10::OperatorHandle kOp = find_op("lazuli::linear_cross_entropy");
    std::optional<Tensor> input = loss.select(x[0], x[1].size(0));
    if (!input) return {};
    Arguments options = loss.options();
    Tensor value = call_op(kOp, {*input, x[1], x[2], x[3], x[4], options[0], options[1], options[2]})[0];
    return {value.to(dtype_of_result(rewrite, loss.instruction))};
  });
  if (!joined) return;
  joined.put(rewrite, loss.instruction, {rewrite.result(loss.instruction)});
  defer_logits(rewrite, loss);
}

// A Linear's backward op, whose gradient comes from a cross entropy's.
class Backward {
 public:
  Backward(Rewrite& rewrite, const Settings& settings, size_t product, RowViews unrows, size_t loss)
      : rewrite_(rewrite), product_(product), unrows_(std::move(unrows)), loss_(rewrite, settings, loss) {
    // Autograd passes zeros for the factor that no gradient needs.
    auto is_same = [&](const char* name, size_t needed_by) {
      return !wants(needed_by) || rewrite.are_equal(rewrite.operand(product, name), factor(name));
    };
    if (loss_.linear &&
        !(is_same("weight", 0) && is_same("input", 1) &&
          rewrite.signature(*loss_.linear).results[0]->type == gradient_type() &&
          rewrite.signature(*loss_.linear).operands[1].type == rewrite.signature(product).operands[2].type))
      loss_.linear.reset();
  }

  /// Takes the loss that it computes too out of `forwards`.
  void join(std::map<size_t, Loss>& forwards) {
    auto forward = std::ranges::find_if(forwards, [&](auto& each) { return have_same_arguments(each.second, loss_); });
    std::set<size_t> joined{loss_.instruction};
    if (forward != forwards.end()) {
      joined.insert(forward->first);
      joined.insert(forward->second.rows.instructions().begin(), forward->second.rows.instructions().end());
    }
    bool has_logits = !loss_.linear || needs_logits(loss_, joined);
    if (!replacement(has_logits, std::nullopt)) return;
    if (forward != forwards.end() && loss_.linear &&
        rewrite_.move_before(*loss_.operand("grad_output"), forward->first) &&
        rewrite_.move_before(*loss_.operand("target"), forward->first) &&
        rewrite_.move_before(loss_.operand("weight").value_or(-1), forward->first)) {
      std::vector<int> gradients = defined_results(rewrite_, product_);
      std::ranges::generate(gradients, [&] { return rewrite_.new_value(); });
      replacement(has_logits, forward->first)
          .put(rewrite_, forward->first, hlo::concat(gradients, {rewrite_.result(forward->first)}));
      forward_values(rewrite_, product_, gradients);
      forwards.erase(forward);
    } else {
      replacement(has_logits, std::nullopt).put(rewrite_, product_, defined_results(rewrite_, product_));
    }
    if (!has_logits) defer_logits(rewrite_, loss_);
  }

 private:
  bool wants(size_t gradient) const { return rewrite_.signature(product_).results[gradient].has_value(); }
  const hlo::Type& gradient_type() const { return rewrite_.signature(product_).operands[0].type; }
  std::optional<int> factor(const char* name) const { return rewrite_.operand(loss_.linear.value_or(product_), name); }

  // Follows the rows' numbers, from 1, through both chains. Each must come back to its place, or be left out. Returns
  // whether the loss has all of them in their order.
  std::optional<bool> follow_rows(int64_t classes) const {
    const hlo::Type& logits = rewrite_.signature(loss_.instruction).results[0]->type;
    hlo::Ints shape = hlo::replace_at(gradient_type().shape, gradient_type().rank() - 1, 1);
    Tensor all = at::arange(1, hlo::product(shape) + 1, at::kLong).view(shape);
    std::optional<Tensor> chosen = loss_.linear ? loss_.select(all, classes) : all;
    if (!chosen || logits.shape[1] != classes || chosen->numel() * classes != logits.numel()) return std::nullopt;
    std::optional<Rows> back = unrows_({chosen->view(hlo::replace_at(logits.shape, 1, 1)), 1}, classes);
    if (!back || back->dim != all.dim() - 1 || back->tensor.eq(all).sum().item<int64_t>() != chosen->numel() ||
        back->tensor.count_nonzero().item<int64_t>() != chosen->numel())
      return std::nullopt;
    return chosen->flatten().equal(all.flatten());
  }

  Replacement replacement(bool has_logits, std::optional<size_t> forward) const {
    std::optional<int> logits = loss_.linear ? loss_.rows.values()[0] : loss_.operand("self");
    ValueIds operands{loss_.operand("grad_output"),
                      factor("input"),
                      factor("weight"),
                      loss_.linear ? factor("bias") : std::nullopt,
                      has_logits ? logits : std::nullopt,
                      loss_.operand("target"),
                      loss_.operand("weight")};
    Key key = loss_.key();
    unrows_.add_to(key);
    key.add({wants(0), wants(1), wants(2), forward.has_value(), loss_.linear.has_value()});
    return {"lazuli::joined_loss_backward", key, operands, rewrite_, [&](const Tensors& x) -> Tensors {
              static const c10::OperatorHandle kOp = find_op("lazuli::linear_cross_entropy_backward");
              int64_t classes = x[2].size(0);
              std::optional<bool> is_in_order = follow_rows(classes);
              if (!is_in_order) return {};
              auto per_target = [&](const Tensor& t) { return t.reshape(hlo::concat(x[5].sizes().vec(), {-1})); };
              Tensor input = loss_.linear ? loss_.select(x[1], classes).value() : per_target(x[1]);
              // A selection of the logits would be a second copy, so those are computed again.
              Tensor known = !has_logits || !*is_in_order ? Tensor() : loss_.linear ? x[4] : x[4].movedim(1, -1);
              Arguments options = loss_.options();
              Tensors results = call_op(
                  kOp, {x[0], input, x[2], x[3], known.defined() ? per_target(known) : known, x[5], x[6], options[0],
                        options[1], options[2], c10::List<bool>({wants(0), wants(1), wants(2), forward.has_value()})});
              if (wants(0)) results[0] = unrows_({results[0].movedim(-1, 1), 1}, classes).value().tensor;
              if (forward) results[3] = results[3].to(dtype_of_result(rewrite_, *forward));
              return results;
            }};
  }

  Rewrite& rewrite_;
  size_t product_;
  RowViews unrows_;
  Loss loss_;
};

void join_linear_and_cross_entropy(Rewrite& rewrite, const Settings& settings) {
  auto is_candidate = [&](size_t i, std::string_view op) {
    const graph::Signature& signature = rewrite.signature(i);
    return signature.op == op && rewrite.producer(rewrite.result(i)) && may_join(settings, signature);
  };
  std::map<size_t, Loss> forwards;
  for (size_t i = 0; i < rewrite.graph().instructions.size(); ++i) {
    if (is_candidate(i, kLoss) && is_large_loss(rewrite.signature(i))) forwards.try_emplace(i, rewrite, settings, i);
    if (!is_candidate(i, "lazuli::linear_backward") || rewrite.signature(i).operands[1].type.numel() == 0) continue;
    RowViews unrows(rewrite, *rewrite.operand(i, "grad_output"));
    std::optional<size_t> source = rewrite.producer(unrows.values()[0]);
    auto is_private = [&](int id) { return !rewrite.is_output(id) && rewrite.readers(id).size() == 1; };
    if (source && is_candidate(*source, kLossBackward) && is_large_loss(rewrite.signature(*source)) &&
        unrows.keeps_precision_of(rewrite.signature(i).operands[0].type.dtype) &&
        std::ranges::all_of(unrows.values(), is_private))
      Backward(rewrite, settings, i, std::move(unrows), *source).join(forwards);
  }
  for (const auto& [instruction, loss] : forwards) join_forward(rewrite, loss);
}

[[maybe_unused]] const bool kJoinsLosses = graph::register_pass({is_large_loss, join_linear_and_cross_entropy});

}  // namespace
}  // namespace lazuli
