#include "config/settings.h"

#include <mutex>
#include <tuple>

namespace lazuli {
namespace {

auto generation_key(const Settings& settings) {
  std::vector<uint64_t> kernels;
  for (const UserKernel& kernel : settings.kernels) kernels.push_back(kernel.id);
  return std::tuple(settings.composites, settings.all_composites, kernels, settings.builtin_kernels,
                    settings.verify_kernels, settings.matmul_precision, settings.compile_options);
}

struct Current {
  std::mutex mutex;
  std::shared_ptr<const Settings> settings = std::make_shared<Settings>();
  std::map<decltype(generation_key({})), uint64_t> generations{{generation_key({}), 0}};
};

Current& current() {
  static auto* instance = new Current;
  return *instance;
}

}  // namespace

std::shared_ptr<const Settings> settings() {
  std::lock_guard lock(current().mutex);
  return current().settings;
}

void change_settings(const std::function<void(Settings&)>& change) {
  std::shared_ptr<const Settings> before = settings();
  auto changed = std::make_shared<Settings>(*before);
  change(*changed);
  std::unique_lock lock(current().mutex);
  if (current().settings != before) {
    lock.unlock();
    return change_settings(change);
  }
  auto& known = current().generations;
  changed->generation = known.try_emplace(generation_key(*changed), known.size()).first->second;
  current().settings = std::move(changed);
}

}  // namespace lazuli
