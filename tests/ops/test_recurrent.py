"""LSTM, GRU and RNN as whole ops."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils import _pytree as pytree

import torch_xla
import torch_xla.debug.metrics as met
from tests.helpers import assert_matches, gradients_of, stablehlo

NETWORKS = {
    "lstm": lambda: nn.LSTM(5, 19, 2, bidirectional=True),
    "projected": lambda: nn.LSTM(5, 7, 2, proj_size=3, batch_first=True),
    "gru": lambda: nn.GRU(5, 33, 2, bidirectional=True, batch_first=True),
    "plain-gru": lambda: nn.GRU(5, 4, bias=False),
    "tanh": lambda: nn.RNN(5, 6, bidirectional=True),
    "relu": lambda: nn.RNN(5, 17, 2, nonlinearity="relu"),
}


def run(network, x, packed):
    """Two calls, so that the second starts from a state that needs a gradient."""
    x = x.to(next(network.parameters()).device, copy=True).requires_grad_()
    given = pack_padded_sequence(x, [3, 6, 1, 6, 4, 2], enforce_sorted=False) if packed else x
    output, state = network(given, network(given)[1])
    results = [output.data if packed else output, *pytree.tree_leaves(state)]
    sum((each.float() + i).sin().sum() for i, each in enumerate(results)).backward()
    return [*results, x.grad, *gradients_of(network)]


@pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])
@pytest.mark.parametrize(
    "way",
    [
        "lowering",
        *(pytest.param(way, marks=pytest.mark.cpu_platform("its kernels")) for way in ("kernels", "interpreted")),
    ],
)
@pytest.mark.parametrize("name", NETWORKS)
def test_results_and_gradients(name, way, packed, policy):
    policy("never" if way == "interpreted" else "always")
    reference, x = NETWORKS[name](), torch.randn(6, 6, 5)
    met.clear_all()
    with torch_xla.builtin_kernels(way != "lowering"), torch_xla.verify_kernels(name == "gru"):
        actual = run(copy.deepcopy(reference).to("xla"), x, packed)
    assert not met.executed_fallback_ops()
    assert bool(met.counter_value("Kernel::composite.rnn_backward")) == (way != "lowering")
    assert_matches(actual, run(reference, x, packed), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["projected", "plain-gru"])
def test_float64_and_second_derivatives(name, tier):
    def program(network, x):
        x = x.to(next(network.parameters()).device, copy=True).requires_grad_()
        (grad,) = torch.autograd.grad(network(x)[0].square().sum(), x, create_graph=True)
        (grad.square().sum() + network(x)[0].sum()).backward()
        return [grad, *gradients_of(network)]

    reference, x = NETWORKS[name]().double(), torch.randn(3, 2, 5).double()
    assert_matches(program(copy.deepcopy(reference).to("xla"), x), program(reference, x), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_autocast(name):
    reference, x = NETWORKS[name](), torch.randn(6, 6, 5)
    with torch.autocast("xla"):
        actual = run(copy.deepcopy(reference).to("xla"), x, False)
    assert (actual[0].dtype, actual[-1].dtype) == (torch.bfloat16, torch.float32)
    for ours, exact in zip(actual, run(reference, x, False), strict=True):
        assert (ours.cpu() - exact).abs().max() < 0.05 * exact.abs().max()


def test_the_program_does_not_grow_with_the_length():
    def lines(length):
        network = nn.LSTM(4, 4, 2, dropout=0.5).to("xla")
        network(torch.ones(length, 2, 4).to("xla"))[0].sum().backward()
        return stablehlo(*gradients_of(network)).count("\n")

    assert lines(500) == lines(5)
