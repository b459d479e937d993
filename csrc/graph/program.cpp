#include "graph/program.h"

#include <algorithm>
#include <unordered_map>

#include "graph/explain.h"
#include "graph/metrics.h"

namespace lazuli::graph {
namespace {

struct Cached {
  std::shared_ptr<const Program> program;
  int64_t number;
  uint64_t settings_generation, last_use;
};
using Cache = std::unordered_map<std::string, Cached>;

std::atomic<int64_t> made = 0;

void compare_with_nearest(Compile& compile, const Cache& cache, uint64_t settings_generation) {
  const Graph& graph = compile.trace.graph;
  const Cached* nearest = nullptr;
  std::pair<double, uint64_t> best{0.4, 0};
  for (const auto& [key, entry] : cache) {
    auto [fewer, more] = std::minmax({graph.steps.size(), entry.program->graph.steps.size()});
    if (more > 4 * fewer) continue;
    std::pair score(similarity(graph, entry.program->graph), entry.last_use);
    if (score <= best) continue;
    best = score;
    nearest = &entry;
  }
  if (nearest == nullptr) return;
  compile.nearest = nearest->number;
  compile.differences = differences(nearest->program->graph, graph);
  if (nearest->settings_generation != settings_generation) {
    compile.differences.emplace(compile.differences.begin(), "the composite list or the kernels have changed");
  }
}

std::shared_ptr<const Program> make_program(Compile& compile, const std::vector<bool>& moving, const Settings& settings,
                                            bool partitioned) {
  using Origin = runtime::Executable::Origin;
  runtime::start();
  Timer timer(eager ? "EagerOpCompileTime" : "CompileTime", "xla::compile");
  auto program =
      std::make_shared<const Program>(compile.trace, moving, emit_to_run(compile.trace, moving, settings, partitioned));
  Origin origin = program->executable.origin();
  compile.seconds = timer.seconds();
  compile.from_disk = origin == Origin::Loaded;
  if (compile.from_disk) timer.count_as("PersistentCacheLoadTime");
  count(compile.from_disk ? "PersistentCacheHit" : "UncachedCompile");
  if (origin != Origin::Loaded && origin != Origin::Compiled) count("PersistentCacheMiss");
  if (origin == Origin::MissedAndNotStored) count("PersistentCacheWriteFailure");
  return program;
}

// The datum keeps its copy on the devices, so that it is sent only once.
runtime::BufferPtr placed(Datum& datum) {
  runtime::BufferPtr buffer = runtime::place(datum.buffer);
  std::lock_guard lock(state_mutex());
  return datum.buffer = buffer;
}

}  // namespace

Program::Program(const Trace& trace, std::vector<bool> moving, Module module)
    : graph(trace.graph),
      moving(std::move(moving)),
      interface(std::move(module.interface)),
      executable(module.text, interface.results, interface.placement) {}

std::vector<runtime::BufferPtr> Program::arguments(const Trace& trace) const {
  std::vector<runtime::BufferPtr> buffers;
  std::map<DType, std::string> packs;
  for (const DatumPtr& input : trace.inputs) {
    if (input->number) {
      input->number->append_to(packs[input->number->dtype]);
    } else {
      buffers.push_back(interface.placement.partitioned ? placed(*input) : input->buffer);
    }
  }
  for (size_t i = 0; i < moving.size(); ++i) {
    if (moving[i]) append(packs[DType::I64], trace.graph.steps[i].offset);
  }
  static_assert(std::ranges::is_sorted(kNumberDTypes));
  for (const auto& [dtype, bytes] : packs) {
    auto& last = uploaded_[dtype];
    if (last.first != bytes)
      last = {bytes, runtime::place(runtime::upload({dtype, {std::ssize(bytes) / byte_size(dtype)}}, bytes.data()))};
    buffers.push_back(last.second);
  }
  return buffers;
}

std::shared_ptr<const Program> program_for(const Trace& trace, std::string_view cause) {
  static auto& cache = *new Cache;
  static uint64_t clock = 0;

  std::shared_ptr<const Settings> current = settings();
  std::string key = trace.graph.key();
  bool partitioned = runtime::partitioned();
  append(key, current->generation);
  append(key, partitioned);
  std::vector<bool> moving(trace.graph.steps.size());
  if (auto hit = cache.find(key); hit != cache.end()) {
    const Program& known = *hit->second.program;
    for (size_t i = 0; i < moving.size(); ++i) {
      moving[i] = known.moving[i] || known.graph.steps[i].offset != trace.graph.steps[i].offset;
    }
    if (moving == known.moving) {
      hit->second.last_use = ++clock;
      count("CachedCompile");
      return hit->second.program;
    }
  }

  Compile compile{trace, cause};
  compare_with_nearest(compile, cache, current->generation);
  std::shared_ptr<const Program> program = make_program(compile, moving, *current, partitioned);
  cache[key] = {program, ++made, current->generation, ++clock};
  while (cache.size() > max_cached_programs) {
    cache.erase(std::ranges::min_element(cache, {}, [](const auto& entry) { return entry.second.last_use; }));
  }
  after_compile(compile);
  return program;
}

int64_t programs_made() { return made; }

}  // namespace lazuli::graph
