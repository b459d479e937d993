"""Threads share the device without harming each other, and a failure loses only what depends on it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import torch_xla

pytestmark = pytest.mark.usefixtures("tier")


def bad_lookup():
    return torch.ones(4, 2).to("xla")[torch.tensor([99]).to("xla")]


def test_two_threads_can_call_a_marked_module_at_once():
    both_inside = threading.Barrier(2, timeout=60)

    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.full((2,), 3.0))

        def forward(self, x):
            both_inside.wait()
            scaled = x * self.weight
            both_inside.wait()
            return scaled

    model = torch_xla.mark_composites(Scale().to("xla"), {Scale: "acme.scale"})
    weight = model.weight
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(model, [torch.ones(2).to("xla"), torch.full((2,), 2.0).to("xla")]))
    sum(results).sum().backward()
    assert model.weight is weight
    assert type(model._parameters) is dict
    assert [each.tolist() for each in (*results, weight.grad)] == [[3, 3], [6, 6], [3, 3]]


def test_another_thread_sees_the_real_parameters_during_a_marked_call():
    class Scale(nn.Linear):
        def forward(self, x):
            with ThreadPoolExecutor(1) as pool:
                seen.append(pool.submit(lambda: (self.weight, *self.parameters())).result())
            return super().forward(x)

    seen = []
    model = torch_xla.mark_composites(Scale(2, 2, bias=False).to("xla"), {Scale: "acme.scale"})
    model(torch.ones(2).to("xla"))
    assert [each is model.weight for each in seen[0]] == [True, True]


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.cpu_platform("a Python kernel")
def test_a_failing_kernel_call_loses_no_result_of_another_call(nested):
    double = torch_xla.composite("acme.double")(lambda x: x * 2)
    call = torch_xla.composite("acme.outer")(double) if nested else double

    def kernel(x):
        if x.min() < 0:
            raise ValueError("negative")
        return x * 2

    with torch_xla.register_kernel("acme.double", kernel):
        good, bad = call(torch.ones(2).to("xla")), call(-torch.ones(2).to("xla"))
        with pytest.raises(ValueError, match="negative"):
            torch_xla.sync(wait=True)
    assert good.tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="lost"):
        bad.cpu()


@pytest.mark.parametrize("launched_by", ["itself", "the other"])
def test_a_bad_index_is_raised_in_the_thread_that_recorded_it(launched_by):
    with ThreadPoolExecutor(1) as worker:
        lost = worker.submit(bad_lookup).result()
        if launched_by == "itself":
            worker.submit(torch_xla.sync).result()
        torch_xla.sync(wait=True)
        assert (torch.ones(2).to("xla") * 2).tolist() == [2, 2]
        with pytest.raises(IndexError, match="99"):
            worker.submit(torch_xla.sync, wait=True).result()
    with pytest.raises(RuntimeError, match="lost"):
        lost.cpu()


def test_the_first_reader_of_a_lost_tensor_gets_the_error_if_its_thread_has_not():
    with ThreadPoolExecutor(1) as worker:
        lost = worker.submit(bad_lookup).result()
        with pytest.raises(IndexError, match="99"):
            lost.cpu()
        worker.submit(torch_xla.sync, wait=True).result()


@pytest.mark.cpu_platform("a Python kernel")
def test_a_failure_in_the_backward_pass_is_raised_in_the_users_thread():
    def kernel(*operands):
        raise ValueError("no gradient today")

    x = torch.ones(2).to("xla").requires_grad_()
    with torch_xla.register_kernel("acme.square_backward", kernel):
        torch_xla.composite("acme.square")(lambda x: x * x)(x).sum().backward()
        with pytest.raises(ValueError, match="no gradient today"):
            torch_xla.sync(wait=True)


OVERWRITES = ["normal_", "uniform_", "bernoulli_", "cauchy_", "exponential_", "log_normal_", "random_", "zero_"]


@pytest.mark.parametrize(
    "overwrite",
    [
        *(getattr(torch.Tensor, name) for name in OVERWRITES),
        lambda x: x.geometric_(0.5),
        lambda x: x.t().copy_(torch.ones(2, 1)),
        lambda x: torch.ones(1, 2, out=x),
        nn.init.eye_,
        nn.init.kaiming_uniform_,
        nn.init.trunc_normal_,
    ],
)
def test_a_lost_tensor_is_readable_once_it_is_overwritten(overwrite):
    lost = bad_lookup()
    with pytest.raises(IndexError):
        lost.cpu()
    overwrite(lost)
    assert lost.cpu().isfinite().all()
