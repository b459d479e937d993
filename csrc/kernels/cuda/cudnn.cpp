#include "kernels/cuda/cudnn.h"

#include "stablehlo/custom_call.h"

namespace lazuli::kernels::cudnn {
namespace {

using namespace lowering;  // NOLINT(google-build-using-namespace): this is a lowering.

constexpr int64_t kFeatures = 3;

// The dimensions of a product's operand: the one that is contracted, and the heads.
struct Side {
  int64_t contracting, heads;
};

std::string dot_numbers(std::string_view name, Side lhs, Side rhs) {
  auto side = [](std::string_view which, Side dims) {
    return str('"', which, R"(_contracting_dimensions": [)", dims.contracting, R"(], ")", which,
               R"(_batch_dimensions": [0, )", dims.heads, ']');
  };
  return str('"', name, R"(_dot_dimension_numbers": {)", side("lhs", lhs), ", ", side("rhs", rhs), '}');
}

// A `GpuBackendConfig`, as JSON. XLA derives the tensors' strides from the products' dimension numbers.
std::string configuration(const Attention& a, bool is_backward) {
  int64_t heads = a.tokens_first ? 2 : 1;
  Side features{kFeatures, heads};
  Side tokens{kFeatures - heads, heads};
  Side score_rows{2, 1};
  Side score_columns{3, 1};
  std::vector<std::string> products{dot_numbers("bmm1", features, features),
                                    dot_numbers("bmm2", score_columns, tokens)};
  if (is_backward) {
    products = {dot_numbers("bmm1_grad_gemm1", score_rows, tokens),
                dot_numbers("bmm1_grad_gemm2", score_columns, tokens),
                dot_numbers("bmm2_grad_gemm1", score_rows, tokens), dot_numbers("bmm2_grad_gemm2", features, features)};
  }
  std::ostringstream scale;
  scale.imbue(std::locale::classic());
  scale.precision(17);
  scale << a.scale;
  return str(R"({"cudnn_fmha_backend_config": {"algorithm": {"math_type": "TENSOR_OP_MATH", )",
             R"("tuning_knobs": {"17": 1, "24": 0}, "is_cudnn_frontend": true, "workspace_size": 0}, "fmha_scale": )",
             scale.str(), R"(, "intermediate_tensor_shape": {"element_type": ")",
             a.query.dtype() == DType::F16 ? "F16" : "BF16", R"(", "dimensions": )",
             list(replace_at(a.query.shape(), kFeatures, a.key.size(2))),
             R"(, "layout": {"minor_to_major": [3, 2, 1, 0]}, "is_dynamic_dimension": [false, false, false, false]}, )",
             R"("is_flash_attention": true, "mask_type": ")", a.is_causal ? "CAUSAL" : "NO_MASK",
             R"(", "max_seg_per_batch": 1, )", join(products, std::identity()), "}}");
}

Value stored(const Attention& a, V x) { return a.tokens_first ? transpose(x, {0, 2, 1, 3}) : x; }

// Results are always declared with the heads first; their layout says how they are stored. XLA sizes the workspace.
Values call(const Attention& a, bool is_backward, Values operands, Types results) {
  std::erase_if(operands, [](V operand) { return !operand.defined(); });
  results.push_back({DType::U8, {0}});
  CustomCall how{
      .target = str("__cudnn$fmha", a.bias.defined() ? "ScaleBias" : "", "Softmax", is_backward ? "Backward" : ""),
      .api_version = 2,
      .backend_config = quote(configuration(a, is_backward)),
      .operand_layouts = row_major_layouts(types_of(operands)),
      .result_layouts = row_major_layouts(results)};
  for (Ints& layout : how.result_layouts) {
    if (a.tokens_first && layout.size() == 4) layout = {3, 1, 2, 0};
  }
  Values made = custom_call(how, operands, results);
  made.pop_back();
  return made;
}

}  // namespace

Values forward(const Attention& a) {
  return call(a, false, {stored(a, a.query), stored(a, a.key), stored(a, a.value), a.bias},
              {a.query.type(), {DType::F32, pick(a.query.shape(), {0, 1, 2})}});
}

Values backward(const Attention& a, V grad, V output, V logsumexp) {
  return call(
      a, true,
      {stored(a, a.query), stored(a, a.key), stored(a, a.value), logsumexp, stored(a, grad), a.bias, stored(a, output)},
      types_of({a.query, a.key, a.value}));
}

}  // namespace lazuli::kernels::cudnn
