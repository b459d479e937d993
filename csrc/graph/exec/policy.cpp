#include "graph/exec/policy.h"

#include <ATen/Parallel.h>
#include <c10/util/Exception.h>

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "config/callbacks.h"
#include "graph/aten/clean_state.h"
#include "graph/diagnostics/metrics.h"
#include "graph/exec/cost_model.h"
#include "graph/exec/segments.h"
#include "runtime/aten_device.h"
#include "runtime/cpu/host.h"

namespace lazuli::graph {
namespace {

constexpr size_t kMostGraphs = 2048;
// On an accelerator, the run at which a step is compiled at the latest, and that from which the whole of a graph in
// segments is.
constexpr int64_t kLatestSwitch = 256;
constexpr int64_t kRunsInSegments = 16;
// What a host read needs is no step unless it has this many. A few ops take longer to launch than to interpret.
constexpr size_t kLeastStepOps = 32;
constexpr std::string_view kNewSegment = "it is a new segment";
constexpr std::string_view kRequested = "it is inside torch_xla.compile or torch.compile, and has recurred";

// What is known of a graph that has no program.
struct History {
  Estimate estimate;
  int64_t runs = 0;
  uint64_t last_use = 0;
  bool compile_failed = false;
  bool is_a_step = false;
  /// Once a compile is in sight: each instruction's offset in the latest run, and whether it has moved.
  std::vector<int64_t> offsets{};
  std::vector<bool> dynamic_offsets{};
  /// One that was started early.
  std::shared_ptr<Compilation> compilation{};
  std::vector<size_t> segments{};
  int64_t runs_in_segments = 0;
};

// By a hash of the graph and the settings. A collision would only move a switch.
std::unordered_map<size_t, History>& histories() {
  static auto* instance = new std::unordered_map<size_t, History>;
  return *instance;
}

size_t history_key(const std::string& key, const Settings& settings) {
  return std::hash<std::string>()(key) + settings.generation;
}

History& history_of(const Graph& graph, size_t key, const std::shared_ptr<const Settings>& settings) {
  static uint64_t clock = 0;
  auto found = histories().find(key);
  if (found == histories().end()) {
    if (histories().size() == kMostGraphs) {
      std::vector<uint64_t> uses =
          hlo::map_vector(histories(), [](const auto& entry) { return entry.second.last_use; });
      std::ranges::nth_element(uses, uses.begin() + kMostGraphs / 2);
      std::erase_if(histories(), [&](const auto& entry) { return entry.second.last_use < uses[kMostGraphs / 2]; });
    }
    found = histories().emplace(key, History{Estimate(graph, settings)}).first;
  }
  found->second.last_use = ++clock;
  return found->second;
}

// So that the first program already takes the offsets that move as inputs.
void track_offsets(History& history, const Graph& graph) {
  std::vector<int64_t> offsets = hlo::map_vector(graph.instructions, &Graph::Instruction::offset);
  history.dynamic_offsets.resize(offsets.size());
  for (size_t i = 0; i < history.offsets.size(); ++i) {
    if (offsets[i] != history.offsets[i]) history.dynamic_offsets[i] = true;
  }
  history.offsets = std::move(offsets);
}

bool fits(int64_t bytes, int64_t (*available)() = runtime::available_memory) {
  constexpr int64_t kAlwaysFits = int64_t{1} << 28;  // Reading /proc takes longer than a small run.
  return (bytes < kAlwaysFits && !runtime::address_space_left()) || bytes <= available();
}

// The interpreter's need, scaled to the real one, says which op is the first that does not fit. Libraries that retry
// with a smaller batch look for the end of the first sentence.
[[noreturn]] void refuse(const Graph& graph, std::optional<int64_t> needed, const std::string& cause) {
  Estimate estimate(graph, settings());
  auto share =
      static_cast<double>(runtime::available_memory()) / static_cast<double>(needed.value_or(estimate.peak_bytes) + 1);
  c10::OutOfMemoryError error({__func__, __FILE__, __LINE__}, "the xla device is out of memory. " + cause);
  throw TooLarge(estimate.first_to_reach(std::min(share, 1.0)), std::make_exception_ptr(error));
}

void refuse_unless_it_fits(const Graph& graph, int64_t bytes) {
  if (fits(bytes)) return;
  refuse(
      graph, bytes,
      hlo::str("A graph needs ", bytes >> 20, " MiB, and ", runtime::available_memory() >> 20, " MiB are available"));
}

std::string_view why_nothing_is_interpreted(const Settings& settings) {
  if (settings.compile_policy == CompilePolicy::Always) return "the compile policy is 'always'";
  return settings.spmd ? "it runs under SPMD" : "PyTorch has no device for the platform's memory";
}

// A replay asks for speed, and not for a compile: a step of many small tensors is faster in the interpreter.
bool is_requested(const Estimate& estimate, const Settings& settings) {
  return settings.compile_requested || estimate.requested || (estimate.replayed && estimate.runs_to_repay());
}

// The run at which the graph is compiled, counting from 1.
std::optional<int64_t> switch_point(const History& history, const Settings& settings) {
  if (settings.compile_policy == CompilePolicy::Never || history.compile_failed) return std::nullopt;
  if (is_requested(history.estimate, settings)) return 2;
  std::optional<int64_t> runs = history.estimate.runs_to_repay();
  if (runtime::target().is_accelerator && history.is_a_step)
    return std::min(runs.value_or(kLatestSwitch) + 1, kLatestSwitch);
  return runs ? std::optional(*runs + 1) : std::nullopt;
}

// Null if it is to be interpreted once more.
std::shared_ptr<Compilation> compile_if_due(History& history, const Trace& trace, const Settings& settings,
                                            int64_t due) {
  if (2 * history.runs >= due - 4) track_offsets(history, trace.graph);
  bool core_is_free = !history.estimate.parallel || at::get_num_threads() < runtime::usable_cores() || has_own_cores();
  // A run takes several times what a compile would save of it, so the last third of the runs outlasts the compile.
  bool early = history.runs < due && 3 * history.runs >= 2 * due && core_is_free && runtime::usable_cores() > 1;
  bool requested = is_requested(history.estimate, settings);
  // A compile for a GPU takes seconds, in which the GPU can go on.
  early = early || (history.runs >= due && has_own_cores() && !requested);
  if (!history.compilation && (early || history.runs >= due)) {
    Reason reason{requested ? std::string(kRequested)
                            : hlo::str("it has been interpreted ", due - 1, " times, which would have repaid that"),
                  true, !requested};
    history.compilation = std::make_shared<Compilation>(trace.graph, history.dynamic_offsets, reason, early);
  }
  if (history.runs < due || (early && !history.compilation->is_done())) return nullptr;
  return std::exchange(history.compilation, nullptr);
}

void give_up_compiling(History& history, const std::exception& error) {
  if (is_interruption(error)) throw;
  history.compile_failed = true;
  count("FailedCompile");
}

// Shardings propagate through a whole graph.
bool may_cut(const Settings& settings) {
  return settings.compile_policy != CompilePolicy::Always && !settings.spmd &&
         (runtime::target().is_accelerator || !runtime::has_aten_device());
}

// By their graphs' keys, and the settings. Each waits here until its segment's turn comes.
std::unordered_map<std::string, std::shared_ptr<Compilation>>& segments_under_way() {
  static auto* instance = new std::unordered_map<std::string, std::shared_ptr<Compilation>>;
  return *instance;
}

std::string under_way_key(std::string key, const Graph& graph, const Settings& settings) {
  append(key, settings.generation);
  for (const Graph::Instruction& instruction : graph.instructions) append(key, instruction.offset);
  return key;
}

void compile_side_by_side(std::vector<Graph> segments) {
  std::shared_ptr<const Settings> current = settings();
  segments_under_way().clear();
  if (is_tiny(segments.back())) segments.pop_back();
  std::unordered_set<std::string> seen;
  for (const Graph& segment : segments) {
    std::string key = cache_key(segment);
    if (!seen.insert(key).second || find_program(key, segment, *current)) continue;
    segments_under_way()[under_way_key(key, segment, *current)] =
        std::make_shared<Compilation>(segment, std::vector<bool>(), Reason{std::string(kNewSegment)}, true);
  }
}

// Nothing if the graph has no repeats. No run waits for the whole graph's compile.
std::optional<Choice> in_segments(History& history, const Trace& trace) {
  const Graph& graph = trace.graph;
  if (history.segments.empty()) history.segments = segments_of(graph);
  if (history.segments.size() < 2) return std::nullopt;
  if (history.runs_in_segments == 0) compile_side_by_side(foresee_segments(trace, history.segments));
  if (history.compilation && history.compilation->is_done())
    return Choice{nullptr, std::exchange(history.compilation, nullptr)};
  track_offsets(history, graph);
  if (++history.runs_in_segments >= kRunsInSegments && !history.compilation && !history.compile_failed) {
    try {
      Reason reason{hlo::str("it has run in segments ", kRunsInSegments, " times"), true, true};
      history.compilation = std::make_shared<Compilation>(graph, history.dynamic_offsets, reason, true);
    } catch (const std::exception& error) {
      give_up_compiling(history, error);
    }
  }
  count("RunsInSegments");
  return Choice{.segments = history.segments};
}

}  // namespace

bool may_interpret() {
  runtime::start();
  std::shared_ptr<const Settings> current = settings();
  return current->compile_policy != CompilePolicy::Always && !current->spmd && runtime::has_aten_device();
}

Choice choose_tier(Trace& trace, std::string_view cause, Portion portion) {
  bool interprets = may_interpret() && portion == Portion::Whole;
  std::shared_ptr<const Settings> current = settings();
  const Graph& graph = trace.graph;
  std::string key = cache_key(graph);
  bool never = interprets && current->compile_policy == CompilePolicy::Never;
  std::shared_ptr<const Program> program = find_program(key, graph, *current);
  if (program && !never && fits(program->executable.memory().allocated)) return {program};
  if (!program && reorder_weights(trace)) return choose_tier(trace, cause, portion);

  bool cuts = may_cut(*current);
  auto must_compile = [&](std::string_view reason) -> Choice {
    if (program) {
      refuse_unless_it_fits(graph, program->executable.memory().allocated);
      return {program};
    }
    if (cuts && portion == Portion::Whole) {
      if (auto choice = in_segments(history_of(graph, history_key(key, *current), current), trace)) return *choice;
    }
    if (auto started = segments_under_way().extract(under_way_key(key, graph, *current)))
      return {nullptr, started.mapped()};
    return {nullptr, std::make_shared<Compilation>(graph, std::vector<bool>(), Reason{std::string(reason)})};
  };
  bool suits_the_host = cuts && portion != Portion::Segment && is_tiny(graph);
  if (!interprets && !suits_the_host)
    return must_compile(portion == Portion::Whole ? why_nothing_is_interpreted(*current) : kNewSegment);
  History& history = history_of(graph, history_key(key, *current), current);
  if (!history.estimate.needs_xla.empty()) return must_compile(history.estimate.needs_xla);
  if (never) refuse_unless_it_fits(graph, history.estimate.peak_bytes);
  // XLA may fuse the large values away.
  if (!fits(history.estimate.peak_bytes, runtime::memory_available_to_aten))
    return must_compile("the interpreter would run out of memory");

  history.is_a_step = history.is_a_step || trace.ends_a_step || graph.instructions.size() >= kLeastStepOps;
  std::optional<int64_t> due = program ? std::nullopt : switch_point(history, *current);
  if (history.runs++ == 0) callbacks().before_first_interpretation(trace, cause, due);
  if (due) count("RunsTowardsCompile");
  if (cuts && due && history.runs >= *due && is_requested(history.estimate, *current)) return must_compile(kRequested);
  try {
    return {nullptr, due ? compile_if_due(history, trace, *current, *due) : nullptr};
  } catch (const std::exception& error) {
    give_up_compiling(history, error);
    return {};
  }
}

void finish_compilation(Compilation& compilation, const Trace& trace, std::string_view cause) {
  std::shared_ptr<const Settings> current = settings();
  size_t key = history_key(cache_key(trace.graph), *current);
  try {
    compilation.program();
  } catch (const std::exception& error) {
    if (compilation.reason().optional) return give_up_compiling(history_of(trace.graph, key, current), error);
    const auto* of_xla = dynamic_cast<const runtime::Error*>(&error);  // Some compilers know the device's memory.
    if (of_xla == nullptr || std::string_view(of_xla->what()).find("RESOURCE_EXHAUSTED") == std::string_view::npos)
      throw;
    refuse(trace.graph, std::nullopt, error.what());
  }
  // If the program is evicted, or an offset moves that it holds as a constant, the graph must earn another.
  if (auto history = histories().find(key); history != histories().end()) history->second.runs = 1;
  compilation.publish(trace, cause);
}

}  // namespace lazuli::graph
