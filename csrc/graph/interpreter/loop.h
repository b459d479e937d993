// A fused loop, as plain data: the interpreter plans it, and a kernel runs it. Its values are matrices that all have
// the same rows. All steps run on one tile of rows before the next, so that temporaries never leave the cache.
#pragma once

#include <array>
#include <cstdint>
#include <span>

namespace lazuli::graph {

struct Loop {
  /// The first ones are ATen's elementwise ops of these names. The power's exponent is 1, 2 or 3.
  enum class Function : uint8_t {
    Add,
    Subtract,
    Multiply,
    Divide,
    Negate,
    Power,
    Rsqrt,
    Exp,
    Relu,
    ThresholdBackward,
    Tanh,
    TanhBackward,
    Sigmoid,
    SigmoidBackward,
    Silu,
    SiluBackward,
    Where,
    Identity,
    RoundToBFloat16,
    Convert,  // The only one that reads or writes anything but float32.
    RowSum,
    RowMean
  };

  struct Value {
    int64_t width = 1;
    /// Null for a temporary, which is dense.
    void* data = nullptr;
    int64_t element_size = 4;  // A float32, a bfloat16 or a bool.
    int64_t row_stride = 0, column_stride = 1;
    /// Where the rows are, if no one stride leads to them.
    const int64_t* row_offsets = nullptr;
  };

  /// Some columns of a value, or one of them `count` times.
  struct Columns {
    int value = 0;
    int64_t first = 0, count = 0;
    bool is_repeated = false;
  };

  struct Step {
    Function function;
    Columns result;
    /// A function that has fewer ignores the rest. The third may be an alpha or a threshold.
    std::array<Columns, 3> operands;
  };

  /// A wider loop is tiled across its rows too, so each of its steps must take and give whole rows of one width.
  static constexpr int64_t kMostColumns = 16384;

  int64_t rows = 0;
  std::span<const Value> values;
  std::span<const Step> steps;
};

/// Call it only while the library loads. Returns true.
bool register_loop_kernel(void (*kernel)(const Loop& loop));

}  // namespace lazuli::graph
