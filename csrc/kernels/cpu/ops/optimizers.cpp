// The kernel for Adam and AdamW: one pass over all the parameters, in place. A call has hundreds of operands and may
// take microseconds, so it works on their addresses and makes no tensors.
#include <cmath>

#include "graph/ir/kernel.h"
#include "kernels/cpu/math/blocking.h"

namespace lazuli::kernels {
namespace {

using graph::DType;
using graph::Geometry;
using graph::Signature;

enum Position : uint8_t {
  kParams,
  kGrads,
  kAverages,
  kSquares,
  kMaxSquares,
  kSteps,
  kLr,
  kBeta1,
  kBeta2,
  kWeightDecay,
  kEps,
  kAmsgrad,
  kMaximize,
  kGradScale,
  kFoundInf
};

constexpr int64_t kChunk = 32768;
constexpr int64_t kMultiplyAddsPerElement = 32;  // The cost of updating one element.

class AdamCall {
 public:
  AdamCall(const Signature& signature, bool decoupled) : signature_(signature), decoupled_(decoupled) {
    for (size_t i = 0; i < signature.arguments[kParams].operands.size(); ++i) {
      const int64_t size = signature.operands[operand(kParams, i)].type.numel();
      for (int64_t first = 0; first < size; first += kChunk)
        chunks_.push_back({i, first, std::min(kChunk, size - first)});
      elements_ += size;
    }
  }

  // Each result aliases its operand.
  void operator()(std::span<void* const> operands, std::span<void* const> /*results*/) const {
    const auto number = [&](Position position, size_t i = 0) -> double {
      const void* data = operands[operand(position, i)];
      const bool wide = signature_.operands[operand(position, i)].type.dtype == DType::F64;
      return wide ? *static_cast<const double*>(data) : *static_cast<const float*>(data);
    };
    const double beta1 = number(kBeta1);
    const double beta2 = number(kBeta2);
    const double decay = number(kWeightDecay);
    run_tasks(std::ssize(chunks_), threads_for(elements_ * kMultiplyAddsPerElement), [&](int64_t task) {
      const Chunk& chunk = chunks_[task];
      const auto data = [&](Position list) {
        return static_cast<float*>(operands[operand(list, chunk.tensor)]) + chunk.first;
      };
      const double step = number(kSteps, chunk.tensor);
      const AdamStep rule{
          .sign = std::get<bool>(signature_.arguments[kMaximize].constant) ? -1.0F : 1.0F,
          .shrink = static_cast<float>(decoupled_ ? 1 - number(kLr) * decay : 1),
          .penalty = static_cast<float>(decoupled_ ? 0 : decay),
          .average_weight = static_cast<float>(1 - beta1),
          .square_decay = static_cast<float>(beta2),
          .square_weight = static_cast<float>(1 - beta2),
          .step_size = static_cast<float>(number(kLr) / (1 - std::pow(beta1, step))),
          .correction = static_cast<float>(1 / std::sqrt(1 - std::pow(beta2, step))),
          .eps = static_cast<float>(number(kEps)),
      };
      simd().adam(rule, data(kGrads), data(kParams), data(kAverages), data(kSquares), chunk.size);
    });
  }

 private:
  struct Chunk {
    size_t tensor;
    int64_t first, size;
  };

  int operand(Position position, size_t i) const { return signature_.arguments[position].operands[i]; }

  const Signature& signature_;  // The program that holds this function holds the signature too.
  bool decoupled_;
  std::vector<Chunk> chunks_;
  int64_t elements_ = 0;
};

bool is_plain_float_step(const Signature& signature) {
  const std::vector<graph::Argument>& arguments = signature.arguments;
  if (std::get<bool>(arguments[kAmsgrad].constant) || !arguments[kMaxSquares].operands.empty()) return false;
  if (arguments[kGradScale].operands[0] >= 0 || arguments[kFoundInf].operands[0] >= 0) return false;
  for (int position = kParams; position <= kEps; ++position) {
    const std::vector<int>& operands = arguments[position].operands;
    const size_t count = position > kSteps ? 1 : arguments[kParams].operands.size();
    if (position != kMaxSquares && operands.size() != count) return false;
    for (size_t i = 0; i < operands.size(); ++i) {
      const hlo::Type& type = signature.operands[operands[i]].type;
      const bool fits = position >= kSteps ? type.numel() == 1 && (type.dtype == DType::F32 || type.dtype == DType::F64)
                                           : type.dtype == DType::F32 &&
                                                 type == signature.operands[arguments[kParams].operands[i]].type;
      if (!fits) return false;
    }
  }
  return true;
}

class Adam final : public graph::Kernel {
 public:
  explicit Adam(bool decoupled) : decoupled_(decoupled) {}

  std::optional<graph::Replacement> accept(const Signature& signature,
                                           const std::vector<Geometry>& offered) const override {
    if (!is_plain_float_step(signature)) return std::nullopt;
    graph::Replacement replacement{{}, {}, AdamCall(signature, decoupled_)};
    for (const Geometry& operand : offered) replacement.operands.push_back(Geometry::contiguous(operand.type));
    for (const Position list : {kParams, kGrads, kAverages, kSquares}) {
      for (const int operand : signature.arguments[list].operands) {
        // The gradients are returned unchanged, so the recorder has already forwarded them.
        if (list != kGrads) replacement.overwrites.emplace_back(replacement.results.size(), operand);
        replacement.results.push_back(list != kGrads ? std::optional(replacement.operands[operand]) : std::nullopt);
      }
    }
    return replacement;
  }

 private:
  bool decoupled_;
};

[[maybe_unused]] const bool kRegistered =
    graph::register_builtin_kernel("CPU", "aten::_fused_adam aten::_fused_adam.tensor_lr",
                                   std::make_shared<Adam>(false)) &&
    graph::register_builtin_kernel("CPU", "aten::_fused_adamw aten::_fused_adamw.tensor_lr",
                                   std::make_shared<Adam>(true));

}  // namespace
}  // namespace lazuli::kernels
