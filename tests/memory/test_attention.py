"""Attention stays one op under dispatch modes, and works in blocks for masks, packed sequences and long inputs."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.varlen import varlen_attn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import torch_xla
from tests.helpers import assert_same_as_cpu

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
CLOSE = {"rtol": 1e-3, "atol": 2e-4}


def leaves(device, *shapes):
    return [torch.randn(shape).to(device).requires_grad_() for shape in shapes]


def with_gradients(result, inputs):
    return result.detach(), torch.autograd.grad(result, inputs, torch.randn(result.shape).to(result))


def assert_same_with_no_fallback(program):
    with torch_xla.strict():
        assert_same_as_cpu(program, **CLOSE)


class Watcher(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.__name__)
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("mask", ["none", "causal", "bool", "learned"])
def test_a_mode_sees_one_fused_op_of_atens(tier, mask):
    def program(device):
        inputs = leaves(device, (2, 4, 20, 8), (2, 2, 24, 8), (2, 2, 24, 8), (4, 20, 24))
        given = {"bool": inputs[3] > -1, "learned": inputs[3]}.get(mask)
        with Watcher() as watcher:
            output = F.scaled_dot_product_attention(*inputs[:3], given, is_causal=mask == "causal", enable_gqa=True)
            results = with_gradients(output, inputs[: 3 + (mask == "learned")])
        assert device == "cpu" or sum(name.startswith("_scaled_dot_product") for name in watcher.names) == 2
        return results

    assert_same_with_no_fallback(program)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_flop_counter_counts_attention(dtype):
    with FlopCounterMode(display=False) as counter:
        F.scaled_dot_product_attention(*torch.ones(3, 2, 4, 32, 16, dtype=dtype, device="xla"))
    assert counter.get_total_flops() == 4 * 2 * 4 * 32 * 32 * 16


@pytest.mark.parametrize("saved", ["mm", "_scaled_dot_product_efficient_attention"])
def test_a_checkpointing_policy_saves_what_it_names(tier, saved):
    op = getattr(torch.ops.aten, saved).default
    contexts = functools.partial(create_selective_checkpoint_contexts, [op])

    def gradients(call):
        torch.manual_seed(0)
        x, weight = leaves("xla", (2, 20, 16), (48, 16))

        def layer(x):
            heads = F.linear(x, weight / 4).view(2, 20, 3, 2, 8).permute(2, 0, 3, 1, 4)
            return F.scaled_dot_product_attention(*heads, dropout_p=0.3).square()

        with Watcher() as watcher:
            found = torch.autograd.grad(call(layer, x).sum(), [x, weight])
        return [each.cpu() for each in found], watcher.names.count(op.__name__)

    expected, calls = gradients(lambda layer, x: layer(x))
    actual, calls_with_policy = gradients(functools.partial(checkpoint, use_reentrant=False, context_fn=contexts))
    assert calls_with_policy == calls > 0
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("record", [torch.compile, torch_xla.composite("test.product")], ids=["compiled", "composite"])
def test_a_checkpointing_policy_keeps_nothing_from_inside_a_recorded_function(record):
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    inner = record(lambda x, weight: (x @ weight).tanh())

    def program(device):
        x, weight = leaves(device, (6, 8), (8, 8))
        apply = inner if device == "xla" else lambda x, weight: (x @ weight).tanh()
        output = checkpoint(lambda x: apply(x @ weight, weight) @ weight, x, use_reentrant=False, context_fn=contexts)
        return with_gradients(output, [x, weight])

    assert_same_with_no_fallback(program)


def dense(query, key, value, mask_mod, score_mod):
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    scores = query @ key.mT / query.shape[3] ** 0.5
    positions = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    is_visible = mask_mod(*positions)
    scores = score_mod(scores, *positions).masked_fill(~is_visible & is_visible.any(3, keepdim=True), -torch.inf)
    return scores.softmax(3) * is_visible @ value


MASKS = {
    "window": lambda documents: lambda b, h, q, k: (q >= k) & (q - k < 70),
    "documents": lambda documents: lambda b, h, q, k: documents[b, q] == documents[b, k],
    "dilated": lambda documents: lambda b, h, q, k: (q - k) % 3 == 0,
    "by head": lambda documents: lambda b, h, q, k: (k < 90 * h) & (q != 5),
}
MODS = {
    "none": lambda bias: lambda score, b, h, q, k: score,
    "capped": lambda bias: lambda score, b, h, q, k: 2 * torch.tanh(score / 2),
    "learned": lambda bias: lambda score, b, h, q, k: score + bias[h, (q - k).abs()],
}


@pytest.mark.parametrize(
    ("mask", "mod", "compiled"),
    [
        *((mask, "none", mask == "window") for mask in MASKS),
        (None, "none", False),
        ("documents", "capped", False),
        ("by head", "learned", True),
        (None, "learned", False),
    ],
)
def test_flex_attention(tier, mask, mod, compiled):
    def program(device):
        *inputs, bias = leaves(device, (2, 4, 290, 8), (2, 2, 300, 8), (2, 2, 300, 12), (4, 300))
        documents = torch.randint(4, (2, 300)).sort().values.to(device)
        mask_mod, score_mod = MASKS[mask](documents) if mask else lambda b, h, q, k: q >= 0, MODS[mod](bias)
        if device == "cpu":
            output = dense(*inputs, mask_mod, score_mod)
        else:
            sizes = {"window": (None, None), "documents": (2, None)}.get(mask, (None, 4))
            blocks = flex.create_block_mask(mask_mod, *sizes, 290, 300, "xla") if mask else None
            attend = torch.compile(flex.flex_attention, dynamic=False) if compiled else flex.flex_attention
            output = attend(*inputs, score_mod, blocks, enable_gqa=True)
        return with_gradients(output, [*inputs, bias] if mod == "learned" else inputs)

    assert_same_with_no_fallback(program)


def test_compiled_flex_attention_under_selective_checkpointing(tier):
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])

    def program(device):
        inputs = leaves(device, *[(1, 2, 140, 16)] * 3)
        if device == "cpu":
            return with_gradients(F.scaled_dot_product_attention(*inputs, is_causal=True), inputs)
        mask = flex.create_block_mask(lambda b, h, q, k: q >= k, None, None, 140, 140, "xla")
        attend = functools.partial(torch.compile(flex.flex_attention), block_mask=mask)
        return with_gradients(checkpoint(attend, *inputs, use_reentrant=False, context_fn=contexts), inputs)

    assert_same_with_no_fallback(program)


def test_flex_attention_gives_a_logsumexp_that_has_gradients(tier):
    def program(device):
        query, key = leaves(device, (1, 2, 40, 16), (1, 2, 50, 16))
        if device == "cpu":
            return with_gradients((query @ key.mT / 4).logsumexp(3), [query, key])
        found = flex.flex_attention(query, key, key, return_aux=flex.AuxRequest(lse=True))[1]
        return with_gradients(found.lse, [query, key])

    assert_same_with_no_fallback(program)


def test_flex_attention_never_reads_a_block_that_is_left_out(tier):
    query, key, value = torch.randn(3, 1, 2, 512, 16)
    value[:, :, 128:] = torch.nan
    mask = flex.create_block_mask(lambda b, h, q, k: k < 128, None, None, 512, 512, "xla")
    output = flex.flex_attention(query.to("xla"), key.to("xla"), value.to("xla"), block_mask=mask)
    torch.testing.assert_close(output.cpu(), F.scaled_dot_product_attention(query, key[:, :, :128], value[:, :, :128]))


LENGTHS = [7, 150, 0, 1, 142]
STARTS = torch.tensor([0, *LENGTHS]).cumsum(0)


def within_sequences(inputs, left, right):
    sequence, position = torch.repeat_interleave(torch.tensor(LENGTHS)), torch.arange(sum(LENGTHS))
    behind = position[:, None] - position
    mask = (sequence[:, None] == sequence) & ((behind <= left) | (left < 0)) & ((-behind <= right) | (right < 0))
    return F.scaled_dot_product_attention(*(each.transpose(0, 1) for each in inputs), mask).transpose(0, 1)


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (20, 3)])
def test_varlen_attention(tier, window):
    def program(device):
        inputs, starts = leaves(device, *[(sum(LENGTHS), 2, 16)] * 3), STARTS.to(device, torch.int32)
        if device == "cpu":
            return with_gradients(within_sequences(inputs, *window), inputs)
        return with_gradients(varlen_attn(*inputs, starts, starts, 150, 150, window_size=window), inputs)

    assert_same_with_no_fallback(program)


@pytest.mark.cpu_platform("elsewhere the loops over blocks serve")
def test_packed_sequences_and_windows_use_the_kernel(tier):
    x, starts = leaves("xla", (300, 2, 16))[0], STARTS.to("xla", torch.int32)
    mask = flex.create_block_mask(lambda b, h, q, k: (q - k).abs() < 9, None, None, 300, 300, "xla")
    for attend in (
        lambda: varlen_attn(x, x, x, starts, starts, 150, 150),
        lambda: flex.flex_attention(*[x.transpose(0, 1)[None]] * 3, block_mask=mask),
    ):
        with torch_xla.verify_kernels(), torch_xla.composite_report() as report:
            attend().sum().backward()
        assert sum(row.kernel for row in report if "ranged_attention" in row.name) == 2


def test_varlen_attention_refuses_offsets_out_of_order(tier):
    x, starts = torch.ones(8, 1, 8, device="xla"), torch.tensor([0, 6, 3, 8], dtype=torch.int32).to("xla")
    with pytest.raises(RuntimeError, match="in order"):
        varlen_attn(x, x, x, starts, starts, 8, 8).cpu()


@pytest.mark.parametrize("is_causal", [False, True])
def test_jagged_tensors(tier, is_causal):
    def program(device):
        inputs, starts = leaves(device, *[(sum(LENGTHS), 2, 16)] * 3), STARTS.to(device)
        if device == "cpu":
            return with_gradients(within_sequences(inputs, -1, 0 if is_causal else -1), inputs)
        nested = [torch.nested.nested_tensor_from_jagged(each, starts, min_seqlen=1, max_seqlen=150) for each in inputs]
        output = F.scaled_dot_product_attention(*(each.transpose(1, 2) for each in nested), is_causal=is_causal)
        return with_gradients(output.transpose(1, 2).values(), inputs)

    assert_same_as_cpu(program, **CLOSE)


def test_jagged_tensors_drop_the_same_scores_in_both_passes(tier):
    (values,) = leaves("xla", (sum(LENGTHS), 2, 16))
    x, v = (torch.nested.nested_tensor_from_jagged(each, STARTS.to("xla")) for each in (values.detach(), values))
    v = torch.nested.nested_tensor_from_jagged(values, x.offsets())
    output = F.scaled_dot_product_attention(*(each.transpose(1, 2) for each in (x, x, v)), dropout_p=0.5).values()
    (grad,) = torch.autograd.grad(output.sum(), values)
    torch.testing.assert_close((grad * values).sum().cpu(), output.sum().cpu(), rtol=1e-3, atol=1e-2)  # It is linear.
    assert output.shape == (2, sum(LENGTHS), 16)


@pytest.mark.parametrize("mask", ["causal", "learned"])
def test_the_decomposition_in_chunks(tier, mask):
    def program(device):
        inputs = leaves(device, (1, 4, 2101, 4), (1, 2, 2003, 4), (1, 2, 2003, 4), (1, 4, 1, 2003))
        given = inputs[3] if mask == "learned" else None
        output = F.scaled_dot_product_attention(*inputs[:3], given, is_causal=given is None, enable_gqa=True)
        return with_gradients(output, inputs[: 3 + (mask == "learned")])

    with torch_xla.builtin_kernels(False):
        assert_same_with_no_fallback(program)


def test_chunks_drop_what_the_kernel_drops(tier):
    def results(with_kernel):
        torch.manual_seed(0)
        with torch_xla.builtin_kernels(with_kernel):
            inputs = leaves("xla", (1, 4, 2101, 4), (1, 4, 2003, 4), (1, 4, 2003, 4))
            output, gradients = with_gradients(F.scaled_dot_product_attention(*inputs, dropout_p=0.4), inputs)
            return [each.cpu() for each in (output, *gradients)]

    torch.testing.assert_close(results(False), results(True), **CLOSE)
