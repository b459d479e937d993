"""Composites that users name."""

import copy
import pickle
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_xla
from tests.helpers import (
    assert_matches,
    assert_same_as_cpu,
    compiles,
    composite_names,
    gradients_of,
    op_lines,
    stablehlo,
    tensor_types,
)
from torch_xla.experimental.mark_pattern_utils import StableHLOCompositeBuilder


@torch_xla.composite("acme.swiglu", version=3)
def swiglu(gate, up, *, scale=1.5):
    return F.silu(gate) * up * scale


@torch_xla.composite("acme.block")
def block(x, weight, index):
    hidden = swiglu(F.linear(x, weight), x)
    return {"picked": hidden[index], "best": hidden.argmax(1), "total": hidden.sum()}


@torch_xla.composite("acme.noisy")
def noisy(x):
    return F.dropout(x, 0.5)


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(4) + 1)
        self.register_buffer("shift", torch.rand(4))
        self.eps = 0.25

    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * self.weight + self.shift


def leaves(device, *shapes):
    return [torch.randn(shape).to(device).requires_grad_() for shape in shapes]


def main_of(text):
    return text.split("func.func private")[0]


def test_a_function_and_its_gradient_are_one_composite_each():
    gate, up = leaves("xla", (2, 3), (2, 3))
    y = swiglu(gate, up)
    y.sum().backward()
    main = main_of(stablehlo(y, gate.grad, up.grad))
    assert composite_names(main) == ["acme.swiglu", "acme.swiglu_backward"]
    for line, operands in zip(re.findall(r"stablehlo\.composite.*", main), (2, 3), strict=True):
        assert "scale = 1.5" in line
        assert "version = 3" in line
        assert line.count("%") == operands


def test_nested_composites_with_several_outputs_match_eager():
    def program(device):
        x, weight = leaves(device, (3, 4), (4, 4))
        out = block(x, weight, torch.tensor([2, 0]).to(device))
        (out["picked"].square().sum() + out["total"]).backward()
        if device == "xla":
            names = set(composite_names(stablehlo(out["best"], x.grad)))
            assert {"acme.block", "acme.block_backward", "acme.swiglu", "acme.swiglu_backward"} <= names
        return out, x.grad, weight.grad

    assert_same_as_cpu(program)


def test_an_operand_passed_twice_or_left_unused_gets_eagers_gradient():
    first = torch_xla.composite("acme.first")(lambda a, b: a * 2)

    def program(device):
        x, unused = leaves(device, (3,), (3,))
        (swiglu(x, x) + first(x, unused)).sum().backward()
        assert unused.grad is None
        return x.grad

    assert_same_as_cpu(program)


def test_gradients_reach_tensors_that_the_body_captures():
    def program(device):
        x, weight = leaves(device, (3,), (3,))
        derived = weight.exp()
        y, same = torch_xla.composite("acme.closure")(lambda a: (a * weight + derived, derived))(x)
        (y.square() + same).sum().backward()
        return x.grad, weight.grad

    assert_same_as_cpu(program)


def test_second_derivatives():
    def program(device):
        gate, up = leaves(device, (3,), (3,))
        (slope,) = torch.autograd.grad(swiglu(gate, up).square().sum(), gate, create_graph=True)
        slope.square().sum().backward()
        return gate.grad, up.grad

    assert_same_as_cpu(program)


def test_functorch_sees_through_a_composite():
    assert_same_as_cpu(lambda d: torch.vmap(torch.func.grad(lambda x: swiglu(x, x).sum()))(torch.randn(2, 3).to(d)))


def test_the_user_may_supply_the_backward():
    @torch_xla.composite("acme.round", backward=lambda grad, x, *, gain: grad * gain)
    def straight_through(x, gain=2.0):
        return x.round()

    (x,) = leaves("xla", (3,))
    straight_through(x).sum().backward()
    assert composite_names(stablehlo(x.grad)) == ["acme.round_backward"]
    assert x.grad.tolist() == [2, 2, 2]


def test_a_backward_of_the_wrong_shape_is_an_error():
    wrong = torch_xla.composite("acme.wrong", backward=lambda grad, x: grad.sum())(lambda x: x + 1)
    with pytest.raises(TypeError, match=r"acme.wrong.*shape \[3\]"):
        wrong(*leaves("xla", (3,))).sum().backward()


own_noisy = torch_xla.composite("acme.own", backward=lambda grad, x: F.dropout(grad, 0.5))(noisy.__wrapped__)


def built_noisy(x):
    builder = StableHLOCompositeBuilder("acme.built")
    return builder.mark_outputs(F.dropout(builder.mark_inputs(x), 0.5))


@pytest.mark.parametrize("function", [noisy, own_noisy, built_noisy])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_both_directions_draw_the_same_mask(function, reentrant):
    masks = []
    for _ in range(2):
        x = torch.ones(200, device="xla", requires_grad=True)
        y = function(x) if reentrant is None else checkpoint(function, x, use_reentrant=reentrant)
        y.sum().backward()
        assert torch.equal(x.grad, y.detach())
        masks.append(y.detach())
    assert not torch.equal(*masks)


def test_composites_follow_autocast():
    x, weight = leaves("xla", (3, 4), (4, 4))
    with torch.autocast("xla"):
        total = block(x, weight, torch.tensor([0]).to("xla"))["total"] + F.linear(x, weight).sum()
    total.backward()
    dots = re.findall(r"dot_general.*-> tensor<.*x(\w+)>", stablehlo(x.grad, weight.grad))
    assert set(dots) == {"bf16"}
    assert weight.grad.dtype == torch.float32


def test_captured_numbers_do_not_recompile():
    x = torch.ones(3).to("xla")
    counts = []
    for number in (2.0, 3.0, 4.0):
        assert torch_xla.composite("acme.times")(lambda a, n=None: a * number)(x).tolist() == [number] * 3  # noqa: B023
        counts.append(compiles())
    assert counts[0] == counts[-1]


def test_marked_modules_keep_their_state_and_train_as_eager():
    def program(device):
        model = nn.Sequential(nn.Linear(4, 4), Scale(), Scale()).to(device)
        keys = list(model.state_dict())
        model = pickle.loads(pickle.dumps(copy.deepcopy(torch_xla.mark_composites(model, {Scale: "acme.scale"}))))
        assert list(model.state_dict()) == keys
        loss = model(torch.randn(2, 4).to(device)).square().sum()
        loss.backward()
        grads = [parameter.grad for parameter in model.parameters()]
        if device == "xla":
            main = main_of(stablehlo(loss, *grads))
            assert composite_names(main) == ["acme.scale"] * 2 + ["acme.scale_backward"] * 2
            assert "eps = 2.5" in main
        return loss, grads

    assert_same_as_cpu(program)


@pytest.mark.quotes
def test_a_body_may_not_read_write_or_leak():
    x, outside, kept = torch.ones(3).to("xla"), torch.zeros(3).to("xla"), []
    mark = torch_xla.composite("acme.bad")
    with pytest.raises(RuntimeError, match=r"acme.bad reads a tensor's value on the host"):
        mark(lambda a: a * a.sum().item())(x)
    for operand in (x, x.clone().requires_grad_()):
        with pytest.raises(RuntimeError, match=r"acme.bad writes to an input"):
            mark(lambda a: a.add_(1))(operand)
    with pytest.raises(RuntimeError, match=r"acme.bad writes to an input"):
        mark(lambda a: outside.copy_(a))(x)
    mark(lambda a: kept.append(a + 1) or a * 2)(x)
    for use in (torch.neg, torch.Tensor.cpu):
        with pytest.raises(RuntimeError, match=r"leaked from inside acme.bad"):
            use(kept[0])
    assert (x + outside).tolist() == [1, 1, 1]


def test_a_bad_index_inside_a_composite_is_reported():
    with pytest.raises(IndexError, match="index 7"):
        block(*leaves("xla", (3, 4), (4, 4)), torch.tensor([7]).to("xla"))["picked"].cpu()


@pytest.mark.parametrize("text", ['a"b', "back\\slash", "λ模型", 'x" } : () -> () //\n{}'])
@pytest.mark.cpu_platform("a Python kernel")
def test_names_and_strings_stay_text(text):
    name, seen = f"{text}.{text}", []
    function = torch_xla.composite(name)(lambda x, **attributes: x + 1)
    x = torch.zeros(2).to("xla")
    y = function(x, **{text: text, "many": [text, ""]})
    assert len(composite_names(stablehlo(y))) == 1
    assert y.tolist() == [1, 1]
    with torch_xla.register_kernel(name, lambda x, **attributes: seen.append(attributes) or x):
        function(x, **{text: text, "many": [text, ""]}).cpu()
    assert seen == [{text: text, "many": [text, ""]}]


def test_bad_names_and_attributes_are_errors():
    with pytest.raises(ValueError, match="namespace"):
        torch_xla.composite("swiglu")
    with pytest.raises(ValueError, match=r"acme.swiglu.*'scale' = \{"):
        swiglu(*leaves("xla", (1,), (1,)), scale={1: 2})
    with pytest.raises(ValueError, match="lists of one"):
        StableHLOCompositeBuilder("acme.x", {"mixed": [1, "a"]})
    with pytest.raises(RuntimeError, match="expected mark_inputs"):
        StableHLOCompositeBuilder("acme.x").mark_outputs(torch.ones(1))


@torch.library.custom_op("acme::cube", mutates_args=())
def cube(x: torch.Tensor, factor: float) -> torch.Tensor:
    return x * x * x * factor


@torch.library.custom_op("acme::numpy_sin", mutates_args=(), device_types="cpu")
def numpy_sin(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.sin(x.numpy()))


cube.register_fake(lambda x, factor: torch.empty_like(x))
numpy_sin.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, grad: (grad * 3 * ctx.saved_tensors[0] ** 2 * 2.0, None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
)


@pytest.mark.filterwarnings("ignore:acme..numpy_sin")
@pytest.mark.cpu_platform("a fallback inside a graph")
def test_custom_ops_are_composites_of_their_own_names():
    def program(device):
        (x,) = leaves(device, (3,))
        y, z = cube(x, 2.0), numpy_sin(x.detach())
        y.sum().backward()
        if device == "xla":
            assert composite_names(stablehlo(y, z)) == ["acme.cube", "acme.numpy_sin"]
        return y, z, x.grad

    assert_same_as_cpu(program)
    with torch_xla.register_kernel("acme.cube", lambda x, *, factor: x + factor):
        assert cube(torch.ones(1).to("xla"), 5.0).item() == 6


# Cases from public bug reports against PyTorch on XLA. Each docstring links its report.


def composites(text, name):
    return [line for line in op_lines(text, "composite") if f'"{name}"' in line]


def test_gradients_flow_through_composite():
    """https://github.com/tenstorrent/tt-xla/pull/4731"""

    def marked_gelu(x):
        builder = StableHLOCompositeBuilder("example.gelu")
        y = builder.mark_outputs(F.gelu(builder.mark_inputs(x)))
        assert composites(stablehlo(y), "example.gelu")
        return y

    def train(device, activation):
        torch.manual_seed(0)
        layers = nn.ModuleList([nn.Linear(3, 4), nn.Linear(4, 2)]).to(device)
        y = layers[1](activation(layers[0](torch.randn(5, 3).to(device))))
        y.square().sum().backward()
        return gradients_of(layers), y

    assert_matches(train("xla", marked_gelu), train("cpu", F.gelu))


def test_composite_nests_inside_composite_with_three_outputs():
    """https://github.com/pytorch/xla/pull/9385"""
    a, b = torch.randn(2, 3), torch.randn(2, 3)
    outer = StableHLOCompositeBuilder("example.outer")
    inner = StableHLOCompositeBuilder("example.inner")
    x, y = outer.mark_inputs(a.to("xla"), b.to("xla"))
    squashed = inner.mark_outputs(inner.mark_inputs(x * y).tanh())
    results = outer.mark_outputs(squashed + x, squashed - y, x + y)

    text = stablehlo(*results)
    (call,) = composites(text, "example.outer")
    assert len(tensor_types(call.rpartition("->")[2])) == 3
    symbol = re.search(r"decomposition = (@[^\s,}]+)", call)[1]
    (body,) = (part for part in text.split("func.func") if f"{symbol}(" in part)
    assert composites(body, "example.inner")
    expected = (a * b).tanh()
    assert_matches(results, [expected + a, expected - b, a + b])
