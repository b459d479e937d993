// PyTorch leaves open which of several equal elements these ops choose. The lowerings sort stably, so these do too.
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/sort.h>

#include <algorithm>

#include "graph/interpreter/aten_op.h"
#include "runtime/cpu/host_call.h"

namespace lazuli::graph {
namespace {

using at::Tensor;

// For each row, the indices from place `first` to place `end` of its stable order, in which NaN is greatest.
template <typename T>
void select_in_rows(const Tensor& rows, int64_t first, int64_t end, bool descending, const Tensor& indices) {
  using Element = std::pair<T, int64_t>;
  auto is_less = [](T a, T b) { return a < b || (!std::isnan(a) && std::isnan(b)); };
  auto comes_before = [&](const Element& a, const Element& b) {
    if (descending ? is_less(b.first, a.first) : is_less(a.first, b.first)) return true;
    return a.second < b.second && !(descending ? is_less(a.first, b.first) : is_less(b.first, a.first));
  };
  constexpr int64_t kElementsPerTask = 32768;
  int64_t length = rows.size(-1);
  int64_t count = rows.numel() / length;
  int64_t rows_per_task = std::max<int64_t>(kElementsPerTask / length, 1);
  const T* values = rows.const_data_ptr<T>();
  auto* chosen = indices.data_ptr<int64_t>();
  runtime::parallel_for((count + rows_per_task - 1) / rows_per_task, [&](int64_t task) {
    bool are_few = end * 64 <= length;  // A heap of them is then seldom changed.
    std::vector<Element> row(are_few ? end : length);
    for (int64_t r = task * rows_per_task; r < std::min(count, (task + 1) * rows_per_task); ++r) {
      const T* x = values + r * length;
      for (int64_t i = 0; i < std::ssize(row); ++i) row[i] = {x[i], i};
      if (are_few) {
        std::ranges::make_heap(row, comes_before);
        for (int64_t i = end; i < length; ++i) {
          if ((descending ? x[i] <= row[0].first : x[i] >= row[0].first) || !comes_before({x[i], i}, row[0])) continue;
          std::ranges::pop_heap(row, comes_before);
          row.back() = {x[i], i};
          std::ranges::push_heap(row, comes_before);
        }
        std::ranges::sort_heap(row, comes_before);
      } else {
        std::ranges::nth_element(row, row.begin() + end - 1, comes_before);
        std::sort(row.begin() + first, row.begin() + end - 1, comes_before);
      }
      for (int64_t i = first; i < end; ++i) chosen[r * (end - first) + i - first] = row[i].second;
    }
  });
}

Tensor select_on_host(const Tensor& rows, int64_t first, int64_t end, bool descending) {
  hlo::Ints sizes = rows.sizes().vec();
  sizes.back() = end - first;
  Tensor indices = at::empty(sizes, at::kLong);
  auto* in_rows = rows.dtype() == at::kLong    ? select_in_rows<int64_t>
                  : rows.dtype() == at::kFloat ? select_in_rows<float>
                                               : select_in_rows<double>;
  in_rows(rows, first, end, descending, indices);
  return indices;
}

// `first` is 0 or `end - 1`.
Tensors select(const Signature& signature, const Tensor& given, int64_t dim, int64_t first, int64_t end,
               bool descending) {
  Tensor x = (given.dim() == 0 ? given.view(1) : given).movedim(dim, -1);
  if (x.scalar_type() == at::kUInt64) return {};
  at::ScalarType wide = !x.is_floating_point() ? at::kLong : x.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
  Tensor rows = x.to(wide).contiguous();
  Tensor indices = rows.is_cpu() ? select_on_host(rows, first, end, descending)
                                 : std::get<1>(at::sort(rows, true, -1, descending)).slice(-1, first, end);
  auto restore = [&](const Tensor& y) { return y.movedim(-1, dim).reshape(signature.results[0]->type.shape); };
  return {restore(rows.gather(-1, indices).to(x.scalar_type())), restore(indices)};
}

Tensors topk(const Signature& signature, Stack& a, const Tensors& /*operands*/) {
  return select(signature, a[0].toTensor(), a[2].toInt(), 0, a[1].toInt(), a[3].toBool());
}

Tensors kthvalue(const Signature& signature, Stack& a, const Tensors& /*operands*/) {
  return select(signature, a[0].toTensor(), a[2].toInt(), a[1].toInt() - 1, a[1].toInt(), false);
}

Tensors sort(const Signature& /*signature*/, Stack& a, const Tensors& /*operands*/) {
  auto [values, indices] = at::sort(a[0].toTensor(), true, a[a.size() - 2].toInt(), a.back().toBool());
  return {values, indices};
}

// Along an expanded dimension, ATen's kernel reads the wrong elements.
Tensors median(const Signature& signature, Stack& a, const Tensors& /*operands*/) {
  a[0] = a[0].toTensor().contiguous();
  return call_op(*signature.aten->op, std::move(a));
}

// The last of the most frequent value. ATen's own sort has no place for NaN.
Tensors mode(const Signature& signature, Stack& a, const Tensors& /*operands*/) {
  Tensor x = a[0].toTensor();
  int64_t dim = a[1].toInt();
  if (!x.is_cpu() || x.isnan().any().item<bool>()) return {};
  Tensors results = call_op(*signature.aten->op, std::move(a));
  if (x.dim() == 0) return results;
  Tensor rows = x.movedim(dim, -1);
  Tensor values = results[0].dim() == x.dim() ? results[0].movedim(dim, -1) : results[0].unsqueeze(-1);
  Tensor last = rows.eq(values).mul(at::arange(rows.size(-1), at::kLong)).amax(-1, true);
  return {rows.gather(-1, last).movedim(-1, dim).reshape(results[0].sizes()),
          last.movedim(-1, dim).reshape(results[1].sizes())};
}

[[maybe_unused]] const bool kOrderStatistics =
    register_override("aten::topk", {.run = topk}) && register_override("aten::kthvalue", {.run = kthvalue}) &&
    register_override("aten::sort", {.run = sort}) && register_override("aten::mode", {.run = mode}) &&
    register_override("aten::median aten::nanmedian", {.run = median});

}  // namespace
}  // namespace lazuli::graph
