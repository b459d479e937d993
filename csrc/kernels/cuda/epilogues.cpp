// ReLU and the tanh GELU on the CUDA platform, in the forms that XLA hands to cuBLASLt as a product's epilogue. By
// themselves those forms would be worse than the lowerings, so they are used only right after such a product.
#include <algorithm>
#include <map>

#include "graph/ir/kernel.h"
#include "kernels/cuda/self_test.h"
#include "lowering/numerics.h"

namespace lazuli::kernels {
namespace {

using namespace lowering;  // NOLINT(google-build-using-namespace): these are lowerings.
using graph::Signature;

Value bare_relu(V x) { return binary("stablehlo.maximum", x, 0); }

// XLA matches just this grouping, in the product's dtype. cuBLASLt then computes it in float32.
Value matched_gelu(V x) {
  Override one_library_call(target().needs_safeguards, false);
  return x * (0.5 * (1 + tanh(kSqrt2OverPi * (x + kGeluCubic * (x * (x * x))))));
}

// Whether the epilogue gives the lowering's values, and for NaN, which a library's maximum may drop, NaN.
Value agrees(const char* op, const Lowering& epilogue, DType dtype) {
  constexpr int64_t kSize = 128;
  Type matrix{dtype, {kSize, kSize}};
  Value x = where(iota({DType::I32, matrix.shape}, 0) == 1, std::nan(""), test_data(matrix, 1));
  Values data = Function::current().emit("stablehlo.optimization_barrier",
                                         {x, test_data(matrix, 2) / 8, test_data({dtype, {kSize}}, 3)},
                                         {matrix, matrix, {dtype, {kSize}}});
  auto activated = [&](const Lowering& activation, V input) {
    LoweringCall call;
    call.arguments = {dot_general(input, data[1], {{1}}, {{1}}) + data[2], Attribute(std::string("tanh"))};
    call.results = {matrix};
    return widen(run(activation, call)[0]);
  };
  Value actual = activated(epilogue, data[0]);
  Value expected = activated(*find(op), unary("stablehlo.optimization_barrier", data[0]));  // A product of its own.
  double tolerance = dtype == DType::F32 ? 1e-5 : dtype == DType::F16 ? 2e-3 : 1.6e-2;
  Value is_close = abs(actual - expected) <= tolerance * (abs(expected) + 1);
  return amin(where(is_nan(expected), is_nan(actual), is_close), {0, 1});
}

// XLA leaves a smaller product to its own loops, and pads one of other sizes, which parts it from its epilogue.
bool goes_to_cublas(const Signature& product) {
  constexpr int64_t kAlignment = 8;
  constexpr int64_t kLeastSize = 16;
  bool is_linear = product.op == "lazuli::linear";
  if (!is_linear && product.schema != "aten::mm" && product.schema != "aten::addmm") return false;
  auto is_scale = [](const graph::Argument& argument) { return argument.kind == graph::Argument::Kind::Number; };
  bool adds_a_matrix = product.op == "aten::addmm" && product.operands[0].type.rank() != 1;
  if (adds_a_matrix || std::ranges::any_of(product.arguments, is_scale)) return false;
  const Type& result = product.results[0]->type;
  int64_t columns = result.shape.back();
  int64_t terms = product.operands[product.op == "aten::addmm" ? 1 : 0].type.shape.back();
  auto suits = [](int64_t size) { return size >= kLeastSize && size % kAlignment == 0; };
  return (result.dtype == DType::F32 || result.dtype == DType::F16 || result.dtype == DType::BF16) && suits(columns) &&
         suits(terms) && suits(result.numel() / columns) &&
         (product.op != "aten::addmm" || product.operands[0].type.numel() == columns);
}

class Epilogue final : public graph::Kernel {
 public:
  Epilogue(const char* op, Value (*form)(V)) : op_(op), form_(detail::adapt(form, Family::Plain)) {}

  bool may_follow(const Signature* producer) const override { return producer != nullptr && goes_to_cublas(*producer); }

  std::optional<graph::Replacement> accept(const Signature& signature,
                                           const std::vector<Geometry>& /*offered*/) const override {
    auto is_exact_gelu = [](const graph::Argument& each) { return each.constant == Attribute(std::string("none")); };
    if (std::ranges::any_of(signature.arguments, is_exact_gelu)) return std::nullopt;
    DType dtype = signature.results[0]->type.dtype;
    if (!passed_.contains(dtype)) passed_[dtype] = passes_self_test([&] { return agrees(op_, form_, dtype); });
    return passed_[dtype] ? std::optional(graph::Replacement{.definition = &form_}) : std::nullopt;
  }

  bool needs_xla() const override { return true; }

 private:
  const char* op_;
  Lowering form_;
  mutable std::map<DType, bool> passed_;  // Guarded by the launch lock.
};

[[maybe_unused]] const bool kRegistered =
    register_builtin_kernel("CUDA", "aten::relu", std::make_shared<Epilogue>("aten::relu", bare_relu)) &&
    register_builtin_kernel("CUDA", "aten::gelu", std::make_shared<Epilogue>("aten::gelu", matched_gelu));

}  // namespace
}  // namespace lazuli::kernels
