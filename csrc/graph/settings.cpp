#include "graph/settings.h"

#include <atomic>
#include <mutex>
#include <ranges>

#include "runtime/runtime.h"

namespace lazuli::graph {
namespace {

struct Current {
  std::mutex mutex;
  std::shared_ptr<const Settings> settings = std::make_shared<Settings>();
  std::atomic<uint64_t> generation = 0;
};

Current& current() {
  static auto* instance = new Current;
  return *instance;
}

}  // namespace

std::string_view family_name(std::string_view short_name) {
  return short_name.substr(0, std::min(short_name.find("_backward"), short_name.find("_forward")));
}

bool Settings::is_composite(const Signature& signature) const {
  if (signature.always_composite) return true;
  if (signature.composite.empty() || signature.fallback) return false;
  std::string_view name = std::string_view(signature.composite).substr(signature.composite.find('.') + 1);
  return (all_composites && signature.compound) || composites.contains(name) || composites.contains(family_name(name));
}

std::vector<const Kernel*> Settings::kernels_for(const Signature& signature) const {
  std::vector<const Kernel*> found;
  for (auto entry = kernels.rbegin(); entry != kernels.rend(); ++entry) {
    if (entry->composite == signature.composite && (builtin_kernels || !entry->builtin) &&
        entry->platform == runtime::device_type()) {
      found.push_back(entry->kernel.get());
    }
  }
  return found;
}

std::shared_ptr<const Settings> settings() {
  std::lock_guard lock(current().mutex);
  return current().settings;
}

uint64_t settings_generation() { return current().generation; }

void change_settings(const std::function<void(Settings&)>& change) {
  std::lock_guard lock(current().mutex);
  auto changed = std::make_shared<Settings>(*current().settings);
  change(*changed);
  changed->generation = ++current().generation;
  current().settings = std::move(changed);
}

}  // namespace lazuli::graph
