// Each of the three tensors is a sum of products of the other two, a vector of channels at a time. A "line" is the
// pixels along the last dimension. The terms are those that connect lines, combined with those inside a line.
#include "kernels/cpu/math/depthwise.h"

namespace lazuli::kernels {
namespace {

using Terms = std::vector<Term>;

constexpr int64_t kCostOfATerm = 4;  // In multiply-adds of a GEMM, since it takes two loads.
constexpr int64_t kCachedElements = 1 << 14;

/// Calls `visit(input, output, tap)` for the coordinates that are connected along one dimension.
void for_each_connection(const Convolution::Dimension& dim, auto visit) {
  for (int64_t out = 0; out < dim.output; ++out) {
    for (int64_t tap = 0; tap < dim.kernel; ++tap) {
      const int64_t in = out * dim.stride - dim.padding + tap * dim.dilation;
      if (in >= 0 && in < dim.input) visit(in, out, tap);
    }
  }
}

/// The same for an image's lines, and the kernel's.
void for_each_line_connection(const Convolution& shape, auto visit) {
  const Convolution::Dimension& y = shape.dimensions[1];
  for_each_connection(shape.dimensions[0], [&](int64_t z_in, int64_t z_out, int64_t z_tap) {
    for_each_connection(y, [&](int64_t in, int64_t out, int64_t tap) {
      visit(z_in * y.input + in, z_out * y.output + out, z_tap * y.kernel + tap);
    });
  });
}

}  // namespace

void filter_channels(const Convolution& shape, bool transposed, const Matrix& source, const Matrix& weight,
                     const Matrix& bias, const Matrix& target) {
  const Convolution::Dimension& x = shape.dimensions[2];
  const int64_t channels = weight.rows.size;
  const int64_t width = transposed ? x.input : x.output;
  const int64_t lines = target.rows.size / width / shape.batch;
  const InputRows pixels(source);
  const Scratch filters(weight.cols.size, channels);
  simd().copy(weight.transposed(), filters.matrix());
  const RowOrConstant start(bias, channels, 0);

  const auto collect = [&](std::vector<Terms>& terms, int64_t source_step, int64_t tap_step) {
    return [&, source_step, tap_step](int64_t in, int64_t out, int64_t tap) {
      terms[transposed ? in : out].push_back({pixels.matrix().rows.offset((transposed ? out : in) * source_step),
                                              filters.matrix().rows.offset(tap * tap_step)});
    };
  };
  std::vector<Terms> across(lines);
  std::vector<Terms> along(width);
  for_each_line_connection(shape, collect(across, transposed ? x.output : x.input, x.kernel));
  for_each_connection(x, collect(along, 1, 1));

  const int64_t all = shape.batch * lines;
  const int64_t threads = threads_for(kCostOfATerm * target.rows.size * channels * weight.cols.size);
  const int64_t run = ceil_div(all, 4 * threads);
  run_tasks(ceil_div(all, run), threads, [&](int64_t task) {
    for (int64_t line = task * run; line < std::min(all, (task + 1) * run); ++line) {
      const float* image = pixels[line / lines * (source.rows.size / shape.batch)];
      const OutputRows out(target.slice_rows(line * width, width));
      for (int64_t i = 0; i < width; ++i) {
        simd().sum_products(image, filters.data(), across[line % lines], along[i], start.data(), out[i], channels);
      }
    }
  });
}

// A few lines at a time, which stay in the cache for all the taps. Partial sums depend on the shape alone.
void filter_channels_weight_gradient(const Convolution& shape, const Matrix& input, const Matrix& grad_output,
                                     const Matrix& grad_weight) {
  constexpr int64_t kMostPartials = 64;
  const Convolution::Dimension& x = shape.dimensions[2];
  const int64_t channels = grad_weight.rows.size;
  const int64_t taps = grad_weight.cols.size;
  const int64_t lines = grad_output.rows.size / x.output / shape.batch;
  const int64_t band = block_size(lines, std::max<int64_t>(1, kCachedElements / (x.output * channels)));
  const int64_t bands = ceil_div(lines, band);
  const InputRows pixels(input);
  const InputRows grads(grad_output);
  const auto term = [&](int64_t in, int64_t out) {
    return Term{pixels.matrix().rows.offset(in), grads.matrix().rows.offset(out)};
  };
  const int64_t kernel_lines = taps / x.kernel;
  std::vector<Terms> across(bands * kernel_lines);
  std::vector<Terms> along(x.kernel);
  for_each_line_connection(shape, [&](int64_t in, int64_t out, int64_t tap) {
    across[out / band * kernel_lines + tap].push_back(term(in * x.input, out * x.output));
  });
  for_each_connection(x, [&](int64_t in, int64_t out, int64_t tap) { along[tap].push_back(term(in, out)); });

  const int64_t all = shape.batch * bands;
  const int64_t run = ceil_div(all, kMostPartials);
  const Scratch partials(ceil_div(all, run), taps * channels);
  run_tasks(ceil_div(all, run), threads_for(kCostOfATerm * grad_output.rows.size * channels * taps), [&](int64_t task) {
    for (int64_t i = task * run; i < std::min(all, (task + 1) * run); ++i) {
      const int64_t image = i / bands;
      for (int64_t tap = 0; tap < taps; ++tap) {
        float* sums = partials.matrix().row(task) + tap * channels;
        simd().sum_products(pixels[image * (input.rows.size / shape.batch)], grads[image * lines * x.output],
                            across[i % bands * kernel_lines + tap / x.kernel], along[tap % x.kernel],
                            i == task * run ? nullptr : sums, sums, channels);
      }
    }
  });
  const Scratch total(taps * channels);
  sum_columns(partials.matrix(), total.matrix());
  simd().copy(float_matrix(total.data(), taps, channels, channels).transposed(), grad_weight);
}

}  // namespace lazuli::kernels
