"""The CPU kernels for attention."""

import math

import pytest
import torch
import torch.nn.functional as F

import torch_xla
from tests.helpers import run_python
from tests.kernels.checks import assert_all_close, both_dtypes, check, evaluate, ran, randn
from torch_xla.debug import metrics

pytestmark = pytest.mark.cpu_platform("its built-in kernels")


def test_a_single_token_is_normalized_and_attends_by_kernels():
    def decode(x, keys, values):
        return F.scaled_dot_product_attention(F.layer_norm(x, (3, 1, 91)), keys, values)

    inputs = randn(torch.float32, (1, 3, 1, 91), (1, 3, 37, 91), (1, 3, 37, 91))
    check("layer_norm layer_norm_backward scaled_dot_product_attention", decode, inputs)


ATTENTION = "scaled_dot_product_attention scaled_dot_product_attention_backward"


@both_dtypes
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("batch", "key_heads", "queries", "keys"), [(2, 4, 5, 7), (1, 1, 150, 300), (3, 2, 101, 70)])
def test_attention_shapes(dtype, causal, batch, key_heads, queries, keys):
    def attention(*tensors):
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in tensors), is_causal=causal, enable_gqa=True)

    shapes = (batch, queries, 4, 24), (batch, keys, key_heads, 24), (batch, keys, key_heads, 13)
    check(ATTENTION, attention, randn(dtype, *shapes))


def attention_mask(kind):
    distance = torch.arange(110)[:, None] - torch.arange(200)
    if kind == "band":  # Whole blocks of keys are skipped on both sides, and the last queries see nothing.
        return ((distance + 150).abs() < 9)[None, None]
    if kind == "padding":
        return (torch.arange(200) < torch.tensor([[0], [77]]))[:, None, None]
    return torch.randn(1, 2, 110, 200).masked_fill(distance < -20, -math.inf)


@pytest.mark.parametrize("kind", ["band", "padding", "additive"])
def test_attention_masks(kind):
    mask = attention_mask(kind)

    def attention(query, key, value):
        dtype = query.dtype if mask.is_floating_point() else torch.bool
        return F.scaled_dot_product_attention(query, key, value, mask.to(query.device, dtype), scale=0.4)

    check(ATTENTION, attention, randn(torch.float32, (2, 2, 110, 16), (2, 2, 200, 16), (2, 2, 200, 16)))


@both_dtypes
@pytest.mark.parametrize("batch", [1, 3])
def test_attention_with_a_trainable_mask(dtype, batch):
    inputs = randn(dtype, (3, 2, 50, 16), (3, 2, 70, 16), (3, 2, 70, 16), (batch, 2, 50, 70))
    inputs[3][..., 64:] = -math.inf
    check(ATTENTION, F.scaled_dot_product_attention, inputs)


def test_attention_spreads_nan_to_its_query_alone():
    query, key, value = randn(torch.float32, *[(1, 2, 50, 16)] * 3)
    query[0, 1, 7, 3] = math.nan
    check("scaled_dot_product_attention", F.scaled_dot_product_attention, [query, key, value], backward=False)


@pytest.mark.parametrize("case", ["dropout", "least finite mask"])
def test_attention_agrees_with_its_plain_definition(case):
    inputs = randn(torch.float32, *[(2, 3, 70, 16)] * 3)
    mask = torch.zeros(70, 70).index_fill(0, torch.tensor([4]), torch.finfo(torch.float32).min)

    def attention(*tensors):
        torch_xla.manual_seed(3)
        if case == "dropout":
            return F.scaled_dot_product_attention(*tensors, dropout_p=0.3, is_causal=True)
        return F.scaled_dot_product_attention(*tensors, mask.to("xla"))

    metrics.clear_counters()
    with torch_xla.builtin_kernels(False):
        references = evaluate(attention, inputs, "xla")
    assert not any(map(ran, ATTENTION.split()))
    assert_all_close(evaluate(attention, inputs, "xla"), references)
    assert all(map(ran, ATTENTION.split()))


@pytest.mark.slow
def test_attentions_memory_is_linear_in_the_tokens():
    source = """
        import sys, torch, torch_xla
        from benchmarks.machine import memory_mib
        q, k, v = (torch.randn(1, 4, int(sys.argv[1]), 64).to("xla").requires_grad_() for _ in range(3))
        torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, dropout_p=0.1).sum().backward()
        torch_xla.sync(wait=True)
        print(memory_mib(peak=True))
    """
    short, long = (float(run_python(source, tokens).stdout) for tokens in (512, 5120))
    operand_mib = 4 * 5120 * 64 * 4 / 2**20
    assert long - short < 20 * operand_mib  # The scores alone would be 80 times an operand.
