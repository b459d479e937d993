#include "stablehlo/type.h"

#include <array>
#include <charconv>
#include <cmath>
#include <numeric>

namespace lazuli::hlo {
namespace {

struct Description {
  std::string_view mlir, brief, numpy;
  int64_t bytes;
  // MLIR spells these only as bit patterns.
  std::string_view infinity{}, minus_infinity{}, nan{};
};

const Description& describe(DType dtype) {
  static constexpr std::array<Description, 17> kTable{{
      {"i1", "pred", "bool", 1},
      {"i8", "s8", "int8", 1},
      {"i16", "s16", "int16", 2},
      {"i32", "s32", "int32", 4},
      {"i64", "s64", "int64", 8},
      {"ui8", "u8", "uint8", 1},
      {"ui16", "u16", "uint16", 2},
      {"ui32", "u32", "uint32", 4},
      {"ui64", "u64", "uint64", 8},
      {"f8E4M3FN", "f8e4m3fn", "float8_e4m3fn", 1, "0x7E", "0xFE", "0x7F"},  // No infinity: the extremes stand in.
      {"f8E5M2", "f8e5m2", "float8_e5m2", 1, "0x7C", "0xFC", "0x7E"},
      {"f16", "f16", "float16", 2, "0x7C00", "0xFC00", "0x7E00"},
      {"bf16", "bf16", "bfloat16", 2, "0x7F80", "0xFF80", "0x7FC0"},
      {"f32", "f32", "float32", 4, "0x7F800000", "0xFF800000", "0x7FC00000"},
      {"f64", "f64", "float64", 8, "0x7FF0000000000000", "0xFFF0000000000000", "0x7FF8000000000000"},
      {"complex<f32>", "c64", "complex64", 8},
      {"complex<f64>", "c128", "complex128", 16},
  }};
  return kTable.at(static_cast<size_t>(dtype));
}

std::string digits(int64_t value) { return std::to_string(value); }

}  // namespace

DType narrowed(DType dtype) {
  if (dtype == DType::I64) return DType::I32;
  if (dtype == DType::U64) return DType::U32;
  if (dtype == DType::F64) return DType::F32;
  return dtype == DType::C128 ? DType::C64 : dtype;
}

int64_t byte_size(DType dtype) { return describe(dtype).bytes; }
std::string_view numpy_name(DType dtype) { return describe(dtype).numpy; }

std::optional<DType> dtype_in_mlir(std::string_view name) {
  for (int i = 0; i <= static_cast<int>(DType::C128); ++i) {
    if (describe(static_cast<DType>(i)).mlir == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

int64_t product(const Ints& values) {
  return std::accumulate(values.begin(), values.end(), int64_t{1}, std::multiplies<>());
}

std::string Type::mlir() const {
  std::string text = "tensor<";
  for (int64_t size : shape) text += digits(size) + 'x';
  return text.append(describe(dtype).mlir) + '>';
}

std::string Type::brief() const { return std::string(describe(dtype).brief) + '[' + join(shape, digits, ",") + ']'; }

std::string list(const Ints& values) { return '[' + join(values, digits) + ']'; }

std::string array(const Ints& values) {
  return values.empty() ? "array<i64>" : "array<i64: " + join(values, digits) + '>';
}

std::string quote(std::string_view text) {
  static constexpr std::string_view kHex = "0123456789ABCDEF";
  std::string literal = "\"";
  for (char c : text) {
    auto byte = static_cast<unsigned char>(c);
    if (byte >= ' ' && byte < 127 && c != '"' && c != '\\') {
      literal += c;
    } else {
      literal += {'\\', kHex[byte / 16], kHex[byte % 16]};
    }
  }
  return literal + '"';
}

std::string float_literal(double value, DType dtype) {
  const Description& type = describe(dtype);
  if (std::isnan(value)) return std::string(type.nan);
  if (std::isinf(value)) return std::string(value > 0 ? type.infinity : type.minus_infinity);
  std::array<char, 32> buffer{};
  std::string text(buffer.data(), std::to_chars(buffer.data(), buffer.data() + buffer.size(), value).ptr);
  if (text.find('.') == std::string::npos) text.insert(std::min(text.find('e'), text.size()), ".0");
  return text;
}

}  // namespace lazuli::hlo
