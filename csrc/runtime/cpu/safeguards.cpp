#include "runtime/cpu/safeguards.h"

#include <algorithm>
#include <array>
#include <map>
#include <ranges>
#include <set>
#include <vector>

#include "stablehlo/type.h"

namespace lazuli::runtime {
namespace {

using hlo::str;
using Text = std::string_view;

// From after the first `open` to the next of the characters in `close`. Empty if there is no `open`.
Text between(Text text, Text open, Text close) {
  size_t start = text.find(open);
  if (start == Text::npos) return {};
  text.remove_prefix(start + open.size());
  return text.substr(0, text.find_first_of(close));
}

std::vector<Text> split(Text text, char separator) {
  std::vector<Text> parts;
  for (auto part : std::views::split(text, separator)) parts.emplace_back(part.begin(), part.end());
  return parts;
}

// A line such as `%2 = "stablehlo.add"(%0, %1) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>`.
class Line {
 public:
  explicit Line(Text line) : indent(std::min(line.find_first_not_of(' '), line.size())), text(line.substr(indent)) {
    if (!text.starts_with('%')) return;
    result = text.substr(0, text.find(" = "));
    Text call = text.substr(result.size() + 3);
    call.remove_prefix(call.starts_with('"') ? 1 : 0);
    if (call.starts_with("stablehlo.")) op = between(call, ".", "\" ");
  }

  /// Types are given without `tensor<>`, as in "4xf32". The operands' come first, then the result's.
  Text type(size_t position) const {
    Text types = text.substr(text.find(" : ("));
    for (; position > 0; --position) types.remove_prefix(types.find("tensor<") + 1);
    Text found = between(types, "tensor<", ">");
    return found.find('<') == Text::npos ? found : Text(found.data(), found.size() + 1);  // Complex types nest.
  }
  Text second_operand() const { return between(text, ", ", ",)"); }
  /// What follows the equals sign, with another second operand.
  std::string definition_with(Text second) const {
    auto start = static_cast<size_t>(second_operand().data() - text.data());
    return str(text.substr(0, start), second, text.substr(start + second_operand().size())).substr(result.size() + 3);
  }
  Text result_type() const { return between(text.substr(text.find(" -> ")), "tensor<", ">"); }

  size_t indent;
  Text text, result, op;
};

Text element_type(Text type) { return type.substr(type.rfind('x') + 1); }

// XLA turns it into a multiply.
bool is_outer_product(const Line& dot) {
  std::vector<Text> sizes = split(dot.type(0), 'x');
  size_t attribute = dot.text.find("contracting_dim");
  Text dims = attribute == Text::npos ? Text() : between(dot.text.substr(attribute), "[", "]");
  return std::ranges::all_of(split(dims, ','), [&](Text dim) { return sizes.at(std::stoul(std::string(dim))) == "1"; });
}

bool must_be_hidden(const Line& line) {
  constexpr std::array<Text, 7> kRewritten{"multiply", "divide", "exponential", "logistic", "power", "sqrt", "rsqrt"};
  constexpr std::array<Text, 4> kFloats{"f16", "bf16", "f32", "f64"};
  bool rewritten = std::ranges::count(kRewritten, line.op) != 0 ||
                   (line.op == "convert" && element_type(line.type(0)) == "i1") ||
                   (line.op == "dot_general" && is_outer_product(line));
  return rewritten && std::ranges::count(kFloats, element_type(line.result_type())) != 0;
}

class Pass {
 public:
  void add(Text text) {
    Line line(text);
    while (blocks_.back().indent > line.indent) blocks_.pop_back();
    if (blocks_.back().indent < line.indent) {
      Text owner = blocks_.back().latest_op;
      blocks_.push_back({line.indent, owner.empty() || owner == "while" || owner == "if"});
    }
    if (!line.text.starts_with('}') && !line.text.starts_with('^')) blocks_.back().latest_op = line.op;

    bool repeats_constant = line.op == "broadcast_in_dim" && constants_.contains(between(line.text, "(", ")"));
    constants_.erase(line.result);  // Each function numbers its values anew.
    if (line.op == "constant" || repeats_constant) constants_.insert(line.result);

    if (blocks_.back().takes_barriers && line.op == "dynamic_update_slice") {
      std::string update = barrier(line.second_operand(), line.type(1));
      output += str(line.result, " = ", line.definition_with(update), '\n');
    } else if (blocks_.back().takes_barriers && must_be_hidden(line)) {
      add_hidden(line);
    } else {
      output.append(text) += '\n';
    }
  }

  std::string output;

 private:
  struct Block {
    size_t indent;
    /// The scalar function of a reduction, a scatter or a sort can hold no barrier.
    bool takes_barriers;
    /// The owner of any block that opens next. Empty if that is no op of StableHLO's, but a function, say.
    Text latest_op{};
    /// By element type.
    std::map<Text, std::string> negative_zeros{};
  };

  std::string define(const std::string& definition) {
    std::string name = str("%safeguard", names_++);
    output.append(name).append(" = ").append(definition) += '\n';
    return name;
  }

  std::string barrier(Text value, Text type) {
    return define(str("stablehlo.optimization_barrier ", value, " : tensor<", type, '>'));
  }

  // The definition of a value that equals this one, and of which the compiler knows nothing.
  std::string hidden(Text value, Text type) {
    Text element = element_type(type);
    std::string& zero = blocks_.back().negative_zeros[element];
    if (zero.empty()) zero = barrier(define(str("stablehlo.constant dense<-0.0> : tensor<", element, '>')), element);
    std::string zeros =
        define(str("stablehlo.broadcast_in_dim ", zero, ", dims = [] : (tensor<", element, ">) -> tensor<", type, '>'));
    return str("stablehlo.add ", value, ", ", zeros, " : tensor<", type, '>');
  }

  void add_hidden(const Line& line) {
    Text type = line.result_type();
    std::string definition(line.text.substr(line.result.size() + 3));
    if (line.op == "divide" && !constants_.contains(line.second_operand())) {
      definition = line.definition_with(define(hidden(line.second_operand(), type)));
    }
    std::string sum = hidden(define(definition), type);
    output += str(line.result, " = ", sum, line.text.substr(std::min(line.text.find(" loc("), line.text.size())), '\n');
  }

  std::set<Text> constants_;
  std::vector<Block> blocks_{{0, true}};
  int64_t names_ = 0;
};

}  // namespace

std::string with_cpu_safeguards(Text module) {
  Pass pass;
  for (Text line : split(module, '\n')) pass.add(line);
  return std::move(pass.output);
}

}  // namespace lazuli::runtime
