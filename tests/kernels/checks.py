"""Compares the tuned CPU kernels with eager PyTorch, forward and backward, and checks that they really ran."""

import pytest
import torch

import torch_xla
from torch_xla.debug import metrics

both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["f32", "bf16"])

# Errors are measured against float64, as a share of the largest value. A bfloat16 result is rounded by up to 2^-8.
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 2**-6}

VIEWS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "sliced": lambda x: torch.cat([x, x], -1)[..., 1 : 1 + x.size(-1)],
    "stepped": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "expanded": lambda x: x[..., :1, :].expand_as(x),
}


def randn(dtype, *shapes):
    return [None if shape is None else torch.randn(shape).to(dtype) for shape in shapes]


def evaluate(function, inputs, device, backward=True):
    """Return the result and the gradients of the floating inputs. The CPU computes in float64."""

    def move(x):
        if x is None or not x.is_floating_point():
            return x if x is None else x.to(device)
        return (x.double() if device == "cpu" else x.to(device)).requires_grad_(backward)

    moved = [move(x) for x in inputs]
    results = [function(*moved)]
    if backward:
        grad = torch.randn(results[0].shape, generator=torch.Generator().manual_seed(1)).bfloat16()
        leaves = [x for x in moved if x is not None and x.requires_grad]
        results += torch.autograd.grad(results[0], leaves, grad.to(results[0].dtype).to(device))
    torch_xla.sync()
    return [result.detach().cpu() for result in results]


def assert_all_close(results, references):
    for result, reference in zip(results, references, strict=True):
        scale = reference.nan_to_num(0, 0, 0).abs().max().item()
        atol = TOLERANCE[result.dtype] * scale
        torch.testing.assert_close(result.double(), reference.double(), rtol=0, atol=atol, equal_nan=True)


def ran(kernel):
    return bool(metrics.counter_value(f"Kernel::composite.{kernel}"))


def check(kernels, function, inputs, backward=True):
    metrics.clear_counters()
    with torch_xla.verify_kernels():
        results = evaluate(function, inputs, "xla", backward)
    assert [kernel for kernel in kernels.split() if not ran(kernel)] == []
    assert_all_close(results, evaluate(function, inputs, "cpu", backward))
