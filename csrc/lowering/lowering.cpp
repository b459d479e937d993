#include "lowering/lowering.h"

#include <algorithm>
#include <ranges>
#include <unordered_map>

namespace lazuli::lowering {
namespace {

thread_local LoweringCall* current_call = nullptr;

std::unordered_map<std::string, Lowering>& table() {
  static std::unordered_map<std::string, Lowering> lowerings;
  return lowerings;
}

// A number that was recorded as a constant, where the lowering takes a Value.
Value as_value(const Argument& argument) {
  if (const auto* value = std::get_if<Value>(&argument)) return *value;
  if (const auto* flag = detail::attribute_if<bool>(argument)) return constant(DType::Bool, *flag);
  if (const auto* integer = detail::attribute_if<int64_t>(argument)) return constant(DType::I64, *integer);
  return constant(real_dtype(current_call->promoted) == DType::F64 ? DType::F64 : DType::F32,
                  detail::read<double>(argument));
}

Value convert_for_family(V x, Family family) {
  if (family == Family::Comparison) return convert(x, promoted_dtype());
  // Eager rounds a tensor to the result's dtype before it computes, but keeps a scalar's precision.
  DType dtype = result_type().dtype;
  return convert(x.rank() == 0 ? x : convert(x, dtype), opmath_dtype(dtype));
}

Values run_function(const Lowering& lowering, LoweringCall& call) {
  for (size_t i = 0; i < lowering.takes_value.size(); ++i) {
    Argument& argument = call.arguments.at(i);
    if (!lowering.takes_value[i] || detail::is_none(argument)) continue;
    if (std::holds_alternative<Attribute>(argument)) call.constants.push_back(i);
    argument = as_value(argument);
    if (lowering.family != Family::Plain) argument = convert_for_family(std::get<Value>(argument), lowering.family);
  }
  return lowering.function(call);
}

}  // namespace

bool add(std::string_view names, const Lowering& lowering) {
  for (auto word : std::views::split(names, ' ')) {
    std::string name(word.begin(), word.end());
    table().emplace(name.find("::") == std::string::npos ? "aten::" + name : name, lowering);
  }
  return true;
}

const Lowering* find(const std::string& name) {
  auto entry = table().find(name);
  return entry == table().end() ? nullptr : &entry->second;
}

Values run(const Lowering& lowering, LoweringCall& call) {
  current_call = &call;
  bool all_empty = std::ranges::all_of(call.results, [](const auto& type) { return !type || type->numel() == 0; });
  Values results = all_empty ? Values(call.results.size()) : run_function(lowering, call);
  if (results.size() != call.results.size()) {
    throw TypeError(str("the lowering gave ", results.size(), " results, not ", call.results.size()));
  }
  for (size_t i = 0; i < results.size(); ++i) {
    const std::optional<Type>& expected = call.results[i];
    Value& result = results[i];
    if (!expected || expected->numel() == 0) {
      result = expected ? full(*expected, 0) : Value();
      continue;
    }
    result = convert(result, expected->dtype);
    if (lowering.family != Family::Plain) result = broadcast_to(result, expected->shape);
    if (!result.defined() || result.type() != *expected) {
      throw TypeError(str("the lowering gave ", result.type().brief(), " for result ", i, ", not ", expected->brief()));
    }
  }
  return results;
}

const Type& result_type(size_t index) {
  const std::optional<Type>& type = current_call->results.at(index);
  if (!type) throw TypeError(str("the lowering asked for the type of result ", index, ", which is None"));
  return *type;
}

bool has_result(size_t index) { return current_call->results.at(index).has_value(); }
bool is_constant(size_t position) { return std::ranges::count(current_call->constants, position) != 0; }
DType promoted_dtype() { return current_call->promoted; }
Value random_key() { return bitcast(current_call->random_key(), DType::U64); }

Values& run_on_replicas(const Ints& ranks) {
  current_call->replicas = ranks;
  return current_call->after;
}

void check(V ok, std::string message, Check::Kind kind) {
  current_call->checks.push_back({~amin(ok, all_dims(ok)), constant(DType::I64, 0), std::move(message), kind});
}

void check_range(V index, int64_t low, int64_t high, std::string_view noun, bool is_index_error) {
  if (index.numel() == 0) return;
  Value wide = convert(index, DType::I64);
  Value least = amin(wide, all_dims(index));
  Value greatest = amax(wide, all_dims(index));
  current_call->checks.push_back({(least < low) | (greatest >= high), where(least < low, least, greatest),
                                  str(noun, " {} is out of bounds: expected the range [", low, ", ", high, ')'),
                                  is_index_error ? Check::Kind::Index : Check::Kind::Other});
}

Ints wrap_dims(const Ints& dims, int64_t rank) {
  return rank == 0 ? Ints() : map_vector(dims, [&](int64_t dim) { return wrap_dim(dim, rank); });
}

Ints reduced_dims(const std::optional<Ints>& dims, int64_t rank) {
  return dims && !dims->empty() ? wrap_dims(*dims, rank) : range(0, rank);
}

}  // namespace lazuli::lowering
