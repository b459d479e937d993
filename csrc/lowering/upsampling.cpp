// Upsampling (`interpolate`): nearest, linear, cubic and antialiased, as one stencil per dimension.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "lowering/stencil.h"

namespace lazuli::lowering {
namespace {

enum Method : uint8_t {
  kNearest,
  kNearestExact,
  kLinear,
  kCubic,
  kAntialiasedLinear,
  kAntialiasedCubic,
  kAntialiasedLanczos
};

using Scale = std::optional<double>;

// The interpolation kernel: the weight of a sample at distance `d`.
double kernel(Method method, double d) {
  d = std::abs(d);
  if (method == kLinear || method == kAntialiasedLinear) return std::max(1 - d, 0.0);
  if (method == kAntialiasedLanczos) {
    double angle = std::numbers::pi * d;
    if (d == 0 || d >= 3) return d == 0 ? 1 : 0;
    return 3 * std::sin(angle) * std::sin(angle / 3) / (angle * angle);
  }
  double a = method == kCubic ? -0.75 : -0.5;
  if (d >= 2) return 0;
  return d <= 1 ? (d - 1) * ((a + 2) * d * d - d - 1) : a * (d - 1) * (d - 2) * (d - 2);
}

int64_t radius(Method method) {
  if (method == kAntialiasedLanczos) return 3;
  return method == kCubic || method == kAntialiasedCubic ? 2 : 1;
}

// Antialiasing stretches the kernel over the samples that an output covers.
void add_antialiased_taps(Stencil& stencil, int64_t i, Method method, double centre, double step) {
  double stretch = std::max(step, 1.0);
  double reach = radius(method) * stretch;
  auto bound = [&](double at) { return std::clamp<int64_t>(std::lround(at), 0, stencil.inputs); };
  double total = 0;
  for (int64_t source : range(bound(centre - reach), bound(centre + reach))) {
    double weight = kernel(method, (source + 0.5 - centre) / stretch);
    stencil.add(i, source, weight);
    total += weight;
  }
  for (Tap& tap : stencil.rows[i]) tap.weight /= total == 0 ? 1 : total;
}

Stencil resize(Method method, int64_t inputs, int64_t outputs, bool align_corners, Scale scale) {
  // Which sample is the nearest depends on eager's rounding of positions.
  DType dtype = result_type().dtype;
  bool in_double = method >= kLinear && (dtype == DType::F64 || dtype == DType::U8);
  auto rounded = [&](double value) { return in_double ? value : static_cast<float>(value); };
  double step = scale > 0 ? 1 / *scale : static_cast<double>(inputs) / outputs;
  if (align_corners) step = outputs > 1 ? (inputs - 1.0) / (outputs - 1.0) : 0;
  if (method == kNearest && outputs == 2 * inputs) step = 0.5;
  step = rounded(step);

  Stencil stencil(inputs, outputs);
  auto inside = [&](double at) { return std::clamp<int64_t>(static_cast<int64_t>(at), 0, inputs - 1); };
  for (int64_t i = 0; i < outputs; ++i) {
    double centre = rounded(step * (i + 0.5));
    if (inputs == outputs && method != kNearestExact && (method != kCubic || step == 1)) {
      stencil.add(i, i);
    } else if (method < kLinear) {
      stencil.add(i, inside(method == kNearest ? rounded(step * i) : centre));
    } else if (method >= kAntialiasedLinear) {
      add_antialiased_taps(stencil, i, method, centre, step);
    } else {
      double at = rounded(align_corners ? step * i : step * (i + 0.5) - 0.5);
      if (method == kLinear) at = std::max(at, 0.0);  // The next sample has a weight of 0, which keeps its NaN.
      for (int64_t k : range(1 - radius(method), 1 + radius(method))) {
        stencil.add(i, inside(std::floor(at) + k), kernel(method, std::floor(at) + k - at));
      }
    }
  }
  return stencil;
}

Stencils resize(Method method, const Ints& from, const Ints& to, bool align_corners, const std::vector<Scale>& scales) {
  auto along = [&](int64_t i) { return resize(method, from[i + 2], to[i + 2], align_corners, scales[i]); };
  return map_vector(range(0, std::ssize(scales)), along);
}

// Eager interpolates bytes with 16-bit fixed-point weights, and rounds after each dimension.
Value filter_bytes(Stencil stencil, V x, int64_t dim) {
  double greatest = 0;
  for (const std::vector<Tap>& row : stencil.rows) {
    for (Tap tap : row) greatest = std::max(greatest, tap.weight);
  }
  int bits = 1;
  while (bits < 22 && std::round(std::ldexp(greatest, bits + 1)) <= std::numeric_limits<int16_t>::max()) ++bits;
  for (std::vector<Tap>& row : stencil.rows) {
    for (Tap& tap : row) tap.weight = std::round(std::ldexp(tap.weight, bits));
  }
  return clamp((filter(stencil, convert(x, DType::I32), dim) + std::ldexp(0.5, bits)) >> bits, 0, 255);
}

template <Method kMethod, typename... Scales>
Value interpolate(Value x, const Ints&, bool align_corners, Scales... scales) {
  Stencils stencils = resize(kMethod, x.shape(), result_type().shape, align_corners, {scales...});
  if (kMethod < kLinear || x.dtype() != DType::U8) return filter(stencils, x);
  for (int64_t dim = x.rank() - 1; dim >= 2; --dim) x = filter_bytes(stencils[dim - 2], x, dim);
  return x;
}

template <Method kMethod, typename... Scales>
Value interpolate_backward(V grad, const Ints&, const Ints& shape, bool align_corners, Scales... scales) {
  return filter(transposed(resize(kMethod, shape, grad.shape(), align_corners, {scales...})), grad);
}

// The nearest methods have no `align_corners`.
template <Method kMethod, typename... Scales>
bool lower(const std::string& name) {
  auto lower_as = [](const std::string& op, auto function) { return add(op, detail::adapt(+function, Family::Plain)); };
  if constexpr (kMethod >= kLinear) {
    lower_as(name, interpolate<kMethod, Scales...>);
    return lower_as(name + "_backward", interpolate_backward<kMethod, Scales...>);
  }
  lower_as(name, [](V x, const Ints&, Scales... scales) { return interpolate<kMethod>(x, {}, false, scales...); });
  return lower_as(name + "_backward", [](V grad, const Ints&, const Ints& shape, Scales... scales) {
    return interpolate_backward<kMethod>(grad, {}, shape, false, scales...);
  });
}

[[maybe_unused]] const bool kLowerings[] = {
    lower<kNearest, Scale>("upsample_nearest1d"),
    lower<kNearest, Scale, Scale>("upsample_nearest2d"),
    lower<kNearest, Scale, Scale, Scale>("upsample_nearest3d"),
    lower<kNearestExact, Scale>("_upsample_nearest_exact1d"),
    lower<kNearestExact, Scale, Scale>("_upsample_nearest_exact2d"),
    lower<kNearestExact, Scale, Scale, Scale>("_upsample_nearest_exact3d"),
    lower<kLinear, Scale>("upsample_linear1d"),
    lower<kLinear, Scale, Scale>("upsample_bilinear2d"),
    lower<kLinear, Scale, Scale, Scale>("upsample_trilinear3d"),
    lower<kCubic, Scale, Scale>("upsample_bicubic2d"),
    lower<kAntialiasedLinear, Scale, Scale>("_upsample_bilinear2d_aa"),
    lower<kAntialiasedCubic, Scale, Scale>("_upsample_bicubic2d_aa"),
    lower<kAntialiasedLanczos, Scale, Scale>("_upsample_lanczos2d_aa"),
};

}  // namespace
}  // namespace lazuli::lowering
