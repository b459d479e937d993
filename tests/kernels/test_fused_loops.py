"""The interpreter's fused loops: each op by itself, the chains that models have, and random ones."""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F

import torch_xla
from tests.helpers import EXACT, assert_same_as_cpu
from torch_xla.debug import metrics

pytestmark = pytest.mark.cpu_platform("the interpreter")

aten = torch.ops.aten
SPECIAL = torch.tensor([0.0, -0.0, 1, -1, 0.3, -2.5, 1e-42, 3e38, -3e38, math.inf, -math.inf, math.nan])
BINARY = {
    "add": torch.add,
    "sub": torch.sub,
    "sub with alpha": lambda a, b: torch.sub(a, b, alpha=-1),
    "mul": torch.mul,
    "div": torch.div,
    "threshold_backward": lambda a, b: aten.threshold_backward(a, b, 0.3),
}
UNARY = {
    "neg": torch.neg,
    "relu": torch.relu,
    **{f"pow {exponent}": lambda x, exponent=exponent: x**exponent for exponent in (1, 2, 3, 4, 0, -1, 0.5)},
    **{f"mul by {n}": lambda x, n=n: x * n for n in (0.1, 3, 2**24 + 1, 2**63 + 5, 1e300, True, 1j)},
    "div by a number": lambda x: x / 0.7,
    "add a number": lambda x: aten.add.Scalar(x, 0.1),
}


@pytest.fixture(autouse=True)
def interpreted(policy):
    policy("never")


def loops_and_their_ops(program):
    torch_xla.sync()
    metrics.clear_counters()
    with torch.profiler.profile() as profile:
        _result = program()
        torch_xla.sync(wait=True)
    return sum(event.name == "xla::kernel loop" for event in profile.events()), metrics.counter_value("FusedOps") or 0


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, equal_nan=True, **EXACT)
    if not expected.is_complex():
        assert torch.equal(actual.cpu().nan_to_num(1).signbit(), expected.nan_to_num(1).signbit())


def rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def rotary(x, table):
    heads = x.unflatten(-1, (2, -1)).transpose(1, 2)
    first, second = heads.chunk(2, -1)
    cos, sin = table.chunk(2)
    return heads * cos + torch.cat([-second, first], -1) * sin


def gelu(x, _weight):
    return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3)))


def swiglu(x, weight):
    gate, up = (x * weight).chunk(2, -1)
    return F.silu(gate) * up


LAYERS = [rms_norm, rotary, gelu, swiglu]


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("tokens", [1, 700])
def test_a_layer_is_one_loop(layer, tokens):
    x, weight = torch.randn(3, tokens, 128).to("xla"), torch.randn(128).to("xla")
    loops, ops = loops_and_their_ops(lambda: layer(x, weight))
    assert loops == 1
    assert ops >= 3


def test_one_cheap_op_on_a_large_array_is_left_to_aten():
    x = torch.ones(600, 64).to("xla")
    assert loops_and_their_ops(lambda: x * 2)[1] == 0
    assert loops_and_their_ops(lambda: x[:8] * 2)[1] == 1
    assert loops_and_their_ops(lambda: x * 2 + x)[1] == 2


def test_loops_need_the_builtin_kernels_and_leave_a_users_composite_alone():
    x = torch.ones(8, 64).to("xla")

    def program():
        return (x * 2).tanh() + x

    assert loops_and_their_ops(program) == (1, 3)
    assert loops_and_their_ops(lambda: x.double() + 1) == (0, 0)
    with torch_xla.builtin_kernels(False):
        assert loops_and_their_ops(program) == (0, 0)
    with torch_xla.verify_kernels():
        assert loops_and_their_ops(program) == (0, 0)
    with torch_xla.register_kernel("composite.tanh", lambda self: self * 0):
        assert torch.equal(program().cpu(), torch.ones(8, 64))


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("shape", [(1, 1, 64), (2, 5, 12), (3, 301, 136), (1, 3, 40_000)])
def test_layers_forward_and_backward(layer, shape):
    def program(device):
        x, weight = (each.to(device).requires_grad_() for each in (torch.randn(shape), torch.randn(shape[-1])))
        output = layer(x, weight)
        output.backward(torch.randn(output.shape).to(device))
        return output, x.grad, None if weight.grad is None else weight.grad / shape[1]

    assert_same_as_cpu(program, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("layer", [rotary, swiglu])
def test_bfloat16_is_rounded_after_each_op(layer):
    def program(device):
        return layer(*(each.bfloat16().to(device) for each in (torch.randn(2, 9, 128), torch.randn(128))))

    assert_same_as_cpu(program, **EXACT)


def random_step(chance, x, y):
    """Return an op of `x` and maybe `y`. On small integers, each is exact."""
    dim = chance.choice([-1, -1, chance.randrange(x.dim())])
    half = x.size(dim) // 2
    y = y if all(a in (1, b) for a, b in zip(y.shape, x.shape, strict=True)) else x
    mask = (torch.rand([chance.choice([1, size]) for size in x.shape]) < 0.5).to(x.device)
    steps = [
        lambda: x + y,
        lambda: y - x,
        lambda: torch.add(x, y, alpha=-2),
        lambda: x * y.sign(),
        lambda: x * (y - y + 1),
        lambda: -x,
        lambda: x + 3,
        lambda: x.relu(),
        lambda: torch.where(mask, x, y),
        lambda: x.masked_fill(mask, -2),
        lambda: x * mask,
        lambda: x.clone().sub_(y.to(x.dtype)),
        lambda: x.to(chance.choice([torch.float32, torch.bfloat16])),
        lambda: x.float().clamp(-9, 9).sum(dim, keepdim=True),
        lambda: x.narrow(dim, chance.choice([0, half]), max(half, 1)),
        lambda: x.narrow(dim, half, 1).expand(x.shape),
        lambda: torch.cat([x.narrow(dim, half, half), -x.narrow(dim, 0, half)], dim) if half else x,
        lambda: aten.slice_backward(x.narrow(dim, 0, 1 + half // 2), x.shape, dim, half, half + 1 + half // 2, 1),
        lambda: x.transpose(0, -1).contiguous().transpose(0, -1),
    ]
    return chance.choice(steps)()


@pytest.mark.parametrize(
    "shape", [(37,), (1, 1, 64), (5, 1), (3, 4, 6), (300, 3), (4, 70, 66), (2, 3, 35, 64), (2, 17_000)]
)
def test_random_chains_that_keep_some_values_and_drop_others(shape):
    def chain(chance, device):
        shapes = [shape, shape, *([chance.choice([1, size]) for size in shape] for _ in range(2))]
        values = [torch.randint(-4, 5, each).float().to(device) for each in shapes]
        for _ in range(chance.randint(2, 14)):
            values.append(random_step(chance, chance.choice(values[-3:]), chance.choice(values)))
        return [values[-1], *chance.sample(values, chance.randint(0, 3))]

    def program(device):
        results = []
        for seed in range(60):
            results += chain(random.Random(f"{seed} {shape}"), device)
            torch_xla.sync()
        return results

    assert_same_as_cpu(program, **EXACT)


def test_a_chain_on_a_large_tensor_reuses_its_memory():
    x = torch.ones(1 << 23).to("xla")
    torch_xla.sync()
    with torch.profiler.profile(profile_memory=True) as profile:
        x = ((x * 2).tanh() + 1).sigmoid()
        torch_xla.sync(wait=True)
    assert max(event.cpu_memory_usage for event in profile.events()) < 1 << 20
    torch.testing.assert_close(x[-1].item(), 1 / (1 + math.exp(-1 - math.tanh(2))))


@pytest.mark.parametrize("name", BINARY)
def test_every_pair_of_special_values(name):
    a, b = SPECIAL[:, None], SPECIAL
    assert_same_bits(BINARY[name](a.to("xla"), b.to("xla")), BINARY[name](a, b))


@pytest.mark.parametrize("name", UNARY)
def test_special_values_and_numbers(name):
    assert_same_bits(UNARY[name](SPECIAL.to("xla")), UNARY[name](SPECIAL))


def test_broadcasts_and_views():
    views = [
        lambda x: x[..., :19].contiguous(),
        lambda x: x[..., 3:22],
        lambda x: x[..., ::2],
        lambda x: x[1, :, :19],
        lambda x: x[:, 2:3, :19],
        lambda x: x[..., 7:8],
        lambda x: x[:, :1, :1],
        lambda x: x[2, 4, 5],
        lambda x: x[2, 4, 5].double(),
        lambda x: (x[2, 4, 5] * 9).long(),
        lambda x: x[0, 0, :19].expand(3, 5, 19),
        lambda x: x.flatten()[: 3 * 5 * 19].view(19, 5, 3).permute(2, 1, 0),
    ]

    def program(device):
        x, y = (torch.randn(3, 5, 38).to(device) for _ in range(2))
        ops = [torch.div, aten.tanh_backward, lambda a, b: torch.sub(a, b, alpha=3)]
        pairs = itertools.product((view(x) for view in views), (view(y) for view in views))
        return [op(a, b) for a, b in pairs for op in ops if a.is_floating_point()]

    assert_same_as_cpu(program)


def test_tanh_is_within_two_ulps():
    sizes = torch.cat([torch.logspace(-44, 2, 8000), torch.linspace(0, 10, 8000), SPECIAL])
    x = torch.cat([sizes, -sizes])
    actual = x.to("xla").tanh().cpu()
    torch.testing.assert_close(actual.double(), x.double().tanh(), rtol=2 * 2**-23, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit()[~x.isnan()], x.signbit()[~x.isnan()])
    assert actual[x > 9.1].eq(1).all()


@pytest.mark.parametrize("function", [torch.sigmoid, F.silu, torch.rsqrt, torch.exp])
def test_special_and_extreme_values_forward_and_backward(function):
    def program(device):
        x = torch.cat([torch.linspace(-110, 110, 8001), SPECIAL]).to(device).requires_grad_()
        y = function(x)
        return y, torch.autograd.grad(y, x, torch.ones_like(y))

    assert_same_as_cpu(program, rtol=2e-6, atol=1e-6, equal_nan=True)
