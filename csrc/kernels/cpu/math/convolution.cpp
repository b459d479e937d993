// Convolution as an indirect GEMM: one matrix product for each tap (position in the kernel), over the pairs of pixels
// that the tap connects. Padding is in no pair, which saves most of the work on small feature maps. With few input
// channels those products would be too shallow, so the input is padded and read through an implicit im2col.
#include "kernels/cpu/math/convolution.h"

#include "kernels/cpu/math/depthwise.h"
#include "kernels/cpu/math/gemm.h"

namespace lazuli::kernels {
namespace {

using Dimension = Convolution::Dimension;

constexpr int64_t kFewChannels = 16;
constexpr int64_t kPixelBlock = 512;
constexpr int64_t kChannelBlock = 64;
constexpr int64_t kWeightBlock = 81920;  // Elements that stay in the L2 cache.

int64_t count_taps(const Convolution& shape) {
  return shape.dimensions[0].kernel * shape.dimensions[1].kernel * shape.dimensions[2].kernel;
}

/// The indirection buffer: the pairs of pixels that one tap connects, for a range of target pixels.
class PixelPairs {
 public:
  /// Targets are output pixels and sources are input pixels, or the reverse if `transposed`.
  PixelPairs(const Convolution& shape, bool transposed) : shape_(shape), transposed_(transposed) {}

  /// Finds the pairs for the target pixels [first, first + count). Returns whether there are any.
  bool find(int64_t tap, int64_t first, int64_t count) {
    for (int d = 2; d >= 0; tap /= shape_.dimensions[d--].kernel) {
      const Dimension& dim = shape_.dimensions[d];
      source_of_[d].assign(transposed_ ? dim.input : dim.output, -1);
      for (int64_t out = 0; out < dim.output; ++out) {
        const int64_t in = out * dim.stride - dim.padding + tap % dim.kernel * dim.dilation;
        if (in >= 0 && in < dim.input) source_of_[d][transposed_ ? in : out] = transposed_ ? out : in;
      }
    }
    sources_.resize(count);
    targets_.resize(count);
    size_ = 0;
    const int64_t width = std::ssize(source_of_[2]);
    for (int64_t line = first / width; line * width < first + count; ++line) {
      const int64_t source = source_line(line);
      const int64_t start = line * width - first;
      for (int64_t x = std::max<int64_t>(0, -start); source >= 0 && x < std::min(width, count - start); ++x) {
        if (source_of_[2][x] < 0) continue;
        sources_[size_] = source * source_size(2) + source_of_[2][x];
        targets_[size_++] = start + x;
      }
    }
    return size_ > 0;
  }

  Matrix sources(const Matrix& image) const { return image.gather_rows(sources_.data(), size_); }
  /// `run` starts at the first target pixel.
  Matrix targets(const Matrix& run) const { return run.gather_rows(targets_.data(), size_); }

 private:
  int64_t source_size(int d) const { return transposed_ ? shape_.dimensions[d].output : shape_.dimensions[d].input; }

  int64_t source_line(int64_t line) const {
    const int64_t depth = std::ssize(source_of_[0]);
    const int64_t height = std::ssize(source_of_[1]);
    const int64_t z = source_of_[0][line / height % depth];
    const int64_t y = source_of_[1][line % height];
    return z < 0 || y < 0 ? -1 : (line / height / depth * source_size(0) + z) * source_size(1) + y;
  }

  const Convolution& shape_;
  bool transposed_;
  std::array<std::vector<int64_t>, 3> source_of_;  // By dimension and target coordinate; -1 for none.
  std::vector<int64_t> sources_, targets_;
  int64_t size_ = 0;
};

/// Implicit im2col: a padded copy of an input, viewed as the matrix [output pixels, input channels * taps].
class Im2col {
 public:
  Im2col(const Convolution& shape, const Matrix& input) : padded_(shape.batch * input.cols.size * volume(shape)) {
    const auto& [z, y, x] = shape.dimensions;
    const int64_t channels = input.cols.size;
    const int64_t line = padded(x) * channels;
    const int64_t plane = padded(y) * line;
    const int64_t image = padded(z) * plane;
    fill(padded_.matrix(), 0);
    float* inside = padded_.data() + z.padding * plane + y.padding * line + x.padding * channels;
    int64_t pixel = 0;
    for (const int64_t start : offsets({{shape.batch, image}, {z.input, plane}, {y.input, line}})) {
      simd().copy(input.slice_rows(pixel, x.input), float_matrix(inside + start, x.input, channels, channels));
      pixel += x.input;
    }
    corners_ = offsets({{shape.batch, image},
                        {z.output, z.stride * plane},
                        {y.output, y.stride * line},
                        {x.output, x.stride * channels}});
    taps_ = offsets({{channels, 1},
                     {z.kernel, z.dilation * plane},
                     {y.kernel, y.dilation * line},
                     {x.kernel, x.dilation * channels}});
  }

  Matrix matrix() const {
    return {padded_.data(),
            Element::kFloat,
            {std::ssize(corners_), 1, corners_.data()},
            {std::ssize(taps_), 1, taps_.data()}};
  }

 private:
  static int64_t padded(const Dimension& dim) { return dim.input + 2 * dim.padding; }
  static int64_t volume(const Convolution& shape) {
    return padded(shape.dimensions[0]) * padded(shape.dimensions[1]) * padded(shape.dimensions[2]);
  }

  Scratch padded_;
  std::vector<int64_t> corners_, taps_;
};

/// The matrix [input channels, output channels] of one tap, within a transposed block of the weight.
Matrix tap_of(const Matrix& block, int64_t tap, int64_t taps) {
  Matrix matrix = block.slice_rows(tap, block.rows.size / taps);
  matrix.rows.stride *= taps;
  return matrix;
}

/// The block size along one channel dimension of the weight, so that with kChannelBlock on the other it fits in L2.
int64_t channel_step(int64_t channels, int64_t taps) {
  return block_size(channels, std::max(kFewChannels, kWeightBlock / kChannelBlock / taps), kFewChannels);
}

void sum_over_taps(const Convolution& shape, bool transposed, const Matrix& source, const Matrix& weight,
                   const Matrix& bias, const Matrix& target) {
  const int64_t taps = count_taps(shape);
  const int64_t depth_step = channel_step(source.cols.size, taps);
  const int64_t across = ceil_div(target.cols.size, kChannelBlock);
  const int64_t threads = threads_for(target.rows.size * weight.rows.size * weight.cols.size);
  const int64_t per_thread = ceil_div(target.rows.size * across, threads);
  const int64_t pixel_step = block_size(target.rows.size, std::clamp(per_thread, kPixelBlock / 16, kPixelBlock));
  run_tasks(ceil_div(target.rows.size, pixel_step) * across, threads, [&](int64_t task) {
    const int64_t pixel = task / across * pixel_step;
    const int64_t pixels = std::min(pixel_step, target.rows.size - pixel);
    const int64_t channel = task % across * kChannelBlock;
    const int64_t channels = std::min(kChannelBlock, target.cols.size - channel);
    const Scratch sums(pixels, channels);
    if (bias) {
      simd().copy(repeat_row(bias.slice_cols(channel, channels), pixels), sums.matrix());
    } else {
      fill(sums.matrix(), 0);
    }
    PixelPairs pairs(shape, transposed);
    for (int64_t k = 0; k < source.cols.size; k += depth_step) {
      const int64_t depth = std::min(depth_step, source.cols.size - k);
      const Matrix weights = transposed ? weight.slice_rows(k, depth).slice_cols(channel * taps, channels * taps)
                                        : weight.slice_rows(channel, channels).slice_cols(k * taps, depth * taps);
      // Transposed, each tap's weights lie in dense rows.
      const Scratch block(weights.cols.size, weights.rows.size);
      simd().copy(weights.transposed(), block.matrix());
      for (int64_t tap = 0; tap < taps; ++tap) {
        if (!pairs.find(tap, pixel, pixels)) continue;
        const Matrix right = tap_of(block.matrix(), tap, taps);
        const Matrix out = pairs.targets(sums.matrix());
        gemm({pairs.sources(source).slice_cols(k, depth), transposed ? right.transposed() : right, {out, out}});
      }
    }
    simd().copy(sums.matrix(), target.slice_rows(pixel, pixels).slice_cols(channel, channels));
  });
}

/// Writes the contribution of the output pixels [first, end) to the gradient of a block of the weight.
void weight_gradient_block(const Convolution& shape, const Matrix& input, const Matrix& grad_output, int64_t first,
                           int64_t end, const Matrix& grad_weight) {
  const int64_t taps = count_taps(shape);
  const Scratch sums(grad_weight.cols.size, grad_weight.rows.size);
  PixelPairs pairs(shape, false);
  for (int64_t pixel = first; pixel < end; pixel += kPixelBlock / 2) {
    const int64_t pixels = std::min(kPixelBlock / 2, end - pixel);
    for (int64_t tap = 0; tap < taps; ++tap) {
      const Matrix out = tap_of(sums.matrix(), tap, taps);
      if (pairs.find(tap, pixel, pixels)) {
        gemm({pairs.sources(input).transposed(),
              pairs.targets(grad_output.slice_rows(pixel, pixels)),
              {out, pixel == first ? Matrix{} : out}});
      } else if (pixel == first) {
        fill(out, 0);
      }
    }
  }
  // The gradient is not in the cache, so it is written a few rows at a time, each from end to end.
  constexpr int64_t kRows = 16;
  for (int64_t row = 0; row < grad_weight.rows.size; row += kRows) {
    const int64_t rows = std::min(kRows, grad_weight.rows.size - row);
    simd().copy(sums.matrix().transposed().slice_rows(row, rows), grad_weight.slice_rows(row, rows));
  }
}

}  // namespace

void convolve(const Convolution& shape, const Matrix& input, const Matrix& weight, const Matrix& bias,
              const Matrix& output) {
  if (shape.depthwise) return filter_channels(shape, false, input, weight, bias, output);
  if (input.cols.size >= kFewChannels) return sum_over_taps(shape, false, input, weight, bias, output);
  parallel_gemm({Im2col(shape, input).matrix(), weight.transposed(), {output, repeat_row(bias, output.rows.size)}});
}

void convolve_transposed(const Convolution& shape, const Matrix& output, const Matrix& weight, const Matrix& bias,
                         const Matrix& input) {
  (shape.depthwise ? filter_channels : sum_over_taps)(shape, true, output, weight, bias, input);
}

void convolve_weight_gradient(const Convolution& shape, const Matrix& input, const Matrix& grad_output,
                              const Matrix& grad_weight) {
  if (shape.depthwise) return filter_channels_weight_gradient(shape, input, grad_output, grad_weight);
  if (input.cols.size < kFewChannels) {
    return parallel_gemm({Im2col(shape, input).matrix().transposed(), grad_output, {grad_weight.transposed()}});
  }
  const int64_t taps = count_taps(shape);
  const int64_t pixels = grad_output.rows.size;
  const int64_t outputs = grad_weight.rows.size;
  const int64_t input_step = channel_step(input.cols.size, 2 * taps);
  const int64_t output_step = 2 * kChannelBlock;
  const int64_t across = ceil_div(input.cols.size, input_step);
  const int64_t blocks = across * ceil_div(outputs, output_step);
  // Split-K: if the weight has too few blocks for the threads, each range of pixels gets its own partial gradient.
  const int64_t threads = threads_for(pixels * outputs * grad_weight.cols.size);
  const int64_t parts =
      blocks % threads == 0 ? 1 : std::min(ceil_div(2 * threads, blocks), ceil_div(pixels, kPixelBlock));
  const Scratch partials(parts == 1 ? 0 : parts * outputs, grad_weight.cols.size);
  const auto partial = [&](int64_t part) {
    return parts == 1 ? grad_weight : partials.matrix().slice_rows(part * outputs, outputs);
  };
  run_tasks(parts * blocks, threads, [&](int64_t task) {
    const int64_t part = task / blocks;
    const int64_t out = task % blocks / across * output_step;
    const int64_t in = task % across * input_step;
    const int64_t outs = std::min(output_step, outputs - out);
    const int64_t ins = std::min(input_step, input.cols.size - in);
    weight_gradient_block(shape, input.slice_cols(in, ins), grad_output.slice_cols(out, outs), pixels * part / parts,
                          pixels * (part + 1) / parts,
                          partial(part).slice_rows(out, outs).slice_cols(in * taps, ins * taps));
  });
  if (parts == 1) return;
  for (int64_t part = 1; part < parts; ++part) add_to(partial(0), partial(part));
  simd().copy(partial(0), grad_weight);
}

}  // namespace lazuli::kernels
