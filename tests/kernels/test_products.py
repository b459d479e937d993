"""The CPU kernels for matrix products."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import torch_xla
from tests.kernels.checks import VIEWS, both_dtypes, check, ran, randn
from torch_xla.debug import metrics

pytestmark = pytest.mark.cpu_platform("its built-in kernels")


@both_dtypes
@pytest.mark.parametrize(("m", "n", "k"), [(37, 53, 29), (7, 300, 515), (1100, 19, 3), (130, 270, 260)])
def test_mm_shapes(dtype, m, n, k):
    check("mm", torch.mm, randn(dtype, (m, k), (k, n)))


@both_dtypes
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_mm_strides(dtype, view):
    check("mm", lambda a, b: torch.mm(view(a), view(b)), randn(dtype, (45, 70), (70, 33)), backward=False)


@both_dtypes
@pytest.mark.parametrize("shape", [(), (41,), (35, 1), (35, 41)], ids=str)
def test_addmm_broadcasts_and_scales(dtype, shape):
    check("addmm", partial(torch.addmm, beta=0.5, alpha=-2), randn(dtype, shape, (35, 23), (23, 41)), backward=False)


def test_addmm_with_beta_zero_ignores_nan():
    inputs = [torch.full((41,), math.nan), *randn(torch.float32, (35, 23), (23, 41))]
    check("addmm", partial(torch.addmm, beta=0), inputs, backward=False)


def test_mm_keeps_nan_and_infinity_in_their_rows_and_columns():
    a, b = randn(torch.float32, (35, 23), (23, 41))
    a[34, 22], b[0, 40] = math.nan, math.inf
    check("mm", torch.mm, [a, b], backward=False)


@both_dtypes
def test_bmm(dtype):
    check("bmm", lambda a, b: torch.bmm(a, b.mT), randn(dtype, (5, 19, 33), (5, 21, 33)))


@both_dtypes
@pytest.mark.parametrize("bias", [None, (67,)], ids=["plain", "bias"])
@pytest.mark.parametrize("permute", [False, True])
def test_linear(dtype, bias, permute):
    def linear(x, weight, bias):
        return F.linear(x.transpose(0, 1) if permute else x, weight, bias)

    check("linear linear_backward", linear, randn(dtype, (3, 91, 45), (67, 45), bias))


@pytest.mark.parametrize("view", ["dense", "transposed", "sliced", "stepped"])
@pytest.mark.parametrize(("rows", "cols"), [(259, 301), (1031, 517), (3, 22001), (22001, 3)])
def test_a_matrix_times_a_vector_from_either_side(view, rows, cols):
    def products(matrix, left, right, bias):
        matrix = VIEWS[view](matrix)
        row = torch.addmm(bias, VIEWS[view](left), matrix, alpha=-2, beta=0.5)
        return torch.cat([row[0], torch.mm(matrix, VIEWS[view](right))[:, 0], F.linear(right.T, matrix)[0]])

    inputs = randn(torch.float32, (rows, cols), (1, rows), (cols, 1), (cols,))
    check("addmm mm linear", products, inputs, backward=False)


@pytest.mark.parametrize("equation", ["abc,cd->abd", "abcd,abed->abce", "abcd,aedb->cae", "abc,acd->dba"])
def test_einsum(equation):
    sizes = dict(zip("abcde", (3, 21, 17, 19, 9), strict=True))
    shapes = [[sizes[label] for label in term] for term in equation.split("->")[0].split(",")]
    check("einsum", partial(torch.einsum, equation), randn(torch.float32, *shapes))


def test_matmul_broadcasts_batches():
    check("einsum", torch.matmul, randn(torch.float32, (2, 1, 33, 20), (3, 20, 27)))


@pytest.mark.parametrize(
    ("dtype", "m", "k"), [(torch.float64, 40, 40), (torch.float32, 4, 4), (torch.float32, 40, 0)], ids=str
)
def test_declined_products_run_in_xla(dtype, m, k):
    a, b = randn(dtype, (m, k), (k, m))
    metrics.clear_counters()
    torch.testing.assert_close(torch.mm(a.to("xla"), b.to("xla")).cpu(), a @ b)
    assert not ran("mm")


@both_dtypes
@pytest.mark.parametrize("ends", [[5, 5, 6, 37], [0, 0, 37, 37], [9, 20, 21, 30]])
@pytest.mark.parametrize("kernels", [True, False])
def test_grouped_product(dtype, ends, kernels):
    def product(x, weights, offsets):
        if x.is_cpu:
            return torch.cat([x[a:b] @ w.mT for a, b, w in zip([0, *ends], ends, weights, strict=False)])
        return torch._grouped_mm(x, weights.mT, offsets)[: ends[-1]]

    with torch_xla.builtin_kernels(kernels):
        check("grouped_mm" * kernels, product, [*randn(dtype, (37, 24), (4, 40, 24)), torch.tensor(ends).int()])
    assert not metrics.executed_fallback_ops()
