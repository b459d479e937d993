"""What a backward composite is told, and what it may be spared."""

import pytest
import torch

import torch_xla
from tests.helpers import assert_matches, assert_matches_eager, op_lines, stablehlo, tensor_types


def product(x, w):
    return (x * w).tanh()


def operands():
    return torch.randn(3).to("xla").requires_grad_(), torch.randn(3).to("xla")


@pytest.mark.parametrize("emits", [False, True])
@pytest.mark.cpu_platform("a Python kernel")
def test_a_kernel_that_asks_learns_which_gradients_are_wanted(tier, emits):
    def kernel(grad, x, w, needs_input_grad):
        assert list(needs_input_grad) == [True, False]
        return grad * 7, None

    x, w = operands()
    with torch_xla.register_kernel("acme.product_backward", kernel, when=lambda grad, x, w: True, emits=emits):
        torch_xla.composite("acme.product")(product)(x, w).sum().backward()
        assert "needs_input_grad = [true, false]" in stablehlo(x.grad)
    assert x.grad.tolist() == [7] * 3


@pytest.mark.cpu_platform("a Python kernel")
def test_a_kernel_that_does_not_ask_is_not_told(tier):
    x, w = operands()
    with torch_xla.register_kernel("acme.product_backward", lambda g, x, w, **none: (g + len(none), g)):
        torch_xla.composite("acme.product")(product)(x, w).sum().backward()
    assert x.grad.tolist() == [1] * 3


def from_result(grad, x, w, result, needs_input_grad):
    inner = grad * (1 - result * result)
    return [inner * other if wanted else None for other, wanted in zip((w, x), needs_input_grad, strict=True)]


@pytest.mark.parametrize("backward", [None, from_result], ids=["derived", "given"])
def test_saved_results_are_not_computed_again(tier, backward):
    function = torch_xla.composite("acme.saving", backward=backward, saves_results=True)(product)
    x, w = operands()
    function(x, w).sum().backward()
    text = stablehlo(x.grad)
    assert len(op_lines(text, "tanh")) == 1
    assert len(tensor_types(op_lines(text, "composite")[1])) == 4 + 2
    assert_matches(x.grad, (w / (x * w).cosh().square()).cpu())

    def second_derivative(x, w):
        return torch.autograd.grad(function(x, w).square().sum(), (x, w), create_graph=True)

    assert_matches_eager(second_derivative, torch.randn(4), torch.randn(4))
