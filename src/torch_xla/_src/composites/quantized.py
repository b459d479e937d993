"""Products with int8 weights, under PyTorch/XLA's names."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_xla._src.composites.user_defined import composite


def _check(inputs: int, w: Tensor, scale: Tensor, zero_point: Tensor | None, block_size: int) -> None:
    if block_size == -1:
        outputs = w.size(0) if w.dim() else 0
        shapes = [outputs, inputs], [outputs]
    elif block_size > 0 and inputs % block_size == 0:
        outputs = w.size(-1) if w.dim() else 0
        shapes = [inputs // block_size, block_size, outputs], [inputs // block_size, outputs]
    else:
        raise ValueError(f"quantized_matmul expected a block size that divides {inputs}, but got {block_size}")
    given = [list(each.shape) for each in (w, scale, scale if zero_point is None else zero_point)]
    if w.dtype is not torch.int8 or given != [*shapes, shapes[1]]:
        raise ValueError(
            f"quantized_matmul expected an int8 weight {shapes[0]}, and a scale and a zero point {shapes[1]}, "
            f"but got a {w.dtype} weight and the shapes {given}"
        )


@composite("xla.quantized_matmul")
def quantized_matmul(
    x: Tensor,
    w: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    block_size: int = -1,
    int4_weight: bool = False,
    quantize_activation: bool = False,
) -> Tensor:
    """Multiply `x` by the matrix `w * scale - zero_point`. `int4_weight` tells a kernel that the values fit 4 bits."""
    _check(x.size(-1), w, scale, zero_point, block_size)
    if block_size != -1:
        if quantize_activation:
            raise ValueError("quantized_matmul expected no block size with quantize_activation")
        weight = w * scale[:, None] if zero_point is None else w * scale[:, None] - zero_point[:, None]
        return x @ weight.flatten(0, 1).to(x.dtype)
    if quantize_activation:
        step = x.abs().amax(-1, keepdim=True) / 127
        x = (x / step.where(step > 0, 1)).round().clamp(-127, 127).to(torch.int8)
        product = torch._int_mm(x.reshape(-1, x.size(-1)), w.t()).view(*x.shape[:-1], w.size(0))
    else:
        product = F.linear(x, w.to(x.dtype))
    result = product * scale if zero_point is None else product * scale - x.sum(-1, keepdim=True) * zero_point
    return result * step if quantize_activation else result


class XlaQuantizedLinear(nn.Module):
    """A Linear without a bias, whose weight is int8. It calls `torch.ops.xla.quantized_matmul`."""

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        is_symmetric: bool = False,
        block_size: int = -1,
        int4_weight: bool = False,
        quantize_activation: bool = False,
    ) -> None:
        super().__init__()
        self.input_dim, self.output_dim, self.is_symmetric = input_dim, output_dim, is_symmetric
        self.block_size, self.int4_weight, self.quantize_activation = block_size, int4_weight, quantize_activation
        blocks = () if block_size == -1 else (input_dim // block_size,)
        shape = (*blocks, block_size, output_dim) if blocks else (output_dim, input_dim)
        self.register_buffer("weight", torch.zeros(shape, dtype=torch.int8))
        self.register_buffer("weight_scaler", torch.zeros(*blocks, output_dim))
        self.register_buffer("zero_point", None if is_symmetric else torch.zeros(*blocks, output_dim))

    def load_quantized_weight(self, weight: Tensor, weight_scaler: Tensor, zero_point: Tensor | None = None) -> None:
        """Replace the buffers. The weight is `[outputs, inputs]`, or in blocks `[blocks, block_size, outputs]`."""
        _check(self.input_dim, weight, weight_scaler, zero_point, self.block_size)
        self._buffers.update(weight=weight, weight_scaler=weight_scaler, zero_point=zero_point)

    def forward(self, x: Tensor) -> Tensor:
        """Return the product."""
        options = self.block_size, self.int4_weight, self.quantize_activation
        result: Tensor = torch.ops.xla.quantized_matmul(x, self.weight, self.weight_scaler, self.zero_point, *options)
        return result
