#include "graph/diagnostics/explain.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "lowering/lowering.h"

namespace lazuli::graph {
namespace {

using hlo::str;

// For each value of `feature`, how many more of a's instructions have it than of b's.
template <typename Feature>
auto surplus(const Graph& a, const Graph& b, Feature feature) {
  std::unordered_map<decltype(feature(Signature())), int> counts;
  for (const Graph::Instruction& instruction : a.instructions) ++counts[feature(*instruction.signature)];
  for (const Graph::Instruction& instruction : b.instructions) --counts[feature(*instruction.signature)];
  return counts;
}

std::string_view op_of(const Signature& signature) { return signature.op; }

std::string changed(const std::string& what, const std::string& was, const std::string& is) {
  return what + " was " + was + " and is now " + is;
}

std::string name_of(const Graph::Instruction& instruction) {
  std::string name = instruction.signature->get<View>() != nullptr ? "a view" : instruction.signature->op;
  return instruction.source && !instruction.source->file.empty()
             ? str(name, " at ", instruction.source->file, ':', instruction.source->line)
             : name;
}

std::string operand_name(const Signature& signature, int position) {
  for (const Argument& argument : signature.arguments) {
    if (std::ranges::count(argument.operands, position) != 0) return " ('" + argument.name + "')";
  }
  return "";
}

std::string plain(const Argument& argument) {
  if (argument.kind != Argument::Kind::Constant) return "a run-time input";
  if (argument.constant.index() == 0) return "None";
  if (const auto* real = std::get_if<double>(&argument.constant)) return str(*real);
  if (const auto* integer = std::get_if<int64_t>(&argument.constant)) return str(*integer);
  if (const auto* integers = std::get_if<hlo::Ints>(&argument.constant)) return hlo::list(*integers);
  return to_mlir(argument.constant);
}

std::string plain(const hlo::Sharding& sharding) { return sharding.hlo().empty() ? "none" : sharding.hlo(); }

class Comparison {
 public:
  Comparison(const Graph& earlier, const Graph& now) : earlier_(earlier), now_(now) {
    size_t shared = 0;
    size_t shorter = std::min(earlier.instructions.size(), now.instructions.size());
    while (shared < shorter && earlier.instructions[shared].signature->op == now.instructions[shared].signature->op)
      ++shared;
    for (size_t i = 0; i < shared; ++i) compare_instructions(earlier.instructions[i], now.instructions[i]);
    if (shared < earlier.instructions.size() || shared < now.instructions.size()) {
      compare_ops(shared);
    } else if (found.empty()) {
      compare_ends();
    }
  }

  std::vector<std::string> found;

 private:
  void add(std::string sentence) {
    if (said_.insert(sentence).second) found.push_back(std::move(sentence));
  }

  void compare_instructions(const Graph::Instruction& before, const Graph::Instruction& after) {
    const Signature& was = *before.signature;
    const Signature& is = *after.signature;
    if (before.offset != after.offset && was.id == is.id) {
      add(changed("the offset of " + name_of(after), str(before.offset), str(after.offset)) +
          "; from now on it is an input, and moves without a compile");
    }
    if (was.id == is.id) return;
    bool by_arguments = compare_arguments(was, after);
    if (compare_operands(was, after) || by_arguments) return;
    if (describe_results(was) != describe_results(is)) {
      add(changed("the result of " + name_of(after), describe_results(was), describe_results(is)));
    } else if (was.get<View>() != nullptr && was.get<View>()->strides != is.get<View>()->strides) {
      add(changed("the stride of " + name_of(after), hlo::list(was.get<View>()->strides),
                  hlo::list(is.get<View>()->strides)));
    } else {
      add("the body of " + name_of(after) + " differs");
    }
  }

  bool compare_arguments(const Signature& was, const Graph::Instruction& after) {
    const Signature& is = *after.signature;
    bool differ = false;
    for (size_t i = 0; i < std::min(was.arguments.size(), is.arguments.size()); ++i) {
      if (plain(was.arguments[i]) == plain(is.arguments[i])) continue;
      add(changed(str("the argument '", is.arguments[i].name, "' of ", name_of(after)), plain(was.arguments[i]),
                  plain(is.arguments[i])));
      differ = true;
    }
    return differ;
  }

  // The type of an operand that another instruction made is that instruction's to explain.
  bool compare_operands(const Signature& was, const Graph::Instruction& after) {
    const Signature& is = *after.signature;
    if (was.operands.size() != is.operands.size()) {
      add(changed("the number of operands of " + name_of(after), str(was.operands.size()), str(is.operands.size())));
      return true;
    }
    bool differ = false;
    for (int i = 0; i < std::ssize(is.operands); ++i) {
      const Geometry& old = was.operands[i];
      const Geometry& operand = is.operands[i];
      int id = now_.operands_of(after)[i];
      if (old.type == operand.type && old.order() == operand.order()) continue;
      differ = true;
      if (id < 0 ? !inputs_.insert(id).second : !found.empty()) continue;
      std::string what = str(id < 0 ? "an input of " : "an operand of ", name_of(after), operand_name(is, i));
      add(old.type == operand.type
              ? changed("the stride of " + what, hlo::list(old.strides), hlo::list(operand.strides))
              : changed(what, old.type.brief(), operand.type.brief()));
    }
    return differ;
  }

  void compare_ops(size_t shared) {
    auto at = [&](const Graph& graph) {
      return shared < graph.instructions.size() ? name_of(graph.instructions[shared]) : "the end of the graph";
    };
    add(changed(str("op ", shared + 1), at(earlier_), at(now_)));
    auto counts = surplus(now_, earlier_, op_of);
    for (int sign : {1, -1}) {
      std::set<std::string> ops;
      for (const auto& [op, count] : counts) {
        if (count * sign > 0) ops.insert(str(op, " (", count * sign, ')'));
      }
      if (!ops.empty()) add((sign > 0 ? "ops added: " : "ops gone: ") + hlo::join(ops, std::identity()));
    }
  }

  // With equal instructions, what is left is how they are connected, and what goes in and comes out.
  void compare_ends() {
    for (size_t i = 0; i < now_.instructions.size(); ++i) {
      if (std::ranges::equal(earlier_.operands_of(earlier_.instructions[i]), now_.operands_of(now_.instructions[i])))
        continue;
      return add(name_of(now_.instructions[i]) + " takes its operands from other tensors, or shares them differently");
    }
    compare_outputs(now_, earlier_, " is now kept, because a tensor still refers to it");
    compare_outputs(earlier_, now_, " is no longer kept, because no tensor refers to it");
    if (earlier_.guards.size() != now_.guards.size()) {
      add(changed("the number of writes that a failed check would stop", str(earlier_.guards.size()),
                  str(now_.guards.size())));
    }
    std::vector<Type> types = now_.input_types();
    for (size_t i = 0; i < types.size(); ++i) {
      const Graph::Input& input = now_.inputs[i];
      if (input.kind != earlier_.inputs[i].kind) {
        add(str("an input ", types[i].brief(), " changed between a tensor and a Python number"));
      } else if (input.sharding != earlier_.inputs[i].sharding) {
        add(changed("the sharding of an input " + types[i].brief(), plain(*earlier_.inputs[i].sharding),
                    plain(*input.sharding)));
      } else if (input.donatable != earlier_.inputs[i].donatable) {
        add(str("the memory of an input ", types[i].brief(),
                input.donatable ? " can now be reused, because no tensor refers to it"
                                : " can no longer be reused, because a tensor still refers to it"));
      }
    }
  }

  void compare_outputs(const Graph& having, const Graph& lacking, const char* verdict) {
    std::set<int> others(lacking.outputs.begin(), lacking.outputs.end());
    for (int id : having.outputs) {
      if (others.contains(id)) continue;
      add(str("the result ", now_.type_of(id).brief(), " of ", name_of(now_.instructions[now_.producer(id)]), verdict));
    }
  }

  const Graph& earlier_;
  const Graph& now_;
  std::set<std::string> said_;
  std::set<int> inputs_;  // Those whose change has been told.
};

}  // namespace

std::string describe(const Trace& trace) {
  const Graph& graph = trace.graph;
  auto name = [](int id) { return id < 0 ? str("%in", ~id) : str('%', id); };
  std::string text = "IR {\n";
  std::vector<Type> types = graph.input_types();
  for (int i = 0; i < std::ssize(types); ++i) {
    const std::unique_ptr<const Number>& number = trace.inputs[i]->number;
    text += "  " + name(~i) + " = ";
    text +=
        number ? str(types[i].brief(), " xla::number(", number->real.real() + number->integer, ")\n")
               : str(std::ranges::count(graph.operands, ~i) != 0 ? types[i].brief() + ' ' : "", "xla::device_data()\n");
  }
  for (const Graph::Instruction& instruction : graph.instructions) {
    const Signature& signature = *instruction.signature;
    auto result_name = [&](int64_t i) { return name(instruction.first_result + static_cast<int>(i)); };
    text +=
        str("  ", hlo::join(hlo::range(0, std::ssize(signature.results)), result_name), " = ",
            describe_results(signature), ' ', signature.op, '(', hlo::join(graph.operands_of(instruction), name), ')');
    for (const Argument& argument : signature.arguments) {
      if (argument.constant.index() != 0) text += str(", ", argument.name, '=', to_mlir(argument.constant));
    }
    if (const auto* view = signature.get<View>())
      text += str(", strides=", hlo::list(view->strides), ", offset=", instruction.offset);
    text += '\n';
  }
  return text + "  return " + hlo::join(graph.outputs, name) + "\n}\n";
}

double similarity(const Graph& a, const Graph& b) {
  auto shared = [&](auto feature) {
    double unmatched = 0;
    for (const auto& entry : surplus(a, b, feature)) unmatched += std::abs(entry.second);
    return 1 - unmatched / static_cast<double>(a.instructions.size() + b.instructions.size());
  };
  return 0.9 * shared(op_of) + 0.1 * shared([](const Signature& signature) { return signature.id; });
}

std::vector<std::string> differences(const Graph& earlier, const Graph& now) { return Comparison(earlier, now).found; }

}  // namespace lazuli::graph
