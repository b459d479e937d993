"""Defines `torch.ops.quantized_decomposed`, whose quantize and dequantize ops are composites on the xla device."""

import torch.ao.quantization.fx._decomposed  # noqa: F401
