// The kernels for the recurrence of an LSTM, a GRU or a plain RNN. The ops' Meta kernels have checked all shapes.
#include "kernels/cpu/math/recurrent.h"

#include "kernels/cpu/ops/matrix_views.h"

namespace lazuli::kernels {
namespace {

Recurrence recurrence_of(const KernelCall& call, const at::Tensor& saved) {
  const at::Tensor batch_sizes = call.tensor("batch_sizes");
  return {.cell = lowering::Cell::named(call["mode"].toStringView()).value(),
          .steps = saved.size(0),
          .batch = saved.size(1),
          .batch_sizes = batch_sizes.defined() ? batch_sizes.const_data_ptr<int64_t>() : nullptr,
          .reverse = call["reverse"].toBool(),
          .weight = as_rows(call.tensor("weight")),
          .projection = as_rows(call.tensor("projection")),
          .saved = as_rows(saved)};
}

bool accepts_rnn(KernelCall& call) {
  request_layout(call, row_major, {"input", "batch_sizes"}, {});
  return are_matrix_types({call.tensor("weight"), call.tensor("projection")});
}
void run_rnn(const KernelCall& call) {
  recur(recurrence_of(call, call.result(2)),
        {as_rows(call.tensor("input")), as_row(call.tensor("bias")), as_rows(call.tensor("hidden")),
         as_rows(call.tensor("cell")), as_rows(call.result(0)), as_rows(call.result(1))});
}
// A shard would not know its first sequence's number, which the batch sizes need.
std::string unless_packed(const KernelCall& call, const char* rule) {
  return call.tensor("batch_sizes").defined() ? "" : rule;
}
CPU_KERNEL("lazuli::rnn", accepts_rnn, run_rnn,
           [](const KernelCall& call) { return unless_packed(call, "b_,b_,b_,_,_,_,_->b_,b_,b_"); });

bool accepts_rnn_backward(KernelCall& call) {
  request_layout(call, row_major, {"grad_output", "saved", "batch_sizes"}, {});
  return are_matrix_types({call.tensor("weight"), call.tensor("projection")});
}
void run_rnn_backward(const KernelCall& call) {
  const auto result = [&](size_t i) { return as_rows(call.result(i)); };
  recur_backward(recurrence_of(call, call.tensor("saved")),
                 {as_rows(call.tensor("grad_output")), as_rows(call.tensor("grad_last_cell")), result(0), result(1),
                  result(2), result(3), result(4)});
}
CPU_KERNEL("lazuli::rnn_backward", accepts_rnn_backward, run_rnn_backward,
           [](const KernelCall& call) { return unless_packed(call, "b_,b_,b_,_,_,_->b_,b_,b_,b_,b_"); });

}  // namespace
}  // namespace lazuli::kernels
