#include "graph/program.h"

#include <algorithm>
#include <unordered_map>

#include "graph/metrics.h"

namespace lazuli::graph {
namespace {

constexpr size_t kMaxCachedPrograms = 512;

struct Cached {
  std::shared_ptr<const Program> program;
  uint64_t last_use;
};

template <typename T>
void append(std::string& bytes, T value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

void pack(std::string& bytes, const Number& number) {
  switch (number.dtype) {
    case DType::Bool:
      return append(bytes, number.integer != 0);
    case DType::I64:
      return append(bytes, number.integer);
    case DType::F32:
      return append(bytes, static_cast<float>(number.real.real()));
    case DType::F64:
      return append(bytes, number.real.real());
    case DType::C64:
      return append(bytes, std::complex<float>(number.real));
    default:
      return append(bytes, number.real);
  }
}

}  // namespace

Program::Program(const Trace& trace, std::vector<bool> moving, Module module)
    : graph(trace.graph),
      moving(std::move(moving)),
      interface(std::move(module.interface)),
      executable(module.text, interface.results) {}

std::vector<runtime::BufferPtr> Program::arguments(const Trace& trace) const {
  std::vector<runtime::BufferPtr> buffers;
  std::map<DType, std::string> packs;
  for (const DatumPtr& input : trace.inputs) {
    if (input->number) {
      pack(packs[input->number->dtype], *input->number);
    } else {
      buffers.push_back(input->buffer);
    }
  }
  for (size_t i = 0; i < moving.size(); ++i) {
    if (moving[i]) append(packs[DType::I64], trace.graph.steps[i].offset);
  }
  static_assert(std::ranges::is_sorted(kNumberDTypes));
  for (const auto& [dtype, bytes] : packs) {
    buffers.push_back(runtime::upload({dtype, {std::ssize(bytes) / byte_size(dtype)}}, bytes.data()));
  }
  return buffers;
}

std::shared_ptr<const Program> program_for(const Trace& trace) {
  static auto& cache = *new std::unordered_map<std::string, Cached>;
  static uint64_t clock = 0;

  std::shared_ptr<const Settings> current = settings();
  std::string key = trace.graph.key();
  append(key, current->generation);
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

  Timer timer("CompileTime");
  count("UncachedCompile");
  auto program = std::make_shared<const Program>(trace, moving, emit_to_run(trace, moving, *current));
  cache[key] = {program, ++clock};
  if (cache.size() > kMaxCachedPrograms) {
    cache.erase(std::ranges::min_element(cache, {}, [](const auto& entry) { return entry.second.last_use; }));
  }
  return program;
}

}  // namespace lazuli::graph
