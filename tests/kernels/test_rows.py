"""The CPU kernels that take a row at a time: softmax, losses, norms, activations, sums and scatters."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.kernels.checks import VIEWS, both_dtypes, check, randn

pytestmark = pytest.mark.cpu_platform("its built-in kernels")


@both_dtypes
def test_gelu_backward(dtype):
    x = torch.linspace(-12, 12, 67 * 71).reshape(67, 71)
    x[0, :4] = torch.tensor([0, -1e15, 1e15, math.nan])
    check("gelu_backward", F.gelu, [x.to(dtype)])


@both_dtypes
@pytest.mark.parametrize("padding", [None, 3])
def test_embedding_backward(dtype, padding):
    index = torch.randint(1001, (37, 9)).T
    index[0] = 3
    check("embedding_dense_backward", partial(F.embedding, padding_idx=padding), [index, *randn(dtype, (1001, 45))])


def test_embedding_backward_reports_an_index_out_of_range():
    index = torch.tensor([0, 7, -1] * 40).to("xla")
    table = torch.ops.aten.embedding_dense_backward(torch.ones(120, 64).to("xla"), index, 7, -1, False)
    with pytest.raises(IndexError, match="embedding_dense_backward"):
        table.cpu()


SCATTERS = {
    "index_add": lambda x, index, rows: x.index_add(0, index, rows, alpha=0.5),
    "index_copy": lambda x, index, rows: x.index_copy(0, index, rows),
    "index_put": lambda x, index, rows: x.index_put([index - 50], rows, accumulate=True),
    "scatter_add": lambda x, index, rows: x.scatter_add(0, index[:, None].expand_as(rows), rows),
}


@both_dtypes
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("kernel", SCATTERS)
def test_scattering_rows(kernel, view, dtype):
    x, rows = randn(dtype, (2001, 45), (999, 45))
    viewed = VIEWS[view]
    index = torch.randperm(1998) if kernel == "index_copy" else torch.randint(701, (1998,))  # Which copy wins is open.

    def scatter(x, index, rows):
        return SCATTERS[kernel](viewed(x), index[::2], viewed(rows))

    check(kernel, scatter, [x, index, rows], backward=False)


def test_assigning_rows():
    inputs = [torch.randn(701, 45), torch.randperm(701)[:300] - 350, torch.randn(300, 45)]
    check("index_put", lambda x, index, rows: x.index_put([index], rows), inputs)


def test_the_gradient_of_indexed_rows():
    check("index_put_impl", lambda x, index: x[index], [torch.randn(300, 5, 7), torch.randint(-300, 300, (999,))])


@pytest.mark.parametrize("kernel", SCATTERS)
def test_scattering_rows_reports_an_index_out_of_range(kernel):
    x, rows, index = torch.ones(70, 32).to("xla"), torch.ones(400, 32).to("xla"), torch.arange(400).to("xla")
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        SCATTERS[kernel](x, index, rows).cpu()
    assert x.cpu().eq(1).all()


@both_dtypes
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("view", ["dense", "transposed"])
def test_softmax(dtype, name, view):
    check(f"{name} {name}_backward_data", lambda x: getattr(F, name)(VIEWS[view](x), -1), randn(dtype, (3, 90, 131)))


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_of_extreme_values(name):
    x = torch.randn(300, 67)
    x[0], x[1, 5], x[2, 66], x[3, :60], x[4] = -math.inf, math.inf, math.nan, -math.inf, x[4] + 1e6
    check(name, partial(getattr(F, name), dim=1), [x], backward=False)


@both_dtypes
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("weighted", [False, True])
def test_cross_entropy(dtype, reduction, weighted):
    weight = torch.rand(211).to(dtype)

    def loss(logits, target):
        options = {"weight": weight.to(logits), "label_smoothing": 0.2} if weighted else {}
        return F.cross_entropy(logits, target, reduction=reduction, ignore_index=3, **options)

    target = torch.randint(211, (150,)).index_fill(0, torch.tensor([0, 77]), 3)
    check("cross_entropy_loss cross_entropy_loss_backward", loss, [*randn(dtype, (150, 211)), target])


def test_cross_entropy_with_every_target_ignored():
    inputs = [torch.randn(150, 211), torch.full((150,), -100)]
    check("cross_entropy_loss cross_entropy_loss_backward", F.cross_entropy, inputs)


def test_cross_entropy_spreads_nan_to_the_gradient_of_an_ignored_row():
    x = torch.randn(150, 211)
    x[0], x[1, 5], x[2, 210], x[3, :60], x[4, 7] = -math.inf, math.inf, math.nan, -math.inf, -1e38
    target = torch.randint(211, (150,)).index_fill(0, torch.arange(6), -100)
    check("cross_entropy_loss cross_entropy_loss_backward", F.cross_entropy, [x, target])


@both_dtypes
@pytest.mark.parametrize("shape", [(131,), (7, 131)], ids=str)
@pytest.mark.parametrize("affine", [False, True])
def test_layer_and_rms_norm(dtype, shape, affine):
    x, weight, bias = randn(dtype, (45, 7, 131), *[shape if affine else None] * 2)
    check("layer_norm layer_norm_backward", lambda x, w, b: F.layer_norm(x, shape, w, b), [x + 3, weight, bias])
    check("rms_norm rms_norm_backward", lambda x, w: F.rms_norm(x, shape, w, 1e-5), [x, weight])


@both_dtypes
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(("shape", "dims", "keepdim"), [((700, 33), 0, False), ((9, 50, 4, 5), (1, -4), True)])
def test_sum_over_leading_dimensions(dtype, view, shape, dims, keepdim):
    check("sum", lambda x: VIEWS[view](x).sum(dims, keepdim), randn(dtype, shape), backward=False)
