#include "device/functions/recorded_step.h"

#include <c10/util/flat_hash_map.h>

#include <algorithm>

#include "config/settings.h"
#include "device/tensor/generator.h"
#include "graph/spmd/resharding.h"

namespace lazuli {
namespace {

using Kind = graph::Body::Input::Kind;

const c10::StorageImpl* storage_of(const at::Tensor& tensor) { return tensor.storage().unsafeGetStorageImpl(); }

Geometry view_of(const at::Tensor& tensor) {
  Geometry view = geometry_of(tensor);
  view.conjugated = tensor.is_conj();
  view.negated = tensor.is_neg();
  return view;
}

}  // namespace

graph::Arrays RecordedStep::record(const Tensors& operands, const std::vector<double>& numbers,
                                   const std::vector<int64_t>& keys) const {
  if (plan_->results.empty() && !plan_->may_fail) return {};
  graph::Arrays arrays;
  arrays.reserve(plan_->operands.size());
  prefetch_contents(hlo::map_vector(operands, [](const at::Tensor& operand) { return &operand; }));
  for (const at::Tensor& operand : operands) arrays.push_back(read(operand));
  auto rekey = [&](int64_t key) { return keys[std::ranges::find(recorded_keys_, key) - recorded_keys_.begin()]; };
  arrays = body_->bind(std::move(arrays), rekey);
  for (auto [input, position] : numbers_) {
    if (!numbers.empty()) arrays[input] = graph::make_number({arrays[input]->number->dtype, 0, numbers.at(position)});
  }
  graph::Arrays results = graph::record(plan_, std::move(arrays));
  for (size_t i = 0; i < written_; ++i) {
    plan_->forwarded[i] < 0 ? write_result(operands[i], std::move(results[i])) : write(operands[i], results[i]);
  }
  return results;
}

std::string RecordedStep::graph_key() const {
  std::string key;
  graph::append(key, plan_->id);
  for (size_t i = 0; i < body_->inputs.size(); ++i) {
    if (body_->inputs[i].kind == Kind::Number && !numbers_.contains(i)) body_->inputs[i].array->number->append_to(key);
  }
  return key;
}

Tensors RecordedStep::constants() const {
  Tensors tensors;
  for (size_t i = 0; i < body_->inputs.size(); ++i) {
    const auto& [kind, array] = body_->inputs[i];
    if (kind == Kind::Capture) tensors.push_back(make_tensor(array, plan_->operands[i].type));
  }
  return tensors;
}

Tensors RecordedStep::operands(const Tensors& inputs) const {
  Tensors operands;
  operands.reserve(sources_.size());
  for (const Source& source : sources_) {
    const at::Tensor& given = source.input ? inputs.at(*source.input) : source.fixed;
    const Geometry& layout = plan_->operands[operands.size()];
    operands.push_back(has_layout(given, layout) ? given : view_storage(given.storage(), layout));
  }
  return operands;
}

Tensors RecordedStep::operator()(const Tensors& inputs, const std::vector<double>& numbers) const {
  Tensors operands = this->operands(inputs);
  for (const Source& source : std::span(sources_).first(written_)) {
    const at::Tensor& given = source.input ? inputs[*source.input] : source.fixed;
    if (!given.is_inference()) given.unsafeGetTensorImpl()->bump_version();
  }
  std::vector<int64_t> keys = hlo::map_vector(recorded_keys_, [](int64_t /*recorded*/) { return next_random_key(); });
  graph::Arrays results = record(operands, numbers, keys);

  Tensors made(results.size());
  return hlo::map_vector(outputs_, [&](const Output& output) {
    if (!output.is_new) return view_storage(operands[output.index].storage(), output.view, output.offset);
    at::Tensor& whole = made[output.index];
    if (!whole.defined()) {
      const Geometry& layout = *plan_->results[output.index];
      whole = make_tensor(std::move(results[output.index]), GeometryPtr(plan_, &layout));
      if (output.view == layout) return whole;
    }
    return view_storage(whole.storage(), output.view, output.offset);
  });
}

StepCapture::StepCapture(const std::string& name)
    : capture_(name, graph::Scope::Writes::Anything),
      seed_(default_generator().current_seed()),
      first_draw_(default_generator().get_offset()) {
  capture_.enter();
  observe_storages(this);
}

StepCapture::~StepCapture() { end(); }

void StepCapture::made(const at::Tensor& tensor) {
  seen_.emplace(storage_of(tensor), tensor.storage().getWeakStorageImpl());
  made_.push_back(storage_of(tensor));
}

void StepCapture::used(const at::Tensor& tensor) {
  if (!seen_.try_emplace(storage_of(tensor), tensor.storage().getWeakStorageImpl()).second) return;
  if (tensor.storage().nbytes() == 0) return;
  Content original = content_of(tensor);
  if (original.array && original.array->scope) return;  // It is a part of a function that was recorded earlier.
  GeometryPtr layout = layout_of_storage(tensor);
  at::Tensor whole = view_storage(tensor.storage(), *layout);
  at::Tensor placeholder = capture_.argument(whole);
  ArrayPtr array = read_storage(placeholder);
  // Writes keep a storage's sharding, which they must be able to see.
  const hlo::Sharding* sharding = settings()->spmd && original.array ? known_sharding(original.array) : nullptr;
  if (sharding != nullptr && layout->type.rank() > 0) {
    graph::ActiveScope inside(array->scope);
    array = reshard(array, layout->type, {graph::Resharding::Kind::Constrain, sharding});
  }
  set_content(whole, {array, layout});
  borrowed_.push_back({whole, placeholder, std::move(original), array});
}

void StepCapture::end() {
  if (!std::exchange(active_, false)) return;
  observe_storages(nullptr);
  capture_.leave();
  capture_.set_open(false);
  for (Borrowed& each : borrowed_) set_content(each.whole, std::move(each.original));
}

void StepCapture::take_numbers(const Tensors& tensors, uint64_t first,
                               const std::function<size_t(const std::string&, double)>& position) {
  std::vector<ArrayPtr> arrays = hlo::map_vector(tensors, read_storage);
  std::unique_lock lock(graph::state_mutex());
  std::vector<graph::NodePtr> nodes = graph::nodes_needed_by(arrays);
  lock.unlock();
  for (const graph::NodePtr& node : nodes) {
    for (const graph::Argument& argument : node->signature->arguments) {
      if (node->sequence < first || argument.kind != graph::Argument::Kind::Number) continue;
      const ArrayPtr& array = node->operands[argument.operands[0]];
      if (!numbers_.contains(array)) numbers_[array] = position(argument.name, array->number->real.real());
    }
  }
}

std::pair<RecordedStep, Tensors> StepCapture::finish(const Tensors& inputs, const Tensors& outputs) {
  for (const at::Tensor& output : outputs) used(output);
  observe_storages(nullptr);
  RecordedStep step;
  auto is_written = [](const Borrowed& each) { return read_storage(each.whole) != each.as_given; };
  step.written_ = std::ranges::stable_partition(borrowed_, is_written).begin() - borrowed_.begin();

  std::unordered_map<const c10::StorageImpl*, size_t> given;
  for (size_t i = 0; i < inputs.size(); ++i) given.emplace(storage_of(inputs[i]), i);
  std::unordered_map<const c10::StorageImpl*, std::pair<bool, size_t>> places;  // As in `Output`.
  Tensors operands;
  Tensors placeholders;
  for (const Borrowed& each : borrowed_) {
    auto input = given.find(storage_of(each.whole));
    step.sources_.push_back(input != given.end() ? RecordedStep::Source{input->second, {}}
                                                 : RecordedStep::Source{std::nullopt, each.whole});
    places[storage_of(each.whole)] = {false, operands.size()};
    operands.push_back(each.whole);
    placeholders.push_back(each.placeholder);
  }

  Tensors results(operands.begin(), operands.begin() + static_cast<int64_t>(step.written_));
  auto add_result = [&](const at::Tensor& whole) {
    places[storage_of(whole)] = {true, results.size()};
    results.push_back(whole);
  };
  for (const at::Tensor& output : outputs) {
    if (!places.contains(storage_of(output))) add_result(view_storage(output.storage(), *layout_of_storage(output)));
  }
  Tensors leftovers;
  for (const c10::StorageImpl* address : made_) {
    c10::Storage storage(seen_.at(address).lock());
    if (!storage || places.contains(address)) continue;
    Content content = stored_content(storage);
    // The placeholders are no results, and nor is what has leaked from a capture inside this one.
    if (!content.array || !content.array->node || !capture_.owns(content.array)) continue;
    add_result(leftovers.emplace_back(view_storage(storage, *content.layout)));
  }
  for (const Tensors* tensors : {&outputs, &std::as_const(leftovers)}) {
    for (const at::Tensor& tensor : *tensors) {
      auto [is_new, index] = places.at(storage_of(tensor));
      step.outputs_.push_back({is_new, index, view_of(tensor), tensor.storage_offset()});
    }
  }

  step.body_ = capture_.body(placeholders, results, capture_.take_checks());
  step.plan_ = plan_of_body(capture_.name(), *step.body_, placeholders, results);
  share_id(*step.plan_, key_of_body(*step.body_, placeholders, results));
  step.plan_->replayed = true;
  for (int id : step.body_->graph->outputs) step.plan_->forwarded.push_back(id < 0 ? ~id : -1);
  for (size_t i = 0; i < step.body_->inputs.size(); ++i) {
    if (auto found = numbers_.find(step.body_->inputs[i].array); found != numbers_.end())
      step.numbers_[i] = found->second;
  }
  // This run has the keys that the code drew. A replay draws as many from the default generator.
  for (uint64_t draw = first_draw_; draw < default_generator().get_offset(); ++draw) {
    step.recorded_keys_.push_back(static_cast<int64_t>(lowering::random_bits_at(seed_, draw)));
  }
  for (const auto& [kind, array] : step.body_->inputs) {
    TORCH_CHECK(kind != Kind::RandomKey || std::ranges::count(step.recorded_keys_, array->number->integer) != 0,
                capture_.name(), " sets the random state, or draws from a generator of its own");
  }

  end();
  borrowed_.clear();
  graph::Arrays values = step.record(operands, {}, step.recorded_keys_);
  for (size_t i = step.written_; i < results.size(); ++i) {
    set_content(results[i], {std::move(values[i]), GeometryPtr(step.plan_, &*step.plan_->results[i])});
  }
  return {std::move(step), std::move(leftovers)};
}

Key layout_key(const Tensors& tensors) {
  Key key;
  ska::flat_hash_map<const c10::StorageImpl*, int64_t> storages(2 * tensors.size());
  for (const at::Tensor& tensor : tensors) {
    key.add_geometry(tensor);
    key.add({tensor.storage_offset(), static_cast<int64_t>(tensor.key_set().raw_repr()), tensor.requires_grad(),
             static_cast<int64_t>(tensor.storage().nbytes()),
             storages.emplace(storage_of(tensor), std::ssize(storages)).first->second});
  }
  return key;
}

}  // namespace lazuli
