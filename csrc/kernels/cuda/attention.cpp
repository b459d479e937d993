// The attention composite on the CUDA platform: cuDNN's flash attention, for the calls on which it passes a self-test.
#include <algorithm>
#include <map>

#include "graph/ir/kernel.h"
#include "kernels/cuda/cudnn.h"
#include "kernels/cuda/self_test.h"
#include "lowering/numerics.h"

namespace lazuli::kernels {
namespace {

using namespace lowering;  // NOLINT(google-build-using-namespace): this is a lowering.
using graph::Signature;

constexpr int64_t kHeads = 1;
constexpr int64_t kTokens = 2;
constexpr int64_t kFeatures = 3;

// cuDNN takes a mask as a finite bias, and its backward pass needs an exact logsumexp. A row in which everything is
// masked has neither. Eager weighs the keys of such a row equally, as a query of zeros does, or for -inf not at all.
struct Masked {
  Masked(V query, V key, V value, const OptionalValue& mask, bool is_causal, double scale, bool tokens_first)
      : attention{query, key, value, {}, is_causal, scale, tokens_first} {
    if (!mask) return;
    double least = query.dtype() == DType::F16 ? -65504 : -0x1p41;
    Value added = mask->dtype() == DType::Bool ? where(*mask, 0, lowest(query.dtype())) : *mask;
    greatest = amax(added, {3}, true);
    hidden = greatest <= least;
    attention.query = where(hidden, 0, query);
    attention.bias = broadcast_to(where(hidden, 0, max(added, least)),
                                  {mask->size(0), mask->size(kHeads), query.size(kTokens), key.size(kTokens)});
  }

  Value is_empty() const { return greatest == lowest(greatest.dtype()); }

  cudnn::Attention attention;
  Value greatest, hidden;  // Of each row of the mask.
};

template <bool TokensFirst>
Values forward(V query, V key, V value, const OptionalValue& mask, bool is_causal, double scale) {
  Masked masked(query, key, value, mask, is_causal, scale, TokensFirst);
  Values results = cudnn::forward(masked.attention);
  if (!mask) return results;
  Value logsumexp = unsqueeze(results[1], 3) + where(masked.hidden, widen(masked.greatest), 0);
  return {where(masked.is_empty(), 0, results[0]), reshape(where(masked.is_empty(), 0, logsumexp), results[1].shape())};
}

template <bool TokensFirst>
Values backward(Value grad, V query, V key, V value, const OptionalValue& mask, V output, Value logsumexp,
                bool is_causal, double scale) {
  Masked masked(query, key, value, mask, is_causal, scale, TokensFirst);
  if (mask) {
    grad = where(masked.is_empty(), 0, grad);
    double of_zeros = std::log(static_cast<double>(key.size(kTokens)));
    logsumexp = reshape(where(masked.hidden, of_zeros, unsqueeze(logsumexp, 3)), logsumexp.shape());
  }
  return concat(cudnn::backward(masked.attention, grad, output, logsumexp), {Value()});
}

struct Lowerings {
  Lowering forward, backward;
};

template <bool TokensFirst>
const Lowerings kLowerings{detail::adapt(forward<TokensFirst>, Family::Plain),
                           detail::adapt(backward<TokensFirst>, Family::Plain)};

// All of a call that cuDNN's choice of a kernel may depend on.
struct Case {
  DType dtype;
  Ints query, key;
  DType mask_dtype;
  Ints mask;  // Empty for none.
  bool is_causal, tokens_first;

  auto operator<=>(const Case&) const = default;  // NOLINT(modernize-use-nullptr): it has no literal.
  const Lowerings& lowerings() const { return tokens_first ? kLowerings<true> : kLowerings<false>; }
};

// The same kind of call, small enough for the decomposition. Lengths keep their remainder by cuDNN's tiles.
Case scaled_down(Case call) {
  int64_t group = call.query[kHeads] / call.key[kHeads];
  for (Ints* shape : {&call.query, &call.key, &call.mask}) {
    for (int64_t dim = 0; dim < std::ssize(*shape); ++dim) {
      int64_t& size = (*shape)[dim];
      if (dim <= kHeads) size = std::min<int64_t>(size, dim == kHeads && shape != &call.key ? 2 * group : 2);
      if (dim == kTokens || (dim == kFeatures && shape == &call.mask)) size = std::min(size, 256 + size % 128);
    }
  }
  return call;
}

// Whether both passes agree with their decompositions on random data.
Value both_passes_agree(const Case& call) {
  uint64_t seed = 0;
  auto random = [&](DType dtype, const Ints& shape) { return test_data({dtype, shape}, ++seed); };
  Value query = random(call.dtype, call.query);
  Value key = random(call.dtype, call.key);
  Value value = random(call.dtype, call.key);
  Argument mask = Attribute();
  if (!call.mask.empty()) {
    Value noise = random(call.dtype, call.mask);
    mask = call.mask_dtype == DType::Bool ? noise > -1 : noise;
  }
  Attribute causal = call.is_causal;
  Attribute scale = 1 / std::sqrt(static_cast<double>(call.query[kFeatures]));
  Value agrees = constant(DType::Bool, true);
  auto compare = [&](const char* op, const Lowering& kernel, LoweringCall arguments) {
    LoweringCall copy = arguments;
    Values actual = run(kernel, copy);
    Values expected = run(*find(op), arguments);
    for (size_t i = 0; i < expected.size() && expected[i].defined(); ++i) {
      Value allowed = 0.03 * amax(abs(widen(expected[i])), all_dims(expected[i])) + 1e-2;
      agrees = agrees & amin(abs(widen(actual[i]) - widen(expected[i])) <= allowed, all_dims(expected[i]));
    }
    return expected;
  };
  LoweringCall first;
  first.arguments = {query, key, value, mask, causal, scale, Attribute(0.0), Attribute(int64_t{0})};
  first.results = {query.type(), Type{DType::F32, pick(call.query, {0, 1, 2})}};
  Values saved = compare("lazuli::scaled_dot_product_attention", call.lowerings().forward, first);
  LoweringCall second;
  second.arguments = {random(call.dtype, call.query),
                      query,
                      key,
                      value,
                      mask,
                      saved[0],
                      saved[1],
                      causal,
                      scale,
                      Attribute(false),
                      Attribute(0.0),
                      Attribute(int64_t{0})};
  second.results = {query.type(), key.type(), value.type(), std::nullopt};
  compare("lazuli::scaled_dot_product_attention_backward", call.lowerings().backward, second);
  return agrees;
}

bool cudnn_is_right(const Case& call) {
  static auto& known = *new std::map<Case, bool>;  // Guarded by the launch lock.
  if (!known.contains(call)) known[call] = passes_self_test([&] { return both_passes_agree(call); });
  return known[call];
}

const graph::Argument& argument(const Signature& signature, std::string_view name) {
  return *std::ranges::find(signature.arguments, name, &graph::Argument::name);
}

// Null for None.
const Geometry* operand(const Signature& signature, std::string_view name) {
  int position = argument(signature, name).operands[0];
  return position < 0 ? nullptr : &signature.operands[position];
}

class FlashAttention final : public graph::Kernel {
 public:
  explicit FlashAttention(bool is_backward) : is_backward_(is_backward) {}

  std::optional<graph::Replacement> accept(const Signature& signature,
                                           const std::vector<Geometry>& /*offered*/) const override {
    const Geometry& query = *operand(signature, "query");
    const Type& key = operand(signature, "key")->type;
    const Geometry* mask = operand(signature, "attn_mask");
    Case call{query.type.dtype,
              query.type.shape,
              key.shape,
              mask != nullptr ? mask->type.dtype : DType::Bool,
              mask != nullptr ? mask->type.shape : Ints(),
              is_causal(signature),
              query.strides[kTokens] > query.strides[kHeads]};
    // cuDNN keeps its own random state, which no seed of ours could repeat.
    bool drops = argument(signature, "dropout_p").kind != graph::Argument::Kind::Constant;
    bool trains_mask = is_backward_ && std::get<bool>(argument(signature, "mask_requires_grad").constant);
    bool supported = (call.dtype == DType::BF16 || call.dtype == DType::F16) && call.query[kFeatures] % 8 == 0 &&
                     operand(signature, "value")->type == key && call.query[kTokens] > 1 &&
                     (call.mask_dtype == DType::Bool || call.mask_dtype == call.dtype);
    if (drops || trains_mask || !supported || !cudnn_is_right(scaled_down(call))) return std::nullopt;
    return graph::Replacement{.definition = is_backward_ ? &call.lowerings().backward : &call.lowerings().forward};
  }

  bool needs_xla() const override { return true; }

  std::string split(const Signature& /*signature*/) const override {
    return is_backward_ ? "bh__,bh__,bh__,bh__,bh__,bh__,bh_->bh__,bh__,bh__,bh__" : "bh__,bh__,bh__,bh__->bh__,bh_";
  }

 private:
  static bool is_causal(const Signature& signature) {
    return std::get<bool>(argument(signature, "is_causal").constant);
  }

  bool is_backward_;
};

[[maybe_unused]] const bool kRegistered =
    register_builtin_kernel("CUDA", "lazuli::scaled_dot_product_attention", std::make_shared<FlashAttention>(false)) &&
    register_builtin_kernel("CUDA", "lazuli::scaled_dot_product_attention_backward",
                            std::make_shared<FlashAttention>(true));

}  // namespace
}  // namespace lazuli::kernels
