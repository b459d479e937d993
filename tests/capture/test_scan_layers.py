"""`scan_layers` gives what the layers in turn would, whatever they differ in."""

import pytest
import torch
from torch import nn

import torch_xla
from tests.helpers import assert_same_as_cpu, op_lines, stablehlo
from torch_xla.experimental.scan_layers import scan_layers


class Block(nn.Module):
    def __init__(self, activation=torch.relu, window=4, scale=1.0, detach=False, keeps=False):
        super().__init__()
        self.linear, self.table = nn.Linear(4, 4), None
        self.activation, self.window, self.scale, self.detach, self.keeps = activation, window, scale, detach, keeps

    def forward(self, x):
        hidden = self.activation(self.linear(x.detach() if self.detach else x)).triu(1 - self.window)
        if self.keeps:
            self.penalty = hidden.abs().mean()
        return x + hidden * self.scale + (0 if self.table is None else self.table)


def with_hook(block):
    block.linear.register_forward_hook(lambda module, _, y: vars(module).update(seen=y) or y * 2)
    return block


def with_table(block, device):
    block.table = torch.randn(4).to(device)
    return block


ODD_ONES = {
    "an activation": lambda _: Block(activation=torch.tanh),
    "a window": lambda _: Block(window=2),
    "a number": lambda _: Block(scale=0.5),
    "a detach": lambda _: Block(detach=True),
    "frozen weights": lambda _: Block().requires_grad_(False),
    "a hook": lambda _: with_hook(Block()),
    "a loss that it keeps": lambda _: Block(keeps=True),
    "a tensor that is no buffer": lambda device: with_table(Block(), device),
    "another class": lambda _: nn.Tanh(),
}


@pytest.mark.parametrize("name", ODD_ONES)
def test_one_layer_differs(name):
    def program(device):
        layers = nn.Sequential(Block(), Block(), odd := ODD_ONES[name](device), Block(), Block(), Block()).to(device)
        x = torch.randn(4, 4).to(device).requires_grad_()
        y = layers(x) if device == "cpu" else scan_layers(layers, x)
        assert device == "cpu" or len(op_lines(stablehlo(y), "while")) == 2
        (y.sin().sum() + getattr(odd, "penalty", 0)).backward()
        seen = getattr(getattr(odd, "linear", None), "seen", ())
        return y, x.grad, [each.grad for each in layers.parameters()], seen

    assert_same_as_cpu(program, rtol=1e-4, atol=1e-4)


def test_a_layer_that_comes_twice_updates_its_buffers_twice():
    def program(device):
        layers, x = nn.Sequential(*[nn.BatchNorm1d(3)] * 3).to(device), torch.randn(5, 3).to(device)
        return layers(x) if device == "cpu" else scan_layers(layers, x), layers.state_dict()

    assert_same_as_cpu(program)


def test_marked_layers_are_one_loop():
    layers = torch_xla.mark_composites(nn.Sequential(*(Block() for _ in range(3))).to("xla"), {Block: "tests.block"})
    assert len(op_lines(stablehlo(scan_layers(layers, torch.randn(4, 4).to("xla"))), "while")) == 1
