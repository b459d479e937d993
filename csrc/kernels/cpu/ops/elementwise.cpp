// The interpreter's kernels for common elementwise ops in float32. On a small array, a call of ATen spends several
// times as long on dispatch, broadcasting and allocation as on the elements. Large arrays are left to it, and to its
// threads.
#include <ATen/ExpandUtils.h>

#include "graph/aten/aten_call.h"
#include "graph/ir/kernel.h"
#include "kernels/cpu/math/blocking.h"

namespace lazuli::kernels {
namespace {

using graph::DType;
using graph::Replacement;
using graph::Signature;

constexpr int64_t kMostElements = 32768;  // ATen's grain size.

/// The dimensions from `first` to `end` of a view, as one axis, if their strides allow it.
std::optional<Axis> merge(const hlo::Ints& sizes, const hlo::Ints& strides, int64_t first, int64_t end) {
  Axis axis{1, 0};
  for (int64_t dim = first; dim < end; ++dim) {
    if (sizes[dim] == 1) continue;
    if (axis.size > 1 && axis.stride != sizes[dim] * strides[dim]) return std::nullopt;
    axis = {axis.size * sizes[dim], strides[dim]};
  }
  return axis;
}

/// An argument of an elementwise op, broadcast to a matrix that has the result's elements.
struct Broadcast {
  int operand = -1;  // None for a constant.
  float constant = 0;
  Axis rows{}, cols{};

  Elements row(std::span<void* const> operands, int64_t i) const {
    if (operand < 0) return {&constant, true};
    return {static_cast<const float*>(operands[operand]) + i * rows.stride, cols.stride == 0};
  }
};

class ElementwiseKernel final : public graph::Kernel {
 public:
  explicit ElementwiseKernel(Elementwise function) : function_(function) {}

  std::optional<Replacement> accept(const Signature& signature, const std::vector<Geometry>& offered) const override {
    const hlo::Type& type = signature.results[0]->type;
    if (type.dtype != DType::F32 || type.numel() == 0 || type.numel() > kMostElements) return std::nullopt;
    Replacement replacement{offered, {Geometry::contiguous(type)}};
    for (Geometry& operand : replacement.operands) {
      DType& dtype = operand.type.dtype;
      if (operand.type.rank() == 0 && (dtype == DType::F64 || dtype == DType::I64)) dtype = DType::F32;
      if (dtype != DType::F32) return std::nullopt;
    }
    std::array<Broadcast, 3> arguments;
    for (size_t i = 0; i < signature.arguments.size(); ++i) {
      const c10::IValue& given = signature.aten->prototype[i];
      const at::Scalar number = given.isTensor() ? given.toTensor().item() : given.isNone() ? 0 : given.toScalar();
      if (number.isComplex() || number.type() == at::kUInt64) return std::nullopt;
      const std::vector<int>& operands = signature.arguments[i].operands;
      arguments.at(i) = {operands.empty() ? -1 : operands[0], static_cast<float>(number.toDouble())};
    }
    const float exponent = arguments[1].operand < 0 ? arguments[1].constant : 0;
    if (function_ == Elementwise::kPower && exponent != 1 && exponent != 2 && exponent != 3) return std::nullopt;

    for (int64_t split = 0; split <= std::max<int64_t>(type.rank() - 1, 0); ++split) {
      const auto fits = [&](Broadcast& each) { return each.operand < 0 || lay_out(each, offered, type, split); };
      if (!std::ranges::all_of(arguments, fits)) continue;
      const int64_t cols = c10::multiply_integers(c10::IntArrayRef(type.shape).slice(split));
      const int64_t rows = type.numel() / cols;
      if (cols < kShortRow && rows > kShortRow * kShortRow) break;
      replacement.function = [function = function_, arguments, rows, cols](auto operands, auto results) {
        const float parameter = *arguments[2].row(operands, 0).data;
        for (int64_t i = 0; i < rows; ++i) {
          simd().elementwise(function, arguments[0].row(operands, i), arguments[1].row(operands, i), parameter,
                             static_cast<float*>(results[0]) + i * cols, cols);
        }
      };
      return replacement;
    }
    return std::nullopt;
  }

 private:
  static constexpr int64_t kShortRow = 8;

  /// The dimensions from `split` on become the columns. False unless a row is then dense, or one element repeated.
  static bool lay_out(Broadcast& argument, const std::vector<Geometry>& offered, const hlo::Type& result,
                      int64_t split) {
    const Geometry& operand = offered[argument.operand];
    const hlo::Ints strides = std::get<1>(at::inferExpandGeometry(operand.type.shape, operand.strides, result.shape));
    const std::optional<Axis> rows = merge(result.shape, strides, 0, split);
    const std::optional<Axis> cols = merge(result.shape, strides, split, result.rank());
    if (!rows || !cols || cols->stride > 1) return false;
    argument.rows = *rows;
    argument.cols = *cols;
    return true;
  }

  Elementwise function_;
};

[[maybe_unused]] const bool kElementwiseRegistered = [] {
  using enum Elementwise;
  for (const auto& [schemas, function] : {std::pair("aten::add.Tensor aten::add.Scalar", kAdd),
                                          {"aten::sub.Tensor aten::sub.Scalar", kSubtract},
                                          {"aten::mul.Tensor aten::mul.Scalar", kMultiply},
                                          {"aten::div.Tensor aten::div.Scalar", kDivide},
                                          {"aten::neg", kNegate},
                                          {"aten::pow.Tensor_Scalar", kPower},
                                          {"aten::relu", kRelu},
                                          {"aten::threshold_backward", kThresholdBackward},
                                          {"aten::tanh", kTanh},
                                          {"aten::tanh_backward", kTanhBackward}}) {
    graph::register_builtin_kernel(graph::kInterpreter, schemas, std::make_shared<ElementwiseKernel>(function));
  }
  return true;
}();

}  // namespace
}  // namespace lazuli::kernels
