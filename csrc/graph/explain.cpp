#include "graph/explain.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "graph/emitter.h"
#include "lowering/lowering.h"

namespace lazuli::graph {
namespace {

using hlo::str;

// For each value of `feature`, how many more of a's steps have it than of b's.
template <typename Feature>
auto surplus(const Graph& a, const Graph& b, Feature feature) {
  std::unordered_map<decltype(feature(Signature())), int> counts;
  for (const Graph::Step& step : a.steps) ++counts[feature(*step.signature)];
  for (const Graph::Step& step : b.steps) --counts[feature(*step.signature)];
  return counts;
}

std::string_view op_of(const Signature& signature) { return signature.op; }

std::string changed(const std::string& what, const std::string& was, const std::string& is) {
  return what + " was " + was + " and is now " + is;
}

std::string name_of(const Graph::Step& step) {
  std::string name = step.signature->view ? "a view" : step.signature->op;
  return step.source ? str(name, " at ", step.source->file, ':', step.source->line) : name;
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
  return spell(argument.constant);
}

std::string plain(const hlo::Sharding& sharding) { return sharding.hlo().empty() ? "none" : sharding.hlo(); }

std::string result_types(const Signature& signature) {
  return hlo::join(signature.results, [](const auto& result) { return result ? result->type.brief() : "None"; });
}

class Comparison {
 public:
  Comparison(const Graph& earlier, const Graph& now) : earlier_(earlier), now_(now) {
    size_t shared = 0;
    size_t shorter = std::min(earlier.steps.size(), now.steps.size());
    while (shared < shorter && earlier.steps[shared].signature->op == now.steps[shared].signature->op) ++shared;
    for (size_t i = 0; i < shared; ++i) compare_steps(earlier.steps[i], now.steps[i]);
    if (shared < earlier.steps.size() || shared < now.steps.size()) {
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

  void compare_steps(const Graph::Step& before, const Graph::Step& after) {
    const Signature& was = *before.signature;
    const Signature& is = *after.signature;
    if (before.offset != after.offset && was.id == is.id) {
      add(changed("the offset of " + name_of(after), str(before.offset), str(after.offset)) +
          "; from now on it is an input, and moves without a compile");
    }
    if (was.id == is.id) return;
    bool by_arguments = compare_arguments(was, after);
    if (compare_operands(was, after) || by_arguments) return;
    if (result_types(was) != result_types(is)) {
      add(changed("the result of " + name_of(after), result_types(was), result_types(is)));
    } else if (was.view && was.view->strides != is.view->strides) {
      add(changed("the stride of " + name_of(after), hlo::list(was.view->strides), hlo::list(is.view->strides)));
    } else {
      add("the body of " + name_of(after) + " differs");
    }
  }

  bool compare_arguments(const Signature& was, const Graph::Step& after) {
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

  // The type of an operand that another step made is that step's to explain.
  bool compare_operands(const Signature& was, const Graph::Step& after) {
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
      return shared < graph.steps.size() ? name_of(graph.steps[shared]) : "the end of the graph";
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

  // With equal steps, what is left is how they are connected, and what goes in and comes out.
  void compare_ends() {
    for (size_t i = 0; i < now_.steps.size(); ++i) {
      if (std::ranges::equal(earlier_.operands_of(earlier_.steps[i]), now_.operands_of(now_.steps[i]))) continue;
      return add(name_of(now_.steps[i]) + " takes its operands from other tensors, or shares them differently");
    }
    compare_outputs(now_, earlier_, " is now kept, because a tensor still refers to it");
    compare_outputs(earlier_, now_, " is no longer kept, because no tensor refers to it");
    std::vector<Type> types = now_.input_types();
    for (size_t i = 0; i < types.size(); ++i) {
      const Graph::Input& input = now_.inputs[i];
      if (input.kind != earlier_.inputs[i].kind) {
        add(str("an input ", types[i].brief(), " changed between a tensor and a Python number"));
      } else if (input.sharding != earlier_.inputs[i].sharding) {
        add(changed("the sharding of an input " + types[i].brief(), plain(*earlier_.inputs[i].sharding),
                    plain(*input.sharding)));
      } else if (input.expiring != earlier_.inputs[i].expiring) {
        add(str("the memory of an input ", types[i].brief(),
                input.expiring ? " can now be reused, because no tensor refers to it"
                               : " can no longer be reused, because a tensor still refers to it"));
      }
    }
  }

  void compare_outputs(const Graph& having, const Graph& lacking, const char* verdict) {
    std::set<int> others(lacking.outputs.begin(), lacking.outputs.end());
    for (int id : having.outputs) {
      if (others.contains(id)) continue;
      add(str("the result ", now_.type_of(id).brief(), " of ", name_of(now_.steps[now_.producer(id)]), verdict));
    }
  }

  const Graph& earlier_;
  const Graph& now_;
  std::set<std::string> said_;
  std::set<int> inputs_;  // Those whose change has been told.
};

}  // namespace

double similarity(const Graph& a, const Graph& b) {
  auto shared = [&](auto feature) {
    double unmatched = 0;
    for (const auto& entry : surplus(a, b, feature)) unmatched += std::abs(entry.second);
    return 1 - unmatched / static_cast<double>(a.steps.size() + b.steps.size());
  };
  return 0.9 * shared(op_of) + 0.1 * shared([](const Signature& signature) { return signature.id; });
}

std::vector<std::string> differences(const Graph& earlier, const Graph& now) { return Comparison(earlier, now).found; }

}  // namespace lazuli::graph
