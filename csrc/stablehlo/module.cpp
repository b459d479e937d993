#include "stablehlo/module.h"

#include <algorithm>
#include <cctype>

namespace lazuli::hlo {
namespace {

std::string name_of(const Value& value) { return '%' + std::to_string(value.id()); }
std::string type_of(const Value& value) { return value.type().mlir(); }
std::string declaration(const Value& value) { return name_of(value) + ": " + type_of(value); }

std::string with_attributes(const Values& values, auto print_one, const std::vector<std::string>& attributes) {
  std::string text;
  for (size_t i = 0; i < values.size(); ++i) {
    text += (i == 0 ? "" : ", ") + print_one(values[i]);
    if (i < attributes.size() && !attributes[i].empty()) text += " {" + attributes[i] + '}';
  }
  return text;
}

void print(const Block& block, const std::string& indent, std::string& text) {
  for (const Op& op : block.ops) {
    text += indent + join(op.results, name_of) + (op.results.empty() ? "" : " = ");
    text += quote(op.name) + '(' + join(op.operands, name_of) + ')';
    for (const Block& region : op.regions) {
      text += &region == op.regions.data() ? " ({\n" : ", {\n";
      text += indent + "^bb0(" + join(region.arguments, declaration) + "):\n";
      print(region, indent + "  ", text);
      text += indent + (&region == &op.regions.back() ? "})" : "}");
    }
    if (!op.attributes.empty()) text += " {" + op.attributes + '}';
    std::string results = join(op.results, type_of);
    text += " : (" + join(op.operands, type_of) + ") -> " + (op.results.size() == 1 ? results : '(' + results + ')');
    text += op.location.empty() ? "\n" : " loc(" + op.location + ")\n";
  }
  text += indent + quote(block.terminator) + '(' + join(block.results, name_of) + ") : (" +
          join(block.results, type_of) + ") -> ()\n";
}

// From its argument list on.
std::string definition_of(const Func& function) {
  std::string text = '(' + with_attributes(function.body.arguments, declaration, function.argument_attributes) +
                     ") -> (" + with_attributes(function.body.results, type_of, function.result_attributes) + ") {\n";
  print(function.body, "  ", text);
  return text += "}\n";
}

}  // namespace

void Block::walk(const std::function<void(const Op&)>& visit) const {
  for (const Op& op : ops) {
    visit(op);
    for (const Block& region : op.regions) region.walk(visit);
  }
}

int Block::unused_id() const {
  int next = 0;
  auto count = [&](const Values& values) {
    for (const Value& value : values) next = std::max(next, value.id() + 1);
  };
  count(arguments);
  walk([&](const Op& op) {
    count(op.results);
    for (const Block& region : op.regions) count(region.arguments);
  });
  return next;
}

bool Block::has(std::string_view prefix) const {
  bool found = false;
  walk([&](const Op& op) { found = found || op.name.starts_with(prefix); });
  return found;
}

std::string Module::add_function(std::string_view name, Func function) {
  std::string stem = "@";
  for (char c : name) stem += std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '.' ? c : '_';
  if (stem.size() == 1 || std::isalpha(static_cast<unsigned char>(stem[1])) == 0) stem.insert(1, "_");
  function.symbol = stem + '_' + std::to_string(functions.size());
  auto [entry, added] = symbols_.try_emplace(stem + definition_of(function), function.symbol);
  if (added) functions.push_back(std::move(function));
  return entry->second;
}

bool Module::has(std::string_view prefix) const {
  return main.body.has(prefix) || std::ranges::any_of(functions, [&](const Func& f) { return f.body.has(prefix); });
}

std::string Module::text() const {
  Meshes meshes = main.meshes;
  for (const Func& function : functions) meshes.insert(function.meshes.begin(), function.meshes.end());
  std::string text = "module @lazuli {\n";
  for (const auto& [symbol, mesh] : meshes) text += mesh->declaration() + '\n';
  text += "func.func " + main.symbol + definition_of(main);
  for (const Func& function : functions) text += "func.func private " + function.symbol + definition_of(function);
  return text += "}\n";
}

}  // namespace lazuli::hlo
