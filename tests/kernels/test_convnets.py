"""The CPU kernels for convolution, pooling and batch norm."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.kernels.checks import both_dtypes, check, randn

pytestmark = pytest.mark.cpu_platform("its built-in kernels")


@both_dtypes
@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("shape", [(301, 19), (7, 35, 23), (9, 21, 17, 19)], ids=str)
def test_batch_norm(dtype, affine, shape):
    x, *parameters = randn(dtype, shape, *[shape[1:2] if affine else None] * 2)
    offset = 10 if dtype is torch.float32 else 0  # A mean that is large beside the deviation must cost no digits.

    def batch_norm(x, weight, bias):
        return F.batch_norm(x, None, None, weight, bias, training=True)

    check("batch_norm batch_norm_backward", batch_norm, [x + offset, *parameters])


CONVOLUTIONS = {
    "few channels": (F.conv2d, (3, 3, 19, 22), (21, 3, 7, 5), {"stride": 2, "padding": 3}),
    "tiny map": (F.conv2d, (5, 150, 2, 2), (140, 150, 3, 3), {"padding": 1}),
    "many pixels": (F.conv2d, (3, 17, 25, 23), (19, 17, 3, 3), {"padding": (1, 2)}),
    "strided": (F.conv2d, (2, 20, 11, 14), (70, 20, 3, 2), {"stride": (2, 3), "dilation": (2, 1), "padding": 1}),
    "pointwise": (F.conv2d, (2, 33, 9, 9), (18, 33, 1, 1), {"stride": 2}),
    "1-d": (F.conv1d, (2, 18, 101), (9, 18, 4), {"padding": 5}),
    "3-d": (F.conv3d, (2, 16, 4, 5, 6), (7, 16, 2, 3, 3), {"padding": 1, "stride": (1, 2, 1)}),
    "transposed": (F.conv_transpose2d, (2, 20, 5, 6), (20, 3, 4, 3), {"stride": 2, "padding": 1, "output_padding": 1}),
    "groups": (F.conv2d, (3, 12, 9, 8), (18, 4, 3, 3), {"groups": 3, "padding": 1}),
}


@both_dtypes
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(dtype, name):
    function, image, weight, options = CONVOLUTIONS[name]
    bias = (weight[1 if name == "transposed" else 0],)
    check("convolution convolution_backward", partial(function, **options), randn(dtype, image, weight, bias))


@both_dtypes
@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(1, 1, 1), (3, 4, 1), (4, 3, 1), (6, 10, 2), (33, 17, 1)])
def test_convolution_spreads_nan_no_further_than_its_window(dtype, inputs, outputs, groups):
    image, weight = randn(dtype, (2, inputs, 22, 50), (outputs, inputs // groups, 3, 1))
    scale = torch.ones(2, outputs, 20, 50, dtype=dtype)
    image[0, 0, 5, 9] = scale[1, 0, 7, 9] = math.nan

    def convolve(x):
        return F.conv2d(x, weight.to(x), groups=groups) * scale.to(x)

    check("convolution convolution_backward", convolve, [image])


def test_max_pool():
    pool = partial(F.max_pool2d, kernel_size=3, stride=2, padding=1, ceil_mode=True)
    check("max_pool2d_with_indices max_pool2d_with_indices_backward", pool, [torch.randn(3, 19, 14, 17)])


@both_dtypes
@pytest.mark.parametrize(
    ("shape", "kernel", "options"),
    [
        ((2, 19, 9, 11), (3, 3), {"padding": 1}),
        ((1, 70, 13, 8), (7, 7), {"padding": 3}),
        ((3, 5, 10, 7), (3, 2), {"stride": 2, "padding": (2, 0), "dilation": (2, 1)}),
        ((2, 33, 17), (4,), {"stride": 3, "padding": 3}),
        ((1, 16, 4, 5, 6), (2, 3, 1), {"stride": (1, 2, 2)}),
    ],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_depthwise_convolution(dtype, shape, kernel, options, transposed):
    function = getattr(F, f"conv{'_transpose' * transposed}{len(kernel)}d")
    inputs = randn(dtype, shape, (shape[1], 1, *kernel), shape[1:2])
    check("convolution convolution_backward", partial(function, groups=shape[1], **options), inputs)
