#include "stablehlo/elementwise.h"

#include <torch/headeronly/util/Float8_e4m3fn.h>

#include <algorithm>
#include <limits>

#include "stablehlo/movement.h"

namespace lazuli::hlo {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

std::string spell(Literal literal, DType dtype) {
  double number = std::visit([](auto v) { return static_cast<double>(v); }, literal.value);
  if (DType narrow = target().emitted(dtype); narrow != dtype) {
    if (dtype == DType::I64) literal = std::clamp<double>(number, INT32_MIN, INT32_MAX);  // Extremes stay extremes.
    return spell(is_integer(dtype) ? literal : static_cast<float>(number), narrow);
  }
  if (dtype == DType::Bool) return number != 0 ? "true" : "false";
  if (is_floating(dtype)) return float_literal(number, dtype);
  if (is_complex(dtype)) return '(' + float_literal(number, real_dtype(dtype)) + ", 0.0)";
  // An integer wraps to the dtype's width.
  int64_t unused = 64 - 8 * byte_size(dtype);
  uint64_t top = static_cast<uint64_t>(std::visit([](auto v) { return static_cast<int64_t>(v); }, literal.value))
                 << unused;
  return is_unsigned(dtype) ? std::to_string(top >> unused) : std::to_string(static_cast<int64_t>(top) >> unused);
}

Value dense(const Type& type, const std::string& elements) {
  return emit("stablehlo.constant", {}, type, "value = dense<" + elements + "> : " + target().emitted(type).mlir());
}

Values broadcast_operands(std::string_view op, Operand a, Operand b) {
  Value x = a.materialize(b);
  Value y = b.materialize(a);
  if (x.dtype() != y.dtype()) {
    throw TypeError(str(op, " expected operands of one dtype, but got ", x.type().brief(), " and ", y.type().brief()));
  }
  return broadcast_all({x, y});
}

Value compare(std::string_view direction, Operand a, Operand b) {
  Values operands = broadcast_operands("compare", a, b);
  return emit_elementwise("stablehlo.compare", operands, DType::Bool,
                          "comparison_direction = #stablehlo<comparison_direction " + std::string(direction) + '>');
}

// XLA's CPU backend loses NaN where it delegates a maximum to its vector library, as it does before a large reduction.
Value extremum(std::string_view op, Operand a, Operand b) {
  Value x = a.materialize(b);
  Value y = b.materialize(a);
  Value result = binary(op, x, y);
  return is_floating(x.dtype()) ? where(is_nan(x), x, where(is_nan(y), y, result)) : result;
}

// Older versions of XLA's CPU compiler, as plugins have, make a float8 from a float16, and so round twice.
Value rounded_to_float8(const Value& x, DType dtype) {
  constexpr int32_t kExponentBits = 0x7F800000;
  auto [least_normal, spacing] = dtype == DType::F8E4M3 ? std::pair(0x1p-6, 0x1p-3) : std::pair(0x1p-14, 0x1p-2);
  Value step = max(bitcast(bitcast(x, DType::I32) & kExponentBits, DType::F32), least_normal) * spacing;
  return where(is_finite(x), round(x / step) * step, x);
}

Value to_real(std::string_view op, const Value& x) { return emit_elementwise(op, {x}, real_dtype(x.dtype())); }

}  // namespace

Value constant(DType dtype, Literal value) { return dense({dtype, {}}, spell(value, dtype)); }

Value constant(const Type& type, const std::vector<Literal>& values) {
  if (values.empty()) return full(type, 0);
  std::string elements = join(values, [&](Literal v) { return spell(v, type.dtype); });
  return reshape(dense({type.dtype, {static_cast<int64_t>(values.size())}}, '[' + elements + ']'), type.shape);
}

Value full(const Type& type, Literal value) { return broadcast_to(constant(type.dtype, value), type.shape); }

Value lowest(DType dtype) {
  if (is_signed_integer(dtype)) return constant(dtype, uint64_t{1} << (8 * byte_size(dtype) - 1));
  return is_floating(dtype) || is_complex(dtype) ? constant(dtype, -kInfinity) : constant(dtype, 0);
}

Value highest(DType dtype) {
  if (is_signed_integer(dtype)) return constant(dtype, (uint64_t{1} << (8 * byte_size(dtype) - 1)) - 1);
  return is_floating(dtype) || is_complex(dtype) ? constant(dtype, kInfinity) : constant(dtype, -1);
}

Value iota(const Type& type, int64_t dim) { return emit("stablehlo.iota", {}, type, str("iota_dimension = ", dim)); }

Value Operand::materialize(const Operand& other) const {
  if (value_ != nullptr) return *value_;
  if (other.value_ == nullptr) throw TypeError("two C++ numbers have no dtype");
  return constant(other.value_->dtype(), number_);
}

Value convert(const Value& x, DType dtype) {
  if (x.dtype() == dtype) return x;
  if (dtype == DType::Bool) return x != 0;
  if (is_complex(x.dtype()) && !is_complex(dtype)) return convert(real(x), dtype);
  // XLA saturates where C++ compilers wrap.
  if (is_floating(x.dtype()) && is_integer(dtype) && byte_size(dtype) < 4)
    return convert(convert(x, dtype == DType::U8 && x.dtype() == DType::F64 ? DType::I64 : DType::I32), dtype);
  if (is_floating(x.dtype()) && is_unsigned(dtype) && target().has_xla_cpu_compiler && target().has_64_bit_types) {
    Value wide = is_low_precision(x.dtype()) ? convert(x, DType::F32) : x;
    Value is_high = wide >= 0x1p63;
    Value low_bits = convert(where(is_high, wide - 0x1p63, wide), DType::I64);
    return convert(where(is_high, low_bits ^ lowest(DType::I64), low_bits), dtype);
  }
  // Eager goes through float32, and so may round twice.
  if (is_low_precision(dtype) && x.dtype() != DType::F32 && (byte_size(x.dtype()) >= 4 || dtype == DType::F8E4M3)) {
    return convert(convert(x, DType::F32), dtype);
  }
  // This dtype has no infinity. Past its range, XLA and older versions of eager give NaN, and newer ones saturate.
  constexpr float kGreatestF8E4M3 = 448;
  bool saturates = dtype == DType::F8E4M3 && c10::Float8_e4m3fn(2 * kGreatestF8E4M3) == kGreatestF8E4M3;
  Value source = saturates ? clamp(x, -kGreatestF8E4M3, kGreatestF8E4M3) : x;
  bool to_float8 = x.dtype() == DType::F32 && is_floating(dtype) && byte_size(dtype) == 1;
  if (to_float8 && target().is_accelerator && target().has_xla_cpu_compiler) source = rounded_to_float8(source, dtype);
  return emit_elementwise("stablehlo.convert", {source}, dtype);
}

Value bitcast(const Value& x, DType dtype) {
  if (x.dtype() == dtype) return x;
  Ints shape = x.shape();
  // XLA's bitcast_convert supports neither bool nor complex.
  if (x.dtype() == DType::Bool) return bitcast(convert(x, DType::U8), dtype);
  if (dtype == DType::Bool) return bitcast(x, DType::U8) != 0;
  if ((target().emitted(x.dtype()) == x.dtype()) != (target().emitted(dtype) == dtype)) {
    throw TypeError(
        str("the platform has no 64-bit types, so ", x.type().brief(), " cannot be viewed as ", numpy_name(dtype)));
  }
  int64_t from = byte_size(x.dtype());
  int64_t to = byte_size(dtype);
  if (from < to) shape.pop_back();
  if (from > to) shape.push_back(from / to);
  if (is_complex(x.dtype())) {
    Value parts = stack({real(x), imag(x)}, x.rank());
    if (to > from / 2) parts = reshape(parts, {x.numel() * from / to, 2 * to / from});
    return reshape(bitcast(parts, dtype), shape);
  }
  if (is_complex(dtype)) {
    int64_t count = product(shape);
    Value grouped = from < to / 2 ? reshape(x, {count * 2, to / 2 / from}) : x;
    Value parts = reshape(bitcast(grouped, real_dtype(dtype)), {count, 2});
    return reshape(complex(slice(parts, 1, 0, 1), slice(parts, 1, 1, 2)), shape);
  }
  return emit("stablehlo.bitcast_convert", {x}, {dtype, shape});
}

Value unary(std::string_view op, const Value& x) { return emit_elementwise(op, {x}, x.dtype()); }

Value binary(std::string_view op, Operand a, Operand b) {
  Values operands = broadcast_operands(op, a, b);
  return emit_elementwise(op, operands, operands[0].dtype());
}

Value operator+(Operand a, Operand b) {
  // XLA would fold `true + true` to false.
  return binary(a.materialize(b).dtype() == DType::Bool ? "stablehlo.or" : "stablehlo.add", a, b);
}
Value operator-(Operand a, Operand b) { return binary("stablehlo.subtract", a, b); }
Value operator*(Operand a, Operand b) { return binary("stablehlo.multiply", a, b); }
Value operator/(Operand a, Operand b) { return binary("stablehlo.divide", a, b); }
Value operator%(Operand a, Operand b) { return binary("stablehlo.remainder", a, b); }
Value operator&(Operand a, Operand b) { return binary("stablehlo.and", a, b); }
Value operator|(Operand a, Operand b) { return binary("stablehlo.or", a, b); }
Value operator^(Operand a, Operand b) { return binary("stablehlo.xor", a, b); }
Value operator<<(Operand a, Operand b) { return binary("stablehlo.shift_left", a, b); }
Value operator>>(Operand a, Operand b) {
  Value x = a.materialize(b);
  return binary(is_unsigned(x.dtype()) ? "stablehlo.shift_right_logical" : "stablehlo.shift_right_arithmetic", x, b);
}
Value operator==(Operand a, Operand b) { return compare("EQ", a, b); }
Value operator!=(Operand a, Operand b) { return compare("NE", a, b); }
Value operator<(Operand a, Operand b) { return compare("LT", a, b); }
Value operator<=(Operand a, Operand b) { return compare("LE", a, b); }
Value operator>(Operand a, Operand b) { return compare("GT", a, b); }
Value operator>=(Operand a, Operand b) { return compare("GE", a, b); }
Value operator-(const Value& x) { return unary("stablehlo.negate", x); }
Value operator~(const Value& x) { return unary("stablehlo.not", x); }

Value max(Operand a, Operand b) { return extremum("stablehlo.maximum", a, b); }
Value min(Operand a, Operand b) { return extremum("stablehlo.minimum", a, b); }
Value clamp(const Value& x, Operand low, Operand high) { return min(max(x, low), high); }
Value pow(Operand a, Operand b) { return binary("stablehlo.power", a, b); }
Value atan2(Operand a, Operand b) {
  // Hides a constant `b` of 1, for which XLA would call its own atan, which crashes with 512-bit vectors.
  Value y = a.materialize(b);
  return binary("stablehlo.atan2", y, where(is_nan(y), y, b));
}

Value where(const Value& condition, Operand a, Operand b) {
  Values branches = broadcast_operands("where", a, b);
  Values operands = broadcast_all({convert(condition, DType::Bool), branches[0], branches[1]});
  return emit_elementwise("stablehlo.select", operands, operands[1].dtype());
}

Value abs(const Value& x) {
  return x.dtype() == DType::Bool || is_unsigned(x.dtype()) ? x : to_real("stablehlo.abs", x);
}

Value is_finite(const Value& x) {
  if (is_complex(x.dtype())) return is_finite(real(x)) & is_finite(imag(x));
  return is_floating(x.dtype()) ? emit_elementwise("stablehlo.is_finite", {x}, DType::Bool)
                                : full({DType::Bool, x.shape()}, true);
}

Value real(const Value& x) { return is_complex(x.dtype()) ? to_real("stablehlo.real", x) : x; }
Value imag(const Value& x) { return is_complex(x.dtype()) ? to_real("stablehlo.imag", x) : full(x.type(), 0); }
Value conj(const Value& x) { return is_complex(x.dtype()) ? complex(real(x), -imag(x)) : x; }

Value complex(const Value& real, const Value& imag) {
  Values parts = broadcast_operands("complex", real, imag);
  return emit("stablehlo.complex", parts, {real.dtype() == DType::F64 ? DType::C128 : DType::C64, parts[0].shape()});
}

}  // namespace lazuli::hlo
