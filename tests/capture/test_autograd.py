"""A recorded function is one node to autograd, and still behaves as its ops would."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad, functional
from torch.utils.checkpoint import checkpoint

import torch_xla
from tests.capture.forms import DIFFERENTIABLE
from tests.helpers import assert_same_as_cpu, op_lines, stablehlo
from torch_xla.experimental.scan import scan


@pytest.fixture(params=DIFFERENTIABLE)
def recorded(request):
    return lambda function, device: function if device == "cpu" else DIFFERENTIABLE[request.param](function)


def leaves(device, *shapes):
    return [torch.randn(shape).to(device).requires_grad_() for shape in shapes]


def test_an_unused_result_brings_no_nan_and_no_gradient(recorded, tier):
    def program(device):
        x, (head, unused) = torch.zeros(3).to(device).requires_grad_(), leaves(device, 3, 3)
        value, _ = recorded(lambda x: (x * head, (x * unused).square().sum().sqrt()), device)(x)
        value.sum().backward()
        assert unused.grad is None
        return x.grad, head.grad

    assert_same_as_cpu(program)


@pytest.mark.parametrize("written", ["operand", "closed over", "result"])
def test_a_write_to_a_saved_tensor_is_an_error(recorded, written, request):
    if written == "result" and "scan" in request.node.name:
        pytest.skip("its results are a stack of the rows that are saved")
    for device in ("cpu", "xla"):
        x, weight = leaves(device, 3, 3)
        (result,) = recorded(lambda x: ((x * weight).exp(),), device)(x)  # noqa: B023
        loss = result.sum()
        with torch.no_grad():
            {"operand": x, "closed over": weight, "result": result}[written].mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_write_to_a_tensor_that_eager_does_not_save_changes_nothing(recorded, create_graph):
    def program(device):
        (x,) = leaves(device, 3)
        hidden = x * 1
        (result,) = recorded(lambda y: ((y + 1).sin() + 1,), device)(hidden)
        hidden += result
        result = result.mul_(2) if result._base is None else result * 2
        (slope,) = torch.autograd.grad((hidden * result).sum(), x, create_graph=create_graph)
        return slope, torch.autograd.grad(slope.square().sum(), x) if create_graph else ()

    assert_same_as_cpu(program)


def test_derivatives_of_higher_orders_reach_what_it_closes_over(recorded, tier):
    def program(device):
        x, weight = leaves(device, (2, 3), (3, 3))
        scaled = weight * 0.5
        (y,) = recorded(lambda x: (F.linear(x, scaled).tanh() * x.detach(),), device)(x)
        for _ in range(2):
            (y,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(y.square().sum(), (x, weight))

    assert_same_as_cpu(program, rtol=1e-4, atol=1e-4)


def dual_derivative(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


def rows_of_one_graph(function, x):
    y = function(x.requires_grad_())
    return torch.vmap(lambda row: torch.autograd.grad(y, x, row, retain_graph=True))(torch.eye(3).to(x.device))


def dual_gradient(function, x):
    y = function(x.requires_grad_())
    with forward_ad.dual_level():
        grad = forward_ad.make_dual(torch.ones_like(x), x.detach())
        return tuple(forward_ad.unpack_dual(torch.autograd.grad(y, x, grad)[0]))


DERIVATIVES = {
    "dual tensors": dual_derivative,
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x,)),
    "jacrev": lambda f, x: torch.func.jacrev(f)(x),
    "vectorized Jacobian": lambda f, x: functional.jacobian(f, x, vectorize=True),
    "vectorized Hessian": lambda f, x: functional.hessian(lambda x: f(x).square().sum(), x, vectorize=True),
    "vmap of a backward pass": rows_of_one_graph,
    "a dual gradient": dual_gradient,
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_other_ways_to_differentiate(recorded, name):
    def program(device):
        function, x = recorded(lambda x: (x.sin() * x.flip(0), x.sqrt()), device), torch.randn(3).to(device)
        function(x)
        return DERIVATIVES[name](lambda x: function(x)[0], x)

    assert_same_as_cpu(program)


def test_two_backward_passes_through_separate_results(recorded):
    def program(device):
        x, first, second = torch.randn(3).to(device), *leaves(device, 3, 3)
        a, b = recorded(lambda x: ((x * first).exp(), (x * second).sin()), device)(x)
        a.sum().backward()
        assert second.grad is None
        b.sum().backward(retain_graph=True)
        b.square().sum().backward()
        with pytest.raises(RuntimeError, match="a second time"):
            a.sum().backward()
        return first.grad, second.grad

    assert_same_as_cpu(program)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_what_it_closes_over_may_be_returned_as_it_is(recorded, mode):
    def program(device):
        x, weight = leaves(device, 3, 3)
        scaled = weight * 2
        with mode():
            results = recorded(lambda x: (x + 1, weight, scaled), device)(x)
            total = sum(results)
        return total, torch.autograd.grad(total.sum(), weight) if mode is torch.enable_grad else ()

    assert_same_as_cpu(program)


def test_under_checkpointing(recorded):
    def program(device):
        x, weight = leaves(device, 3, 3)
        function = recorded(lambda x: ((x * weight).sin(), x.exp()), device)
        checkpoint(lambda x: function(x * 2)[0].cos(), x, use_reentrant=False).sum().backward()
        return x.grad, weight.grad

    assert_same_as_cpu(program)


@pytest.mark.parametrize("form", ["composite", "scan", "cond", "torch.compile"])
def test_every_derivative_has_the_forward_dropout_mask(form):
    x = torch.full((64,), 3.0, device="xla", requires_grad=True)
    (y,) = DIFFERENTIABLE[form](lambda x: (F.dropout(x * x),))(x)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), x)
    kept = (y.detach().cpu() != 0).float()
    assert 0 < kept.sum() < 64
    torch.testing.assert_close((slope.detach().cpu(), curvature.cpu()), (12 * kept, 4 * kept))


STEPS = {
    "an unused last carry": lambda carry, row: ((carry[0] * row, carry[1] + row.sqrt()), carry[1] + carry[0]),
    "a carry that is overwritten": lambda carry, row: ((row.flip(0).sqrt(), carry[1] + row), row * 2),
    "a carry that rotates": lambda carry, row: ((carry[1] * row, carry[0].abs().sqrt()), row * 2),
}


@pytest.mark.parametrize("used", ["rows", "first", "second"])
@pytest.mark.parametrize("name", STEPS)
def test_a_loop_follows_which_gradients_each_iteration_has(name, used, tier):
    def program(device):
        rows, (weight, *start) = torch.rand(4, 2) + 1, leaves(device, 2, 2, 2)
        rows[0, 0] = rows[3, 1] = 0
        rows = rows.to(device).requires_grad_()
        carry, ys = scan(lambda carry, row: STEPS[name](carry, row * weight.exp()), tuple(start), rows)
        {"rows": ys, "first": carry[0], "second": carry[1]}[used].sum().backward()
        return [torch.zeros(()) if each.grad is None else each.grad for each in (rows, weight, *start)]

    assert_same_as_cpu(program, equal_nan=True)


def test_dropout_agrees_with_its_gradient_in_an_iteration_that_is_taken_apart(tier):
    xs = torch.ones(4, 64, device="xla", requires_grad=True)
    _, ys = scan(lambda carry, x: ((carry * x).sqrt(), F.dropout(x) + carry * 0), xs[0] * 1, xs)
    ys.sum().backward()
    assert torch.equal(ys, xs.grad)


def test_a_recurrence_whose_last_state_is_unused_is_one_loop_each_way():
    cell, xs = nn.LSTMCell(2, 3).to("xla"), torch.randn(5, 1, 2).to("xla")
    _, ys = scan(lambda state, x: ((new := cell(x, state)), new[0]), (torch.zeros(1, 3).to("xla"),) * 2, xs)
    ys.sum().backward()
    assert len(op_lines(stablehlo(cell.weight_hh.grad), "while")) == 2


def test_a_gradient_penalty_goes_through_a_long_scan(tier):
    def program(device):
        cell, (rows,) = nn.Linear(2, 2).to(device), leaves(device, (6, 2))
        state, ys = scan(lambda state, row: (cell(state + row).tanh(), state * row), torch.zeros(2).to(device), rows)
        (slope,) = torch.autograd.grad(state.sum() + ys.sum(), rows, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), (cell.weight, rows))

    assert_same_as_cpu(program)


@dataclasses.dataclass(frozen=True)
class State:
    total: torch.Tensor
    parts: dict
    label: str = "state"


def advance(state, x):
    return State(state.total + x, {"high": state.parts["high"].maximum(x), "low": state.parts["low"].minimum(x)})


@pytest.mark.parametrize("form", ["composite", "scan", "torch.compile"])
def test_dataclasses_and_dicts_are_matched_by_structure(form):
    def program(device):
        total, low, high, xs = leaves(device, 2, 2, 2, (3, 2))
        state = State(total, {"low": low, "high": high})
        if form == "scan":
            state, _ = scan(lambda state, x: (advance(state, x), None), state, xs)
        else:
            wrap = torch_xla.composite("tests.advance") if form == "composite" else DIFFERENTIABLE[form]
            state = (advance if device == "cpu" else wrap(advance))(state, xs[0])
        return state.total, state.parts["low"], torch.autograd.grad(state.parts["high"].sum(), xs)

    assert_same_as_cpu(program)


def test_pytorchs_control_flow_matches_nests_by_structure():
    x = torch.tensor([1.0, 2.0]).to("xla")
    branches = (lambda b: {"low": b["x"] - 1, "high": b["x"] + 1}, lambda b: {"high": b["x"] + 2, "low": b["x"] - 2})
    assert torch.cond(x.sum() < 0, *branches, ({"x": x},))["low"].tolist() == [-1, 0]
    for start in (0, torch.zeros((), device="xla")):
        _, state = torch.while_loop(
            lambda i, s: i < 3, lambda i, s: (i + 1, {"b": s["b"] + 1, "a": s["a"] * 2}), (start, {"a": x, "b": x})
        )
        assert (state["a"].tolist(), state["b"].tolist()) == ([8, 16], [4, 5])
    carry, ys = torch._higher_order_ops.scan(
        lambda c, row: ({"b": c["b"] * row, "a": c["a"] + row}, (c["a"] + 0, {"y": row + 0})), {"a": x, "b": x}, x
    )
    assert (carry["a"].tolist(), carry["b"].tolist(), ys[1]["y"].tolist()) == ([4, 5], [2, 4], [1, 2])


def test_a_body_that_changes_a_container_of_its_arguments_is_refused():
    @torch_xla.composite("tests.remember")
    def remember(x, cache):
        cache["last"] = x
        return x + 1

    x = torch.ones(2, device="xla")
    with pytest.raises(RuntimeError, match="changes a container among its arguments"):
        remember(x, {"last": x * 2})
    remember(cpu := torch.ones(2), cache := {"last": cpu * 2})
    assert cache["last"] is cpu
