#include "graph/exec/program.h"

#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <atomic>
#include <semaphore>
#include <unordered_map>
#include <unordered_set>

#include "config/callbacks.h"
#include "graph/diagnostics/explain.h"
#include "graph/diagnostics/metrics.h"
#include "graph/emit/channels_last.h"
#include "runtime/aten_device.h"
#include "runtime/cpu/host.h"

namespace lazuli::graph {
namespace {

struct Cached {
  std::shared_ptr<const Program> program;
  int64_t number;
  /// The settings' `effect_on` the graph, and the latest generation that was seen to have it.
  std::string effect;
  uint64_t settings_generation;
  uint64_t last_use;
  int64_t memory_maps;
};
// One graph has several programs if it has run under settings that differ in their effect on it.
using Cache = std::unordered_multimap<std::string, Cached>;

Cache& programs() {
  static auto* instance = new Cache;
  return *instance;
}

uint64_t lookups = 0;
std::atomic<int64_t> made = 0;
std::atomic<int> compiling = 0;

void compare_with_nearest(Compile& compile, const Cache& cache, const Settings& settings) {
  const Graph& graph = compile.trace.graph;
  const Cached* nearest = nullptr;
  std::pair<double, uint64_t> best{0.4, 0};
  for (const auto& [key, entry] : cache) {
    auto [fewer, more] = std::minmax({graph.instructions.size(), entry.program->graph.instructions.size()});
    if (more > 4 * fewer) continue;
    std::pair score(similarity(graph, entry.program->graph), entry.last_use);
    if (score <= best) continue;
    best = score;
    nearest = &entry;
  }
  if (nearest == nullptr) return;
  compile.nearest = nearest->number;
  compile.differences = differences(nearest->program->graph, graph);
  if (nearest->effect != effect_on(settings, nearest->program->graph)) {
    compile.differences.emplace(compile.differences.begin(), "the composite list or the kernels have changed");
  }
}

Cache::iterator find(Cache& cache, const std::string& key, const Graph& graph, const Settings& settings) {
  auto [begin, end] = cache.equal_range(key);
  auto hit =
      std::find_if(begin, end, [&](auto& entry) { return entry.second.settings_generation == settings.generation; });
  if (hit == end && begin != end) {
    std::string effect = effect_on(settings, graph);
    hit = std::find_if(begin, end, [&](auto& entry) { return entry.second.effect == effect; });
  }
  if (hit == end) return cache.end();
  hit->second.settings_generation = settings.generation;
  return hit;
}

// Returns the memory maps that the least recently used program held.
int64_t evict_oldest(Cache& cache) {
  auto oldest = std::ranges::min_element(cache, {}, [](const auto& entry) { return entry.second.last_use; });
  int64_t maps = oldest->second.memory_maps;
  cache.erase(oldest);
  return maps;
}

// Drops programs until there are memory maps for one more.
// Programs may hold three quarters of the maps that the rest of the process leaves.
void make_room(Cache& cache, const Graph& graph) {
  // XLA puts a graph's code in up to 32 object files for each of its two code generators, and aborts if it cannot.
  int64_t needed = std::min<int64_t>(32 + 3 * std::ssize(graph.instructions), 256);
  runtime::MemoryMaps maps = runtime::memory_maps();
  int64_t held = 0;
  for (const auto& [key, entry] : cache) held += entry.memory_maps;
  int64_t allowed = std::min((held + maps.left) * 3 / 4, held + maps.left - 2 * needed);
  size_t before = cache.size();
  while (!cache.empty() && held > allowed) held -= evict_oldest(cache);
  if (cache.size() < before) {
    runtime::release_dropped();
    maps = runtime::memory_maps();
  }
  TORCH_CHECK_WITH(OutOfMemoryError, maps.left >= needed, "compiling a graph needs up to ", needed,
                   " memory maps, and vm.max_map_count leaves the process ", maps.left, ". No tensor was lost");
}

// Whether the graph has moved an offset that the program holds as a constant. Marks those that a new one must not.
bool mark_moved_offsets(const Program& program, const Graph& graph, std::vector<bool>* marks = nullptr) {
  bool any = false;
  for (size_t i = 0; i < graph.instructions.size(); ++i) {
    bool moved = program.graph.instructions[i].offset != graph.instructions[i].offset;
    any = any || (moved && !program.dynamic_offsets[i]);
    if (marks != nullptr && (moved || program.dynamic_offsets[i])) (*marks)[i] = true;
  }
  return any;
}

// Puts the array where programs run. It keeps that copy, so that it is sent only once.
runtime::BufferPtr placed(LazyArray& array) {
  runtime::BufferPtr buffer = runtime::place(array.buffer);
  std::lock_guard lock(state_mutex());
  return array.buffer = buffer;
}

}  // namespace

Program::Program(Graph graph, std::vector<bool> dynamic_offsets, Module module)
    : graph(std::move(graph)),
      dynamic_offsets(std::move(dynamic_offsets)),
      interface(std::move(module.interface)),
      executable(std::move(module.stablehlo), interface.results, interface.placement, interface.options) {}

std::vector<runtime::BufferPtr> Program::arguments(const Trace& trace, runtime::BufferPtr passed) const {
  std::vector<runtime::BufferPtr> buffers;
  std::map<DType, std::string> scalars;
  for (const ArrayPtr& input : trace.inputs) {
    if (input->is_random_key && !runtime::has_64_bit_types()) {
      append(scalars[DType::I64], int64_t{static_cast<int32_t>(input->number->integer)});
    } else if (input->number) {
      input->number->append_to(scalars[input->number->dtype]);
    } else {
      buffers.push_back(interface.placement.partitioned || runtime::is_staged(*input->buffer) ? placed(*input)
                                                                                              : input->buffer);
    }
  }
  for (size_t i = 0; i < dynamic_offsets.size(); ++i) {
    if (dynamic_offsets[i]) append(scalars[DType::I64], trace.graph.instructions[i].offset);
  }
  static_assert(std::ranges::is_sorted(kNumberDTypes));
  for (const auto& [dtype, bytes] : scalars) {
    auto& last = uploaded_[dtype];
    if (last.first != bytes)
      last = {bytes, runtime::place(runtime::upload({dtype, {std::ssize(bytes) / byte_size(dtype)}}, bytes.data()))};
    buffers.push_back(last.second);
  }
  if (!graph.follows_checks) return buffers;
  constexpr bool kTrue = true;
  if (!passed && !true_) true_ = runtime::place(runtime::upload({DType::Bool, {}}, &kTrue));
  buffers.push_back(passed ? std::move(passed) : true_);
  return buffers;
}

std::string cache_key(const Graph& graph) {
  std::string key = graph.key();
  append(key, runtime::partitioned());
  return key;
}

std::shared_ptr<const Program> find_program(const std::string& key, const Graph& graph, const Settings& settings) {
  auto hit = programs().empty() ? programs().end() : find(programs(), key, graph, settings);
  if (hit == programs().end() || mark_moved_offsets(*hit->second.program, graph)) return nullptr;
  hit->second.last_use = ++lookups;
  return hit->second.program;
}

bool reorder_weights(Trace& trace) {
  static auto& seen = *new std::unordered_set<size_t>;
  if (!runtime::target().has_cudnn || runtime::partitioned()) return false;
  std::set<hlo::Ints> shapes = channels_last_shapes(trace.graph);
  if (shapes.empty() || !seen.insert(std::hash<std::string>()(trace.graph.key())).second) return false;
  bool moved = false;
  for (size_t i = 0; i < trace.inputs.size(); ++i) {
    LazyArray& array = *trace.inputs[i];
    Graph::Input& input = trace.graph.inputs[i];
    if (!array.buffer || input.channels_last || !shapes.contains(runtime::type_of(*array.buffer).shape)) continue;
    runtime::BufferPtr buffer = runtime::on_one_device(array.buffer, true);
    std::lock_guard lock(state_mutex());
    array.buffer = std::move(buffer);
    moved = input.channels_last = true;
  }
  return moved;
}

Compilation::Compilation(const Graph& graph, std::vector<bool> dynamic_offsets, Reason reason, bool in_background)
    : reason_(std::move(reason)), key_(cache_key(graph)), waited_for_(!in_background || !reason_.optional) {
  runtime::start_client();
  auto begun = std::chrono::steady_clock::now();
  dynamic_offsets.resize(graph.instructions.size());
  if (auto known = find(programs(), key_, graph, *settings_); known != programs().end()) {
    mark_moved_offsets(*known->second.program, graph, &dynamic_offsets);
  }
  make_room(programs(), graph);
  runtime::make_room_for_xla();  // It tunes its kernels on the device.
  Module module = emit_to_run(graph, dynamic_offsets, *settings_, runtime::partitioned());
  communicates_ = module.interface.placement.partitioned || !module.interface.placement.replicas.empty();

  ++compiling;
  std::shared_ptr<void> under_way(nullptr, [](void*) {
    --compiling;
    compiling.notify_all();
  });
  auto build = [graph = graph, dynamic_offsets, emitting = std::chrono::steady_clock::now() - begun, in_background,
                module = std::move(module), under_way]() mutable {
    std::shared_ptr<void> until_return = std::move(under_way);
    // Each compile takes memory, and gains nothing without a core.
    static auto& cores = *new std::counting_semaphore<>(std::clamp<int64_t>(runtime::usable_cores(), 2, 8));
    if (in_background) cores.acquire();
    auto release = c10::make_scope_exit([&] {
      if (in_background) cores.release();
    });
    Span span("xla::compile");
    auto start = std::chrono::steady_clock::now() - emitting;
    int64_t maps_before = runtime::memory_maps().used;
    auto program = std::make_shared<const Program>(std::move(graph), std::move(dynamic_offsets), std::move(module));
    return Built{std::move(program), std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count(),
                 std::max<int64_t>(runtime::memory_maps().used - maps_before, 0)};
  };
  built_ = std::async(in_background ? std::launch::async : std::launch::deferred, std::move(build));
}

void Compilation::publish(const Trace& trace, std::string_view cause) const {
  using Origin = runtime::Executable::Origin;
  const Built& built = built_.get();
  Origin origin = built.program->executable.origin();
  Compile compile{trace, cause, reason_, built.seconds, origin == Origin::Loaded};
  const char* metric = !waited_for_ ? "BackgroundCompileTime" : settings_->eager ? "EagerOpCompileTime" : "CompileTime";
  add_sample(compile.from_disk ? "PersistentCacheLoadTime" : metric, built.seconds);
  count(compile.from_disk ? "PersistentCacheHit" : "UncachedCompile");
  if (origin != Origin::Loaded && origin != Origin::Compiled) count("PersistentCacheMiss");
  if (origin == Origin::MissedAndNotStored) count("PersistentCacheWriteFailure");

  Cache& cache = programs();
  compare_with_nearest(compile, cache, *settings_);
  if (auto outdated = find(cache, key_, trace.graph, *settings_); outdated != cache.end()) cache.erase(outdated);
  while (cache.size() >= settings_->max_cached_programs) evict_oldest(cache);
  cache.emplace(key_, Cached{built.program, ++made, effect_on(*settings_, trace.graph), settings_->generation,
                             ++lookups, built.memory_maps});
  callbacks().after_compile(compile);
}

void wait_for_compiles() {
  runtime::WithoutGil released;
  for (int count = compiling; count != 0; count = compiling) compiling.wait(count);
}

int64_t programs_made() { return made; }
size_t cache_size() { return programs().size(); }

}  // namespace lazuli::graph
