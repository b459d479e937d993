#include "graph/interpreter/deferred_checks.h"

#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>

#include <algorithm>
#include <bit>

#include "graph/aten/clean_state.h"
#include "graph/interpreter/compiled_op.h"
#include "graph/interpreter/fused_optimizers.h"
#include "graph/interpreter/screening.h"
#include "graph/interpreter/views.h"
#include "graph/ir/updates.h"

namespace lazuli::graph {
namespace {

using at::Tensor;

// `where` lacks some dtypes.
Tensor as_integers(const Tensor& x) {
  constexpr std::array kOfSize{at::kChar, at::kShort, at::kInt, at::kLong, at::kComplexDouble};
  return x.view(kOfSize.at(std::countr_zero(x.itemsize())));
}

Tensor new_or_old(const Tensor& passed, const Tensor& updated, const Tensor& old) {
  return at::where(passed, as_integers(updated.to(old.dtype())), as_integers(old)).view(old.scalar_type());
}

// In the old value's memory if that is free, so that a weight stays in the pool that it came from.
Tensor keep_old_unless(const Tensor& passed, const Tensor& updated, Tensor old) {
  if (!is_exclusive(old) || old.device() != passed.device()) return new_or_old(passed, updated, old);
  Tensor out = as_integers(old);
  at::where_out(out, passed, as_integers(updated.to(old.dtype())), out);
  return old;
}

// All that an update can change once its indices are 0.
Tensor first_along(Tensor x, const hlo::Ints& dims) {
  for (int64_t dim : dims) x = x.narrow(dim, 0, std::min<int64_t>(x.size(dim), 1));
  return x;
}

}  // namespace

void DeferredChecks::add(const Method& method, const Tensors& operands, const Tensor& passed) {
  Check& check = checks_.emplace_back(instruction_, method.signature, Tensors(operands.size()), passed.to(device_));
  for (size_t i = 0; i < operands.size(); ++i) {
    if (method.checked_operands()[i]) check.operands[i] = operands[i];
  }
  Tensor& all = passed_[thread_];
  all = all.defined() ? all.logical_and(check.passed) : check.passed;
}

AtenArrays DeferredChecks::run(const Method& method, AtenArrays& operands, std::span<const Graph::Guard> guards,
                               const std::function<AtenArrays(AtenArrays&)>& run_op) {
  const Signature& signature = *method.signature;
  const ScreeningRule* rule = method.aten != nullptr ? method.aten->rule() : nullptr;
  // An op that nothing here can screen is left to its lowering.
  bool is_declined = method.aten != nullptr && rule == nullptr && (signature.checks || method.takes_indices);
  if (rule == nullptr && !is_declined && guards.empty() && !is_fused_optimizer(signature)) return run_op(operands);

  Tensors olds;
  Tensor old_part;
  Screening screening;
  Tensors stepped;
  as_tensors(operands, [&](Tensors& tensors) {
    if (is_fused_optimizer(signature))
      stepped = step_in_place(signature, tensors, guards.empty() ? Tensor() : passed());
    if (rule != nullptr) screening = (*rule)(signature, tensors);
    is_declined = is_declined || screening.is_declined;
    Tensor valid = is_declined ? Tensor() : screening.passed();
    if (valid.defined() && signature.checks) add(method, tensors, valid);
    if (valid.defined() && guards.size() == 1 && guards[0].operand == 0 && passed().defined() &&
        is_indexed_update(signature.op) && signature.results[0]->type == signature.operands[0].type) {
      valid = passed();
      old_part = first_along(tensors[0], screening.dims).clone();
    } else if (stepped.empty() && (passed().defined() || signature.may_fail)) {
      olds = hlo::map_vector(guards, [&](const Graph::Guard& guard) { return tensors[guard.operand]; });
    }
    if (!is_declined) screening.disarm(tensors, valid);
  });
  if (!stepped.empty()) return arrays_of(std::move(stepped));

  AtenArrays results;
  try {
    results =
        is_declined ? arrays_of(run_compiled_op(method.signature, tensors_of(operands), device_)) : run_op(operands);
  } catch (...) {
    for (size_t i = 0; i < olds.size(); ++i) operands[guards[i].operand] = olds[i];
    throw;
  }
  if (results.empty() || !passed().defined()) return results;
  if (old_part.defined()) {
    Tensor part = first_along(AtenArray(results[0]).tensor(), screening.dims);
    part.copy_(new_or_old(passed(), part, old_part));
  }
  operands.clear();
  for (size_t i = 0; i < olds.size(); ++i) {
    AtenArray& result = results[guards[i].result];
    result = keep_old_unless(passed(), std::move(result).tensor(), std::move(olds[i]));
  }
  return results;
}

Tensor DeferredChecks::guard_update(const Signature& write, AtenArray storage, int64_t offset, Tensor update) {
  if (!passed().defined()) return update;
  Tensor old = read_view(write, std::move(storage), offset).tensor();
  return is_same_view(old, update) ? update : new_or_old(passed(), update, old);
}

std::optional<size_t> DeferredChecks::last() const {
  return checks_.empty() ? std::nullopt : std::optional(checks_.back().instruction);
}

std::vector<Failure> DeferredChecks::failures() const {
  if (checks_.empty()) return {};
  HostState state;
  runtime::OnAtenDevice on_device(device_);
  Tensor flags = at::stack(hlo::map_vector(checks_, &Check::passed)).cpu();
  std::vector<Failure> failures;
  for (size_t i = 0; i < checks_.size(); ++i) {
    if (flags.const_data_ptr<bool>()[i]) continue;
    const Check& check = checks_[i];
    try {
      Tensors operands = check.operands;
      for (size_t k = 0; k < operands.size(); ++k) {
        if (!operands[k].defined()) operands[k] = allocate(check.signature->operands[k], device_).zero_();
      }
      run_compiled_op(check.signature, operands, device_);
      TORCH_CHECK(false, check.signature->op, " got data that is not valid");
    } catch (const std::exception& error) {
      if (is_interruption(error)) throw;
      failures.push_back({std::current_exception(), {check.instruction}});
    }
  }
  return failures;
}

}  // namespace lazuli::graph
