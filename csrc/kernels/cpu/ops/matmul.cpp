// The kernels for matmul, linear and einsum.
#include <map>
#include <set>
#include <string>

#include "kernels/cpu/math/gemm.h"
#include "kernels/cpu/ops/matrix_views.h"

namespace lazuli::kernels {
namespace {

/// XLA does as well on tiny products, and on small float32 matrices times vectors, where it can also fuse.
bool worth_a_kernel(const at::Tensor& operand, int64_t batch, int64_t rows, int64_t cols, int64_t depth) {
  if (operand.scalar_type() == at::kFloat && std::min({rows, cols, depth}) == 1) {
    return batch == 1 && depth > 1 && std::max(rows, cols) > 1 && rows * cols * depth >= 65536;
  }
  return rows * cols * depth >= 512 && batch * rows * cols * depth >= 16384;
}

/// An einsum as a batched GEMM. Each label belongs to the batch, the rows (M), the columns (N) or the depth (K).
class Contraction {
 public:
  explicit Contraction(std::string_view equation) {
    const size_t comma = equation.find(',');
    const size_t arrow = equation.find("->");
    left_ = equation.substr(0, comma);
    right_ = equation.substr(comma + 1, arrow - comma - 1);
    out_ = equation.substr(arrow + 2);
    const auto in = [](std::string_view term, char label) { return term.find(label) != std::string_view::npos; };
    for (const char label : out_) (!in(right_, label) ? rows_ : in(left_, label) ? batch_ : cols_) += label;
    for (const char label : left_) {
      if (!in(out_, label)) depth_ += label;
    }
  }

  bool accepts(KernelCall& call, std::string_view left, std::string_view right) const {
    const at::Tensor a = call.tensor(left);
    const at::Tensor b = call.tensor(right);
    const at::Tensor& out = call.result();
    if (!are_matrix_types({a, b, out}) || !sizes_agree(a, b, out)) return false;
    if (!worth_a_kernel(a, size(a, left_, batch_), size(a, left_, rows_), size(b, right_, cols_),
                        size(a, left_, depth_))) {
      return false;
    }
    if (!is_matrix(a, left_, rows_, depth_)) call.order_operand(left, dims(left_, batch_ + rows_ + depth_));
    if (!is_matrix(b, right_, depth_, cols_)) call.order_operand(right, dims(right_, batch_ + depth_ + cols_));
    if (!is_matrix(out, out_, rows_, cols_)) call.order_result(0, dims(out_, batch_ + rows_ + cols_));
    return true;
  }

  void run(const at::Tensor& a, const at::Tensor& b, const at::Tensor& out) const {
    const Matrix left = as_matrix(a, dims(left_, rows_), dims(left_, depth_));
    const Matrix right = as_matrix(b, dims(right_, depth_), dims(right_, cols_));
    const Matrix result = as_matrix(out, dims(out_, rows_), dims(out_, cols_));
    const std::vector<int64_t> lefts = batch_offsets(a, left_);
    const std::vector<int64_t> rights = batch_offsets(b, right_);
    const std::vector<int64_t> results = batch_offsets(out, out_);
    parallel_gemm(std::ssize(results), [&](int64_t i) {
      return Gemm{left.shifted(lefts[i]), right.shifted(rights[i]), {result.shifted(results[i])}};
    });
  }

 private:
  bool sizes_agree(const at::Tensor& a, const at::Tensor& b, const at::Tensor& out) const {
    std::map<char, std::vector<int64_t>> sizes;
    for (const auto& [tensor, term] : {std::pair(a, left_), {b, right_}, {out, out_}}) {
      if (tensor.dim() != std::ssize(term) || std::set(term.begin(), term.end()).size() != term.size()) return false;
      for (int64_t dim = 0; dim < tensor.dim(); ++dim) sizes[term[dim]].push_back(tensor.size(dim));
    }
    return std::ranges::all_of(sizes, [](const auto& label) {
      return label.second.size() > 1 && std::ranges::min(label.second) == std::ranges::max(label.second);
    });
  }

  static Dims dims(std::string_view term, std::string_view labels) {
    Dims found;
    for (const char label : labels) found.push_back(static_cast<int64_t>(term.find(label)));
    return found;
  }

  static int64_t size(const at::Tensor& tensor, std::string_view term, std::string_view labels) {
    int64_t product = 1;
    for (const int64_t dim : dims(term, labels)) product *= tensor.size(dim);
    return product;
  }

  /// Whether each batch is a matrix with one dense axis, which SIMD loads and stores need.
  static bool is_matrix(const at::Tensor& tensor, std::string_view term, std::string_view rows, std::string_view cols) {
    const auto down = collapse(tensor, dims(term, rows));
    const auto across = collapse(tensor, dims(term, cols));
    return down && across && (down->dense() || across->dense());
  }

  std::vector<int64_t> batch_offsets(const at::Tensor& tensor, std::string_view term) const {
    std::vector<Axis> axes;
    for (const int64_t dim : dims(term, batch_)) axes.push_back({tensor.size(dim), tensor.stride(dim)});
    return offsets(axes);
  }

  std::string_view left_, right_, out_;
  std::string batch_, rows_, cols_, depth_;
};

bool accepts_einsum(KernelCall& call) { return Contraction(call["equation"].toStringView()).accepts(call, "a", "b"); }
void run_einsum(const KernelCall& call) {
  Contraction(call["equation"].toStringView()).run(call.tensor("a"), call.tensor("b"), call.result());
}
std::string split_einsum(const KernelCall& call) { return call["equation"].toStringRef(); }
CPU_KERNEL("lazuli::einsum", accepts_einsum, run_einsum, split_einsum);

bool accepts_bmm(KernelCall& call) { return Contraction("bik,bkj->bij").accepts(call, "self", "mat2"); }
void run_bmm(const KernelCall& call) {
  Contraction("bik,bkj->bij").run(call.tensor("self"), call.tensor("mat2"), call.result());
}
CPU_KERNEL("aten::bmm aten::bmm.dtype", accepts_bmm, run_bmm, "bik,bkj->bij");

bool accepts_mm(KernelCall& call) { return Contraction("ik,kj->ij").accepts(call, "self", "mat2"); }
void run_mm(const KernelCall& call) {
  parallel_gemm({as_rows(call.tensor("self")), as_rows(call.tensor("mat2")), {as_rows(call.result())}});
}
CPU_KERNEL("aten::mm aten::mm.dtype", accepts_mm, run_mm, "ik,kj->ij");

bool accepts_grouped_mm(KernelCall& call) {
  const at::Tensor a = call.tensor("self");
  const at::Tensor b = call.tensor("mat2");
  const at::Tensor ends = call.tensor("offs");
  if (!ends.defined()) return a.dim() == 3 && b.dim() == 3 && accepts_bmm(call);
  const at::Tensor& grouped = a.dim() == 3 ? a : b.dim() == 3 ? b : call.result();
  request_layout(call, row_major, {"offs"}, {});
  return are_matrix_types({a, b, call.result()}) && !call.tensor("bias").defined() &&
         a.dim() + b.dim() + call.result().dim() == 7 && a.size(-1) == b.size(-2) && ends.scalar_type() == at::kInt &&
         have_sizes({ends}, grouped.size(0));
}
// The groups cut the dimension that the two matrices among the operands and the result share.
void run_grouped_mm(const KernelCall& call) {
  const at::Tensor a = call.tensor("self");
  const at::Tensor b = call.tensor("mat2");
  const at::Tensor ends = call.tensor("offs");
  const at::Tensor& out = call.result();
  if (!ends.defined()) return run_bmm(call);
  const int64_t length = b.dim() == 3 ? a.size(0) : a.dim() == 3 ? b.size(1) : b.size(0);
  int64_t first = 0;
  const auto part = [&](const at::Tensor& x, int64_t group, int64_t end, bool cuts_rows) {
    if (x.dim() == 3) return as_matrix(x, {1}, {2}).shifted(group * x.stride(0));
    return cuts_rows ? as_rows(x).slice_rows(first, end - first) : as_rows(x).slice_cols(first, end - first);
  };
  std::vector<Gemm> products;
  for (int64_t group = 0; group < ends.size(0); ++group) {
    const int64_t end = std::clamp<int64_t>(ends.const_data_ptr<int32_t>()[group], first, length);
    const Matrix result = part(out, group, end, b.dim() == 3);
    if (end == first) fill(result, 0);
    if (end > first)
      products.push_back({part(a, group, end, b.dim() == 3), part(b, group, end, a.dim() == 2), {result}});
    first = end;
  }
  if (out.dim() == 2) fill(part(out, 0, length, b.dim() == 3), 0);
  parallel_gemm(std::move(products));
}
CPU_KERNEL("aten::_grouped_mm", accepts_grouped_mm, run_grouped_mm);

/// `addend` broadcast to the shape of `out`.
Matrix broadcast(const at::Tensor& addend, const Matrix& out) {
  Matrix matrix = as_rows(addend, std::min<int64_t>(addend.dim(), 1));
  if (matrix.rows.size == 1) matrix.rows = {out.rows.size, 0};
  if (matrix.cols.size == 1) matrix.cols = {out.cols.size, 0};
  return matrix;
}

bool accepts_addmm(KernelCall& call) {
  return are_matrix_types({call.tensor("self")}) && Contraction("ik,kj->ij").accepts(call, "mat1", "mat2");
}
void run_addmm(const KernelCall& call) {
  const Matrix out = as_rows(call.result());
  parallel_gemm({as_rows(call.tensor("mat1")),
                 as_rows(call.tensor("mat2")),
                 {out, broadcast(call.tensor("self"), out), number(call, "alpha"), number(call, "beta")}});
}
CPU_KERNEL("aten::addmm aten::addmm.dtype", accepts_addmm, run_addmm, "ij,i_,_j->ij");

/// The checks that the forward and backward ops share. Also requests the layouts of the input and the first result.
bool accepts_input_and_weight(KernelCall& call) {
  const at::Tensor input = call.tensor("input");
  const at::Tensor weight = call.tensor("weight");
  if (!are_matrix_types({input, weight}) || weight.dim() != 2 || input.dim() == 0 || input.size(-1) != weight.size(1))
    return false;
  if (!worth_a_kernel(input, 1, input.numel() / weight.size(1), weight.size(0), weight.size(1))) return false;
  request_rows(call, {"input"});
  request_layout(call, row_major, {}, {0});
  return true;
}

bool accepts_linear(KernelCall& call) {
  const at::Tensor bias = call.tensor("bias");
  return are_matrix_types({bias}) && have_sizes({bias}, call.result().size(-1)) && accepts_input_and_weight(call);
}
void run_linear(const KernelCall& call) {
  const Matrix out = as_rows(call.result());
  parallel_gemm({as_rows(call.tensor("input")),
                 as_rows(call.tensor("weight")).transposed(),
                 {out, broadcast(call.tensor("bias"), out)}});
}
// With a bias, the contracted dimension is not sharded: the bias would be added to every partial sum.
std::string split_linear(const KernelCall& call) {
  return call["bias"].isNone() ? "...k,nk,n->...n" : "..._,n_,n->...n";
}
CPU_KERNEL("lazuli::linear", accepts_linear, run_linear, split_linear);

bool accepts_linear_backward(KernelCall& call) {
  if (!are_matrix_types({call.tensor("grad_output")}) || !accepts_input_and_weight(call)) return false;
  Dims output(call.tensor("input").sizes());
  output.back() = call.tensor("weight").size(0);
  request_rows(call, {"grad_output"});
  return have_sizes({call.tensor("grad_output")}, output);
}
void run_linear_backward(const KernelCall& call) {
  const Matrix grad = as_rows(call.tensor("grad_output"));
  std::vector<Gemm> products;
  if (const Matrix out = as_rows(call.result(1)))
    products.push_back({grad.transposed(), as_rows(call.tensor("input")), {out}});
  if (const Matrix out = as_rows(call.result(0))) products.push_back({grad, as_rows(call.tensor("weight")), {out}});
  parallel_gemm(std::move(products));
  if (const Matrix out = as_row(call.result(2))) sum_columns(grad, out);
}
std::string split_linear_backward(const KernelCall& call) {
  return call.result(2).defined() ? "...n,..._,n_->..._,n_,n" : "...n,...k,nk->...k,nk,n";
}
CPU_KERNEL("lazuli::linear_backward", accepts_linear_backward, run_linear_backward, split_linear_backward);

}  // namespace
}  // namespace lazuli::kernels
