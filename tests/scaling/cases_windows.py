"""Ops that read their neighbours or move elements, under random shardings: XLA's partitioner is weakest there."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torch_xla
from tests.scaling.sharded import sharded

SEEDS = range(int(os.environ.get("SEEDS", "6")))


def image(draw, rank=2, channels=None):
    return (draw.randint(1, 4), channels or draw.randint(1, 4), *(draw.randint(7, 12) for _ in range(rank)))


def convolution(draw, transposed=False):
    rank, groups = draw.randint(1, 2), draw.choice([1, 1, 2, 3])
    inputs, outputs = draw.randint(1, 3), draw.randint(1, 3)
    options = {"stride": draw.randint(1, 3), "padding": draw.randint(0, 2), "dilation": draw.randint(1, 2)}
    leading = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    function = getattr(F, f"conv{'_transpose' * transposed}{rank}d")
    shapes = [image(draw, rank, groups * inputs), (*leading, *(draw.randint(1, 4) for _ in range(rank)))]
    return lambda x, w: function(x, w, groups=groups, **options), shapes


def transposed_convolution(draw):
    return convolution(draw, transposed=True)


def pooling(draw):
    size, function = draw.randint(2, 4), draw.choice([F.max_pool2d, F.max_pool2d, F.avg_pool2d])
    options = {"stride": draw.randint(1, 4), "padding": draw.randint(0, 1), "ceil_mode": draw.random() < 0.5}
    return lambda x: function(x, size, **options), [image(draw)]


def padding(draw):
    mode = draw.choice(["constant", "constant", "reflect", "replicate", "circular"])
    widths = [draw.randint(-3 if mode == "constant" else 0, 5) for _ in range(4)]
    return lambda x: F.pad(x, widths, mode), [image(draw)]


def slicing(draw):
    rows, columns = (slice(draw.randint(0, 4), draw.randint(5, 12), draw.randint(1, 3)) for _ in range(2))
    shift = draw.randint(-5, 5)
    return lambda x: torch.cat([x[..., rows, columns].flip(2), x.roll(shift, 3)[..., rows, columns]], 3), [image(draw)]


def scanning(draw):
    dim, function = draw.randrange(4), draw.choice([torch.cumsum, torch.logcumsumexp, torch.cummax, torch.sort])
    return lambda x: function(x, dim)[-1 if function in (torch.cumsum, torch.logcumsumexp) else 0], [image(draw)]


def indexing(draw):
    shape, dim = image(draw), draw.randrange(4)
    rows, each = torch.randint(shape[dim], (5,)), torch.randint(shape[dim], shape)
    return lambda x: x.gather(dim, each.to(x.device)).index_select(dim, rows.to(x.device)), [shape]


def fourier(draw):
    dims = draw.sample(range(4), draw.randint(1, 2))
    shape = [size + 1 for size in image(draw)]
    return lambda x: torch.fft.irfftn(torch.fft.rfftn(x, dim=dims) * 1j, dim=dims), [shape]


def random_spec(draw, rank):
    spec = [()] * rank
    for axis in draw.sample(["x", "y"], draw.choice([0, 1, 2, 2, 2])):
        spec[draw.randrange(rank)] += (axis,)
    return [axes or None for axes in spec]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "make", [convolution, transposed_convolution, pooling, padding, slicing, scanning, indexing, fourier]
)
def test_values_and_gradients_are_eagers(make, seed):
    torch.manual_seed(seed)
    draw = random.Random(f"{make.__name__} {seed}")
    function, shapes = make(draw)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    expected = function(*inputs)
    weights = torch.randn_like(expected)
    on_device = [sharded(x, *random_spec(draw, x.dim())).requires_grad_() for x in inputs]
    with torch_xla.builtin_kernels(seed % 3 == 0):
        output = function(*on_device)
        gradients = torch.autograd.grad(output, on_device, sharded(weights, *random_spec(draw, weights.dim())))
        torch_xla.sync()
    expected = [expected, *torch.autograd.grad(expected, inputs, weights)]
    assert_close([output, *gradients], expected, check_device=False, rtol=1e-4, atol=1e-4)
