#include "graph/exec/cost_model.h"

#include <cmath>

#include "graph/interpreter/method.h"
#include "graph/ir/updates.h"
#include "graph/ir/writes.h"

namespace lazuli::graph {
namespace {

// In seconds. docs/performance.md says how they were checked. Only their ratios matter.
constexpr double kCompilePerGraph = 0.04;
constexpr double kCompilePerOp = 4e-3;
constexpr double kCompilePerOperand = 0.5e-3;
constexpr double kLaunchPerGraph = 30e-6;
constexpr double kLaunchPerOutput = 4e-6;
constexpr double kLaunchPerCollective = 100e-6;  // The interpreter runs each as a program of its own.
constexpr double kDispatchPerOp = 3e-6;
constexpr double kMemoryPerByte = 0.1e-9;  // Fusion spares an elementwise op a write and a read of its result.

// Beside those: how much longer a compile for a GPU takes, with its tuning, and how much faster a GPU's memory is.
constexpr double kGpuCompile = 3;
constexpr double kGpuMemory = 100;

constexpr int64_t kElementsPerThread = 32768;  // ATen's grain size.

double runs_of_each_body(const Signature& signature) {
  constexpr double kGuessedIterations = 16;
  const auto* flow = signature.get<ControlFlow>();
  if (flow == nullptr) return 1;
  if (flow->kind == ControlFlow::Kind::Cond) return 0.5;
  return flow->kind == ControlFlow::Kind::Scan ? static_cast<double>(flow->length) : kGuessedIterations;
}

// For an update that the interpreter makes in place. XLA's CPU compiler widens all of an array in bfloat16 or float8
// and narrows it again, and copies a slice out of its storage to update it by index.
int64_t bytes_copied_by_xla(const Graph& graph, const Graph::Instruction& instruction) {
  const Signature& signature = *instruction.signature;
  if (!updates_a_small_part(signature)) return 0;
  const Type& type = signature.operands[0].type;
  bool is_widened = hlo::is_low_precision(type.dtype) && type.dtype != DType::F16;
  size_t position = &instruction - graph.instructions.data();
  bool is_taken_out = LaterUpdates(graph).is_written_back(position) &&
                      graph.instructions[position + 1].signature->operands[0].type.numel() > type.numel();
  return is_widened || is_taken_out ? 2 * type.bytes() : 0;
}

// In bfloat16, the interpreter's loops have more steps, and ATen gets most large arrays.
bool costs_what_xlas_loop_does(const Method& method) {
  const Signature& signature = *method.signature;
  return !has_own_cores() &&
         (method.interpreter_kernel != nullptr || (method.loop_op && signature.results[0]->type.dtype == DType::F32 &&
                                                   signature.operands[0].type.dtype != DType::BF16));
}

}  // namespace

bool has_own_cores() { return !runtime::aten_device().value_or(at::kCPU).is_cpu(); }

Estimate::Estimate(const Graph& graph, const std::shared_ptr<const Settings>& settings)
    : compile_seconds(kCompilePerGraph),
      seconds_saved_per_run(-kLaunchPerGraph - kLaunchPerOutput * static_cast<double>(graph.outputs.size())) {
  peak_bytes = add(graph, settings, true);
  if (has_own_cores()) compile_seconds *= kGpuCompile;
}

int64_t Estimate::add(const Graph& graph, const std::shared_ptr<const Settings>& settings, bool is_outermost) {
  std::vector<int> uses(graph.result_count);
  for (const auto* ids : {&graph.operands, &graph.outputs}) {
    for (int id : *ids) {
      if (id >= 0) ++uses[id];
    }
  }
  std::vector<int64_t> sizes(graph.result_count);
  std::vector<bool> freed(graph.inputs.size());
  int64_t live = 0;
  int64_t peak = 0;
  // A plugin for the host's cores lacks our kernels, which loses about what its fusions gain.
  double per_byte = has_own_cores()                    ? kMemoryPerByte / kGpuMemory
                    : runtime::target().is_accelerator ? 0
                                                       : kMemoryPerByte;
  for (const Graph::Instruction& instruction : graph.instructions) {
    const Signature& signature = *instruction.signature;
    std::span<const int> operands = graph.operands_of(instruction);
    seconds_saved_per_run -=
        (has_own_cores() ? 0 : kMemoryPerByte) * static_cast<double>(bytes_copied_by_xla(graph, instruction));
    compile_seconds += kCompilePerOperand * static_cast<double>(operands.size());
    // The peak must not refuse a graph that would fit, so it supposes that results reuse what their op frees.
    for (size_t i = 0; i < operands.size(); ++i) {
      int id = operands[i];
      if (id >= 0 && --uses[id] == 0) live -= sizes[id];
      if (id < 0 && graph.inputs[~id].donatable && !freed[~id]) live -= signature.operands[i].type.bytes();
      if (id < 0) freed[~id] = true;
    }
    if (reads_a_view(signature)) {  // It holds its storage's memory, and has no more.
      if (int id = operands[0]; id >= 0 && uses[id] == 0) live += sizes[instruction.first_result] = sizes[id];
      continue;
    }
    std::shared_ptr<const Method> method = Method::of(instruction.signature, settings);
    if (needs_xla.empty()) needs_xla = method->needs_xla;
    requested = requested || signature.compile_requested;
    replayed = replayed || signature.replayed;
    if (method->kernels.empty()) {
      double saved_outside = std::exchange(seconds_saved_per_run, 0);
      for (const GraphPtr& body : signature.bodies()) peak = std::max(peak, live + add(*body, settings));
      seconds_saved_per_run = saved_outside + seconds_saved_per_run * runs_of_each_body(signature);
    }
    int64_t bytes = 0;
    for (size_t i = 0; i < signature.results.size(); ++i) {
      if (!signature.results[i] || uses[instruction.first_result + i] == 0) continue;
      bytes += sizes[instruction.first_result + i] = signature.results[i]->type.bytes();
      parallel = parallel || signature.results[i]->type.numel() > kElementsPerThread;
    }
    peak = std::max(peak, live += bytes);
    if (is_outermost) peaks_.try_emplace(peak, &instruction - graph.instructions.data());
    if (!signature.bodies().empty() || !method->kernels.empty()) continue;  // A kernel is the same in both tiers.
    compile_seconds += kCompilePerOp;
    bool fuses = method->aten != nullptr ? method->aten->is_elementwise()
                                         : signature.get<View>() == nullptr && !is_assignment(signature);
    if (signature.communicates) seconds_saved_per_run += kLaunchPerCollective + per_byte * static_cast<double>(bytes);
    if (costs_what_xlas_loop_does(*method)) continue;
    seconds_saved_per_run += kDispatchPerOp + (fuses ? per_byte * static_cast<double>(bytes) : 0);
  }
  return peak;
}

size_t Estimate::first_to_reach(double share) const {
  auto first = peaks_.lower_bound(static_cast<int64_t>(share * static_cast<double>(peak_bytes)));
  return first == peaks_.end() ? 0 : first->second;
}

std::optional<int64_t> Estimate::runs_to_repay() const {
  if (seconds_saved_per_run < kDispatchPerOp) return std::nullopt;
  return static_cast<int64_t>(std::ceil(compile_seconds / seconds_saved_per_run));
}

}  // namespace lazuli::graph
