"""The interpreter's own kernels for small float32 arrays, and the memory that it holds without tensors."""

import itertools
import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torch_xla
from tests.helpers import EXACT, assert_same_as_cpu, run_python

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


def ops_with_kernels(program):
    with torch.profiler.profile() as profile:
        _result = program()
        torch_xla.sync(wait=True)
    return {event.name.rpartition(".")[2] for event in profile.events() if event.name.startswith("xla::kernel")}


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, equal_nan=True, **EXACT)
    if not expected.is_complex():
        assert torch.equal(actual.cpu().nan_to_num(1).signbit(), expected.nan_to_num(1).signbit())


def test_they_serve_only_small_float32_arrays_and_only_with_the_builtin_kernels():
    def program(rows, dtype=torch.float32):
        x = torch.ones(rows, 64, dtype=dtype).to("xla")
        return lambda: ((x * 2 + x[0]).tanh() ** 3).sum(0)

    assert ops_with_kernels(program(8)) == {"mul", "add", "tanh", "pow", "sum"}
    assert ops_with_kernels(program(600)) == {"sum"}
    assert ops_with_kernels(program(8, torch.float64)) == set()
    with torch_xla.builtin_kernels(False):
        assert ops_with_kernels(program(8)) == set()
    with torch_xla.verify_kernels():
        assert ops_with_kernels(program(8)) == set()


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


@pytest.mark.parametrize("dims", [0, (0, 1), (1, 0), (0, 1, 2), 1, (0, 2), -3, ()])
@pytest.mark.parametrize("keepdim", [False, True])
def test_sums(dims, keepdim):
    def program(device):
        x = torch.randn(9, 4, 21).to(device)
        views = x, x[2:], x[:1], x.transpose(0, 1), x[..., 1:], x[:1].expand(9, 4, 21)
        return [each.sum(dims, keepdim) for each in views], x.sum(dims, dtype=torch.float64), x[0, 0, 0].sum(0)

    assert_same_as_cpu(program, rtol=1e-5, atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_narrower_instruction_sets(capability):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        __file__,
        "-k",
        "special or tanh or views",
    ]
    environment = os.environ | {"ATEN_CPU_CAPABILITY": capability}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


def test_results_that_share_memory_in_a_run_do_not_afterwards():
    def program(device):
        base = torch.randn(6, 8).to(device) * 2
        copies = [base.clone(), base[:3].clone(), base[3:].clone(), base.T.clone(), base.view(8, 6).clone()]
        only_a_part = (base + 1)[2:4].clone()
        for step, each in enumerate([base, *copies, only_a_part]):
            torch_xla.sync()
            each.exp_().clamp_(max=step + 1)  # ATen's, so they overwrite what they can.
        return base, copies, only_a_part

    assert_same_as_cpu(program)


def test_an_op_of_atens_overwrites_nothing_that_a_view_still_needs():
    def program(device):
        x = torch.randn(4, 8).to(device)
        y = x * 2
        before, turned = y[1:].clone(), y.view(8, 4).clone()
        return y.sin_(), turned.cos_(), before + 0, x

    assert_same_as_cpu(program)


def test_each_call_of_a_kernel_has_its_own_numbers_and_memory(tier):
    def program(device):
        results = []
        for step in range(70):  # A frequent call keeps its tensors.
            a, b, c = (torch.randn(32, 32).to(device) for _ in range(3))
            results += [torch.addmm(c, a, b, alpha=step / 50 + i + 1.5, beta=i - 0.5) for i in range(4)]
            torch_xla.sync()
        return results

    assert_same_as_cpu(program, rtol=1e-4, atol=1e-4)


def test_memory_is_freed_by_other_threads_than_made_it():
    def make(seed):
        tensors = [torch.full((seed + 1, 100), float(seed)).to("xla") * index for index in range(50)]
        torch_xla.sync()
        return tensors

    for _ in range(3):
        with ThreadPoolExecutor(2) as pool:
            made = list(pool.map(make, range(6)))
        with ThreadPoolExecutor(2) as pool:
            totals = pool.map(lambda each: sum(each.pop().sum().item() for _ in range(50)), made)
        assert list(totals) == [1225 * 100 * seed * (seed + 1) for seed in range(6)]


@pytest.mark.slow
def test_freed_arrays_of_one_size_serve_later_ones_of_another():
    source = """
        import torch, torch_xla
        from benchmarks.machine import memory_mib
        def fill(elements):
            x = torch.ones(elements).to("xla")
            kept = [x * 2 for _ in range(2**24 // elements)]
            torch_xla.sync()
            return memory_mib()
        first = fill(4096)
        print(max(fill(elements) for elements in (6144, 8192, 12288, 16384, 24576, 32768)) - first)
    """
    assert float(run_python(source).stdout) < 48  # Each size takes 64 MiB.


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad])
def test_a_fused_optimizer_on_views_of_flat_buffers(kind, tier):
    def program(device):
        flat, gradients = torch.randn(2, 70 * 6).to(device)
        parameters = [each.view(2, 3).T.requires_grad_() for each in flat.split(6)]
        for parameter, gradient in zip(parameters, gradients.split(6), strict=True):
            parameter.grad = gradient.view(2, 3).T
        optimizer = kind(parameters, lr=0.1, fused=True)
        optimizer.step()
        return flat, gradients

    assert_same_as_cpu(program)
