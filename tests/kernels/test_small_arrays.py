"""The interpreter's sums of small arrays, and the memory that it holds without tensors."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torch_xla
from tests.helpers import assert_same_as_cpu, run_python

pytestmark = pytest.mark.cpu_platform("the interpreter")


@pytest.fixture(autouse=True)
def interpreted(policy):
    policy("never")


def test_a_kernel_sums_a_small_array_over_its_rows():
    x = torch.ones(8, 64).to("xla")
    with torch.profiler.profile() as profile:
        total = x.sum(0).cpu()
    assert "xla::kernel composite.sum" in {event.name for event in profile.events()}
    assert total.eq(8).all()


@pytest.mark.parametrize("dims", [0, (0, 1), (1, 0), (0, 1, 2), 1, (0, 2), -3, ()])
@pytest.mark.parametrize("keepdim", [False, True])
def test_sums(dims, keepdim):
    def program(device):
        x = torch.randn(9, 4, 21).to(device)
        views = x, x[2:], x[:1], x.transpose(0, 1), x[..., 1:], x[:1].expand(9, 4, 21)
        return [each.sum(dims, keepdim) for each in views], x.sum(dims, dtype=torch.float64), x[0, 0, 0].sum(0)

    assert_same_as_cpu(program, rtol=1e-5, atol=2e-5)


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
