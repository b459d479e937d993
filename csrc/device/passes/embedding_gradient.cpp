// Adds an embedding's gradient to another where it lies, so that no second table exists. Autograd has this sum for an
// embedding that is tied to the head, and for one whose gradient is accumulated:
//
//   add(sum, embedding_dense_backward(g, index))  ->  index_add(sum, 0, index, g)
#include <ATen/ops/embedding.h>
#include <ATen/ops/where.h>

#include "device/passes/replacement.h"
#include "graph/ir/kernel.h"

namespace lazuli {
namespace {

using graph::Rewrite;

// A narrower table would round after each row.
bool is_sparse_gradient(const graph::Signature& signature) {
  return signature.op == "aten::embedding_dense_backward" && signature.results[0]->type.dtype == hlo::DType::F32 &&
         !signature.aten->prototype[4].toBool() && signature.operands[0].type.numel() > 0 &&
         hlo::is_small_part(signature.operands[0].type.numel(), signature.results[0]->type.numel());
}

bool is_plain_sum(const graph::Signature& signature, const hlo::Type& type) {
  return signature.schema == "aten::add.Tensor" && signature.operands.size() == 2 &&
         signature.aten->prototype[2].toScalar().equal(1) && signature.operands[0].type == type &&
         signature.operands[1].type == type;
}

void add_in_place(Rewrite& rewrite, size_t gradient, size_t sum) {
  const Stack& arguments = rewrite.signature(gradient).aten->prototype;
  int64_t size = arguments[2].toInt();
  int64_t padding = arguments[3].toInt();
  Key key;
  key.add({size, padding});
  auto without_padding = [&](const Tensors& x) -> Tensors {
    at::Tensor yes = x[0].flatten()[0].eq(x[0].flatten()[0]);  // A formula can have no numbers.
    at::Tensor counts = yes.expand({size, 1}).clone();
    if (padding >= 0 && padding < size) counts[padding].logical_not_();
    at::Tensor rows = at::where(at::embedding(counts, x[0]), x[1], yes.logical_not().to(x[1].dtype()));
    return {x[0].flatten(), rows.reshape({x[0].numel(), -1})};
  };
  std::vector<int> parts{rewrite.new_value(), rewrite.new_value()};
  ValueIds operands{rewrite.operand(gradient, "indices"), rewrite.operand(gradient, "grad_output")};
  Replacement("lazuli::embedding_rows", key, operands, rewrite, without_padding).put(rewrite, gradient, parts);
  Replacement("lazuli::add_rows", {}, {rewrite.operand(sum, "self"), parts[0], parts[1]}, rewrite,
              [](const Tensors& x) -> Tensors { return {x[0].index_add(0, x[1], x[2])}; })
      .put(rewrite, sum, {rewrite.result(sum)});
}

void add_embedding_gradients_in_place(Rewrite& rewrite, const Settings& settings) {
  for (size_t i = 0; i < rewrite.graph().instructions.size(); ++i) {
    const graph::Signature& signature = rewrite.signature(i);
    int table = rewrite.result(i);
    if (!is_sparse_gradient(signature) || !rewrite.producer(table) || rewrite.is_output(table)) continue;
    std::vector<size_t> readers = rewrite.readers(table);
    if (readers.size() != 1) continue;
    const graph::Signature& sum = rewrite.signature(readers[0]);
    auto is_ours = [&](const graph::Signature& each) {
      return !is_replaced(settings, each) && !is_composite(settings, each);
    };
    if (is_plain_sum(sum, signature.results[0]->type) && rewrite.operand(readers[0], "self") != table &&
        is_ours(signature) && is_ours(sum))
      add_in_place(rewrite, i, readers[0]);
  }
}

[[maybe_unused]] const bool kAddsInPlace = graph::register_pass({is_sparse_gradient, add_embedding_gradients_in_place});

}  // namespace
}  // namespace lazuli
