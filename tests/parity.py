"""Compares a function of tensors on the `xla` device with eager."""

import torch
from torch.utils._pytree import tree_leaves

import torch_xla
from torch_xla.debug import metrics


def results_and_gradients(function, inputs, device, gradients):
    inputs = [x.to(device, copy=True).requires_grad_(gradients and x.is_floating_point()) for x in inputs]
    results = tree_leaves(function(*inputs))
    outputs = [y for y in results if y.requires_grad]
    if not outputs:
        return results
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(y.shape, dtype=y.dtype, generator=generator).to(device) for y in outputs]
    return results + list(torch.autograd.grad(outputs, [x for x in inputs if x.requires_grad], weights))


def assert_matches_eager(function, *inputs, gradients=True):
    """The results, and the gradients of the floating inputs, equal eager's, and no op falls back."""
    expected = results_and_gradients(function, inputs, "cpu", gradients)
    metrics.clear_all()
    actual = results_and_gradients(function, inputs, "xla", gradients)
    torch_xla.sync()
    assert not metrics.executed_fallback_ops()
    for ours, eagers in zip(actual, expected, strict=True):
        tolerance = {"rtol": 1e-4, "atol": 1e-4} if eagers.dtype in (torch.float32, torch.complex64) else {}
        torch.testing.assert_close(ours.cpu(), eagers, equal_nan=True, **tolerance)
