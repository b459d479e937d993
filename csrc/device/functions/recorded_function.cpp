#include "device/functions/recorded_function.h"

#include <algorithm>

#include "device/record/recorder.h"
#include "graph/exec/executor.h"

namespace lazuli {

using Kind = graph::Body::Input::Kind;

RecordedFunction::RecordedFunction(const Capture& capture, const Tensors& arguments, const Tensors& outputs,
                                   const Checks& checks, std::vector<int64_t> keys)
    : body_(capture.body(arguments, outputs, checks)),
      plan_(plan_of_body(capture.name(), body_, arguments, outputs)),
      recorded_keys_(std::move(keys)) {
  // Recording the function again, as after a change of settings, need not compile it again.
  share_id(*plan_, key_of_body(body_, arguments, outputs));
  plan_->compile_requested = true;
  // An output that is an unchanged input stays that array, and so is never copied.
  for (int id : body_.graph->outputs) plan_->forwarded.push_back(id < 0 ? ~id : -1);

  for (size_t i = 0; i < body_.inputs.size(); ++i) {
    auto& [kind, array] = body_.inputs[i];
    TORCH_CHECK(kind != Kind::RandomKey || std::ranges::count(recorded_keys_, array->number->integer) != 0,
                capture.name(), " draws from a generator of its own");
    if (kind != Kind::Capture || !array->scope) continue;
    saved_.push_back(make_tensor(std::move(array), std::make_shared<Geometry>(plan_->operands[i])));
    kind = Kind::Argument;
  }
}

Tensors RecordedFunction::operator()(const Tensors& arguments, const std::vector<int64_t>& keys) {
  std::unique_lock lock(graph::state_mutex());
  bool still_pending = !latest_call_.expired();
  lock.unlock();
  if (still_pending) graph::launch_pending("a second call of a compiled function");

  graph::Arrays arrays;
  for (size_t i = 0; i < body_.inputs.size(); ++i) {
    if (body_.inputs[i].kind != Kind::Argument) continue;
    const at::Tensor& argument = arguments.at(arrays.size());
    const hlo::Type& expected = plan_->operands[i].type;
    TORCH_CHECK(argument.is_xla() && argument.sizes() == c10::IntArrayRef(expected.shape) &&
                    argument.scalar_type() == scalar_type_of(expected.dtype),
                plan_->op, " expected an xla tensor ", expected.brief(), ", but got ", argument.toString(),
                argument.sizes());
    arrays.push_back(read(argument));
  }
  auto rekey = [&](int64_t key) { return keys.at(std::ranges::find(recorded_keys_, key) - recorded_keys_.begin()); };
  auto results = record_plan(plan_, body_.bind(std::move(arrays), rekey));
  if (auto made = std::ranges::find(plan_->forwarded, -1); made != plan_->forwarded.end()) {
    ArrayPtr result = read_storage(results[made - plan_->forwarded.begin()]);
    lock.lock();
    latest_call_ = result->scope ? nullptr : result->node;
  }
  return {results.begin(), results.end()};
}

}  // namespace lazuli
