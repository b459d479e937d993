// Element types and tensor types of StableHLO, and helpers that print lists and literals as MLIR text.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

namespace lazuli::hlo {

enum class DType : uint8_t {
  Bool,
  I8,
  I16,
  I32,
  I64,
  U8,
  U16,
  U32,
  U64,
  F8E4M3,
  F8E5M2,
  F16,
  BF16,
  F32,
  F64,
  C64,
  C128
};

using Ints = std::vector<int64_t>;

constexpr bool is_signed_integer(DType t) { return t >= DType::I8 && t <= DType::I64; }
constexpr bool is_unsigned(DType t) { return t >= DType::U8 && t <= DType::U64; }
/// Bool is not an integer.
constexpr bool is_integer(DType t) { return is_signed_integer(t) || is_unsigned(t); }
constexpr bool is_floating(DType t) { return t >= DType::F8E4M3 && t <= DType::F64; }
constexpr bool is_complex(DType t) { return t >= DType::C64; }
constexpr bool is_low_precision(DType t) { return is_floating(t) && t < DType::F32; }
/// The type of a complex number's parts; any other type is its own.
constexpr DType real_dtype(DType t) {
  if (!is_complex(t)) return t;
  return t == DType::C64 ? DType::F32 : DType::F64;
}

/// The 32-bit type that stands for a 64-bit one on a platform that has none. Any other type is its own.
DType narrowed(DType dtype);

int64_t byte_size(DType dtype);
std::string_view numpy_name(DType dtype);
/// The dtype that MLIR spells so, if there is one.
std::optional<DType> dtype_in_mlir(std::string_view name);

int64_t product(const Ints& values);

struct Type {
  DType dtype = DType::F32;
  Ints shape;

  int64_t rank() const { return static_cast<int64_t>(shape.size()); }
  int64_t numel() const { return product(shape); }
  int64_t bytes() const { return numel() * byte_size(dtype); }
  /// `tensor<2x3xf32>`
  std::string mlir() const;
  /// `f32[2,3]`
  std::string brief() const;
  bool operator==(const Type&) const = default;
};

/// Concatenates anything that has an `operator<<`.
template <typename... Parts>
std::string str(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  (out << ... << parts);
  return std::move(out).str();
}

/// `function(item)` for each item, called in order.
template <typename Items, typename Function>
auto map_vector(const Items& items, Function function) {
  std::vector<std::remove_cvref_t<decltype(std::invoke(function, *items.begin()))>> results;
  for (const auto& item : items) results.push_back(std::invoke(function, item));
  return results;
}

/// `spell(item)` for each item, with `separator` between them.
template <typename Items, typename Spell>
std::string join(const Items& items, Spell spell, std::string_view separator = ", ") {
  std::string text;
  bool first = true;
  for (const auto& item : items) {
    if (!first) text += separator;
    text += spell(item);
    first = false;
  }
  return text;
}

/// `[1, 2]`
std::string list(const Ints& values);
/// `array<i64: 1, 2>`
std::string array(const Ints& values);
/// A string literal that holds exactly these bytes.
std::string quote(std::string_view text);
/// A floating-point literal that reads back as `value` rounded to `dtype`, infinities and NaN included.
std::string float_literal(double value, DType dtype);

/// Whether a pass over the whole of a large array would cost far more than the work on this many of its elements.
constexpr bool is_small_part(int64_t part, int64_t whole) { return whole >= (1 << 16) && part <= whole / 16; }

}  // namespace lazuli::hlo
