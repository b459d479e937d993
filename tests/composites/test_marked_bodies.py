"""A module that is marked by a table runs its own code at each call."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_xla
from tests.helpers import assert_matches, composite_names, gradients_of, stablehlo

CALLS = []
GAIN = 1.0


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout = nn.Linear(4, 4), nn.Dropout(0.0)
        self.register_buffer("offset", torch.ones(4))
        self._options = {"power": 1}

    def forward(self, x, shift=0.0):
        CALLS.append(1)
        return self.dropout(F.gelu(self.linear(x)) * GAIN + self.offset + shift) ** self._options["power"]


def warm_pair():
    plain = Layer().to("xla")
    marked = torch_xla.mark_composites(copy.deepcopy(plain), {Layer: "acme.layer"})
    for _ in range(3):
        marked(torch.randn(2, 4).to("xla")).sum().backward()
    return marked, plain


def step(layer, *args):
    torch.manual_seed(len(args))
    layer.zero_grad()
    results = [layer(torch.randn(2, 4).to("xla"), *args) for _ in range(2)]
    (results[0] * results[1]).sum().backward()
    return [*results, *(grad for grad in gradients_of(layer) if grad is not None)]


def assert_alike(marked, plain, *args):
    assert_matches(step(marked, *args), [each.cpu() for each in step(plain, *args)])


def test_a_warm_call_runs_its_code_and_sees_new_weights():
    marked, plain = warm_pair()
    for layer in (marked, plain):
        layer.linear.weight.data.mul_(2)
    before = len(CALLS)
    names = composite_names(stablehlo(*step(marked)))
    assert len(CALLS) == before + 2
    assert (names.count("acme.layer"), names.count("acme.layer_backward")) == (2, 2)
    assert_alike(marked, plain)


CHANGES = {
    "a buffer's value": lambda layer: layer.offset.add_(1),
    "a buffer": lambda layer: setattr(layer, "offset", torch.zeros(4).to("xla")),
    "a private option": lambda layer: layer._options.update(power=2),
    "a submodule's option": lambda layer: setattr(layer.dropout, "p", 0.5),
    "a submodule": lambda layer: setattr(layer, "dropout", nn.Tanh()),
    "a frozen weight": lambda layer: layer.linear.weight.requires_grad_(False),
    "a hook": lambda layer: layer.linear.register_forward_hook(lambda _, x, y: y * 2),
    "a global": lambda layer: globals().update(GAIN=3.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_what_the_body_uses_is_seen(change, monkeypatch):
    monkeypatch.setitem(globals(), "GAIN", 1.0)
    marked, plain = warm_pair()
    for layer in (marked, plain):
        CHANGES[change](layer)
    for _ in range(3):
        assert_alike(marked, plain)


def test_other_arguments_and_modes_are_recorded_anew():
    marked, plain = warm_pair()
    assert_alike(marked, plain, 2.0)
    with torch.autocast("xla", cache_enabled=False):  # A shared cast would sum its gradients in bfloat16.
        assert_alike(marked, plain)


def test_a_body_that_changes_state_or_draws_on_the_host_runs_at_each_call():
    class Stateful(nn.Module):
        _count = 0

        def forward(self, x):
            self._count += 1
            return x * self._count

    class Drawing(nn.Module):
        def forward(self, x):
            return x * torch.rand(()).item()

    for kind in (Stateful, Drawing):
        layer = torch_xla.mark_composites(kind(), {kind: "acme.layer"})
        assert len({layer(torch.ones(()).to("xla")).item() for _ in range(6)}) == 6


def test_a_warm_module_can_be_pickled():
    marked, plain = warm_pair()
    assert_alike(pickle.loads(pickle.dumps(marked)), plain)
