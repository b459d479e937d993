#include "graph/ir/kernel.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "graph/ir/graph.h"
#include "stablehlo/builder.h"

namespace lazuli::graph {
namespace {

// By platform and schema.
std::map<std::pair<std::string, std::string>, KernelPtr>& builtin_kernels() {
  static auto* instance = new std::map<std::pair<std::string, std::string>, KernelPtr>;
  return *instance;
}

bool applies(const UserKernel& kernel, const Signature& signature, const std::string& platform) {
  return signature.aten && kernel.composite == signature.composite && kernel.platform == platform;
}

std::vector<const Kernel*> user_kernels(const Settings& settings, const Signature& signature,
                                        const std::string& platform) {
  std::vector<const Kernel*> found;
  for (auto entry = settings.kernels.rbegin(); entry != settings.kernels.rend(); ++entry) {
    if (applies(*entry, signature, platform)) found.push_back(entry->kernel.get());
  }
  return found;
}

const Kernel* builtin_kernel_for(const Settings& settings, const Signature& signature,
                                 const std::string& platform = runtime::device_type()) {
  auto found = builtin_kernels().find({platform, signature.schema});
  return settings.builtin_kernels && found != builtin_kernels().end() ? found->second.get() : nullptr;
}

void add_effect(const Settings& settings, const Graph& graph, std::set<uint64_t>& seen, std::string& effect) {
  for (const Graph::Instruction& instruction : graph.instructions) {
    const Signature& signature = *instruction.signature;
    if (!seen.insert(signature.id).second) continue;
    if (is_composite(settings, signature)) effect += hlo::str('c', settings.verify_kernels);
    if (builtin_kernel_for(settings, signature) != nullptr) effect += hlo::str('b', settings.verify_kernels);
    for (const UserKernel& kernel : settings.kernels) {
      if (applies(kernel, signature, runtime::device_type()))
        effect += hlo::str('k', kernel.id, settings.verify_kernels);
    }
    if (signature.has_products) effect += settings.matmul_precision;
    effect += ';';
    for (const GraphPtr& body : signature.bodies()) add_effect(settings, *body, seen, effect);
  }
}

}  // namespace

bool register_builtin_kernel(const std::string& platform, std::string_view schemas, const KernelPtr& kernel) {
  for (auto schema : std::views::split(schemas, ' ')) {
    builtin_kernels()[{platform, {schema.begin(), schema.end()}}] = kernel;
  }
  return true;
}

std::set<std::string> composites_with_kernels() {
  std::set<std::string> names;
  std::string platform = runtime::device_type();
  for (const auto& [its_platform, schema] : std::views::keys(builtin_kernels())) {
    if (its_platform == platform) names.insert(composite_name(schema.substr(0, schema.find('.'))));
  }
  for (auto current = settings(); const UserKernel& kernel : current->kernels) {
    if (kernel.platform == platform) names.insert(kernel.composite);
  }
  return names;
}

std::string span_name(const Signature& signature) {
  return "xla::kernel " + (signature.get<KernelPtr>() != nullptr ? signature.op : signature.composite);
}

bool is_composite(const Settings& settings, const Signature& signature) {
  if (signature.always_composite) return true;
  if (signature.composite.empty() || signature.get<KernelPtr>() != nullptr || signature.communicates) return false;
  std::string_view name = std::string_view(signature.composite).substr(signature.composite.find('.') + 1);
  // "softmax" on the list covers "softmax_backward_data".
  std::string_view family = name.substr(0, std::min(name.find("_backward"), name.find("_forward")));
  return (settings.all_composites && signature.compound) || settings.composites.contains(name) ||
         settings.composites.contains(family);
}

std::vector<const Kernel*> kernels_for(const Settings& settings, const Signature& signature,
                                       const Signature* producer) {
  std::vector<const Kernel*> found = user_kernels(settings, signature, runtime::device_type());
  const Kernel* builtin = builtin_kernel_for(settings, signature);
  if (builtin != nullptr && builtin->may_follow(producer)) found.push_back(builtin);
  return found;
}

bool has_user_kernel(const Settings& settings, const Signature& signature) {
  return !user_kernels(settings, signature, runtime::device_type()).empty();
}

bool calls_out(const Settings& settings, const Signature& signature) {
  if (signature.get<KernelPtr>() != nullptr) return true;
  if (!std::ranges::all_of(user_kernels(settings, signature, "CPU"), &Kernel::needs_xla)) return true;
  return std::ranges::any_of(signature.bodies(), [&](const GraphPtr& body) {
    return std::ranges::any_of(body->instructions, [&](auto& each) { return calls_out(settings, *each.signature); });
  });
}

const Kernel* interpreter_kernel_for(const Settings& settings, const Signature& signature) {
  if (settings.verify_kernels || signature.checks || signature.checks_numbers) return nullptr;
  return builtin_kernel_for(settings, signature, kInterpreter);
}

std::vector<const Kernel*> export_kernels_for(const Settings& settings, const Signature& signature) {
  return user_kernels(settings, signature, "EXPORT");
}

std::string effect_on(const Settings& settings, const Graph& graph) {
  std::set<uint64_t> seen;
  std::string effect;
  for (const auto& [name, value] : settings.compile_options) {
    std::visit([&](const auto& each) { effect += hlo::str(hlo::quote(name), value.index(), each, '\0'); }, value);
  }
  add_effect(settings, graph, seen, effect);
  return effect;
}

}  // namespace lazuli::graph
