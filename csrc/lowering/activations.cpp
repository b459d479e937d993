// Activations and softmaxes, each beside its backward op.
#include "lowering/numerics.h"

namespace lazuli::lowering {
namespace {

constexpr double kSqrtHalf = std::numbers::sqrt2 / 2;

// The tanh form's `(1 + tanh(u)) / 2` is `sigmoid(2u)`. XLA's tanh saturates early, which would cut off the tails.
Value gelu_logit(V x) { return 2 * kSqrt2OverPi * (x + kGeluCubic * x * x * x); }

LOWER_POINTWISE("gelu", [](V x, std::string_view approximate) {
  return approximate == "tanh" ? x * sigmoid(gelu_logit(x)) : 0.5 * x * (1 + erf(x * kSqrtHalf));
});
LOWER_POINTWISE("gelu_backward", [](V grad, V x, std::string_view approximate) {
  if (approximate != "tanh") return grad * 0.5 * (1 + erf(x * kSqrtHalf) + x * kSqrt2OverPi * exp(-0.5 * x * x));
  Value s = sigmoid(gelu_logit(x));
  return grad * (s + x * s * (1 - s) * 2 * kSqrt2OverPi * (1 + 3 * kGeluCubic * x * x));
});

LOWER_POINTWISE("sigmoid", sigmoid);
LOWER_POINTWISE("sigmoid_backward", [](V grad, V y) { return grad * conj((1 - y) * y); });
LOWER_POINTWISE("tanh_backward", [](V grad, V y) { return grad * conj(1 - y * y); });

// An accelerator may flush the sigmoid alone. On a CPU it is not flushed, and XLA shares it with the gradient.
LOWER_POINTWISE("silu", [](V x) { return target().has_xla_cpu_compiler ? x * sigmoid(x) : x / (exp(-x) + 1); });
LOWER_POINTWISE("silu_backward", [](V grad, V x) {
  Value s = sigmoid(x);
  return grad * conj(s * (1 + x * (1 - s)));
});

LOWER_POINTWISE("mish", [](V x) { return x * tanh(log1p(exp(x))); });
LOWER_POINTWISE("mish_backward", [](V grad, V x) {
  Value t = tanh(log1p(exp(x)));
  return grad * (t + x * sigmoid(x) * (1 - t * t));
});

LOWER_POINTWISE("softplus", [](V x, double beta, double threshold) {
  return where(x * beta > threshold, x, log1p(exp(x * beta)) / beta);
});
LOWER_POINTWISE("softplus_backward", [](V grad, V x, double beta, double threshold) {
  return where(x * beta > threshold, grad, grad * sigmoid(x * beta));
});

// The second result is scratch space for eager's backward, which ours does not need.
LOWER("log_sigmoid_forward", [](V x) { return Values{log_sigmoid(widen(x)), full(result_type(1), 0)}; });
LOWER_POINTWISE("log_sigmoid_backward", [](V grad, V x) { return grad * sigmoid(-x); });

LOWER("relu", [](V x) { return max(x, 0); });
LOWER_POINTWISE("threshold", [](V x, V threshold, V value) { return where(x <= threshold, value, x); });
LOWER_POINTWISE("threshold_backward", [](V grad, V x, double threshold) { return where(x <= threshold, 0, grad); });

LOWER_POINTWISE("leaky_relu", [](V x, double slope) { return where(x > 0, x, x * slope); });
LOWER_POINTWISE("leaky_relu_backward", [](V grad, V x, double slope) { return where(x > 0, grad, grad * slope); });
LOWER_POINTWISE("_prelu_kernel", [](V x, V slope) { return where(x > 0, x, x * slope); });
LOWER("_prelu_kernel_backward",
      [](V grad, V x, V slope) { return Values{where(x > 0, grad, grad * slope), where(x > 0, 0, grad * x)}; });

LOWER_POINTWISE("elu", [](V x, double alpha, double scale, double input_scale) {
  return where(x > 0, x * scale, expm1(x * input_scale) * (alpha * scale));
});
LOWER_POINTWISE("elu_backward", [](V grad, double alpha, double scale, double input_scale, bool is_result, V x) {
  Value growth = is_result ? x + alpha * scale : exp(x * input_scale) * (alpha * scale);
  return grad * where(x <= 0, growth * input_scale, scale);
});

LOWER_POINTWISE("hardtanh", [](V x, V low, V high) { return clamp(x, low, high); });
LOWER_POINTWISE("hardtanh_backward",
                [](V grad, V x, V low, V high) { return where((x <= low) | (x >= high), 0, grad); });
LOWER_POINTWISE("hardsigmoid", [](V x) { return clamp(x + 3, 0, 6) / 6; });
LOWER_POINTWISE("hardsigmoid_backward", [](V grad, V x) { return where(abs(x) < 3, grad / 6, 0); });
LOWER_POINTWISE("hardswish", [](V x) { return x * clamp(x + 3, 0, 6) / 6; });
LOWER_POINTWISE("hardswish_backward",
                [](V grad, V x) { return where(x <= -3, 0, where(x < 3, grad * (x / 3 + 0.5), grad)); });

LOWER_POINTWISE("hardshrink", [](V x, double limit) { return where(abs(x) <= limit, 0, x); });
LOWER_POINTWISE("softshrink", [](V x, double limit) { return x - clamp(x, -limit, limit); });
LOWER_POINTWISE("hardshrink_backward softshrink_backward",
                [](V grad, V x, double limit) { return where(abs(x) <= limit, 0, grad); });

LOWER("_softmax", [](V x, int64_t dim) { return Softmax(widen(x), wrap_dims({dim}, x.rank())).probabilities(); });
LOWER("_safe_softmax",
      [](V x, int64_t dim) { return Softmax::safe(promote(x), wrap_dims({dim}, x.rank())).probabilities(); });
LOWER("_softmax_backward_data",
      [](V grad, V y, int64_t dim) { return softmax_backward(widen(grad), widen(y), wrap_dims({dim}, y.rank())); });

LOWER("_log_softmax",
      [](V x, int64_t dim) { return Softmax(widen(x), wrap_dims({dim}, x.rank())).log_probabilities(); });
LOWER("_log_softmax_backward_data", [](V grad, V y, int64_t dim) {
  Value g = widen(grad);
  return g - exp(widen(y)) * sum(g, wrap_dims({dim}, y.rank()), true);
});

}  // namespace
}  // namespace lazuli::lowering
