"""The interpreter drops cheap activations before the peak of memory, and computes them again for the backward pass."""

import pytest
import torch
import torch.nn.functional as F

import torch_xla
from torch_xla.debug import metrics

LAYERS, SHAPE = 6, (64, 512, 64)  # An activation is 8 MiB.


def gelu_in_parts(x, weight):
    y = F.linear(x, weight)
    return 0.5 * y * (1 + torch.tanh(0.8 * (y + 0.04 * y.pow(3))))


def norm_and_gate(x, weight):
    y = weight[0] * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))
    return x + F.linear(F.silu(F.linear(y, weight)) * y, weight.T)


def views_and_writes(x, weight):
    y = x.tanh()
    z = (y * 3).transpose(0, 1)
    written = y + 1
    written[:, :100].mul_(2)
    written.add_(z.transpose(0, 1))
    return F.linear(z.sin().transpose(0, 1) * written, weight) * (y - 2).flip(0) / 8


def casts(x, weight):
    y = x.tanh()
    return F.linear(y.double(), weight.double()).float()


def loss_of(layer, x, weights):
    for weight in weights:
        x = layer(x, weight)
    return x.square().mean()


def inputs_on(device):
    torch.manual_seed(0)
    return torch.randn(SHAPE).to(device), [(torch.randn(64, 64) / 8).to(device).requires_grad_() for _ in range(LAYERS)]


@pytest.fixture(autouse=True)
def _interpreted(policy):
    policy("never")
    metrics.clear_counters()


@pytest.mark.parametrize("layer", [gelu_in_parts, norm_and_gate, views_and_writes, casts])
def test_gradients_are_eagers(layer):
    def gradients(device):
        x, weights = inputs_on(device)
        return torch.stack(torch.autograd.grad(loss_of(layer, x, weights), weights)).cpu()

    expected = gradients("cpu")
    torch.testing.assert_close(gradients("xla"), expected, rtol=0, atol=1e-4 * expected.abs().max().item())
    assert metrics.counter_value("RematerializedValues") >= LAYERS - 1


def test_a_failure_after_the_drop_leaves_the_weights_as_they_were():
    x, weights = inputs_on("xla")
    loss = loss_of(gelu_in_parts, x, weights)
    (loss * x[torch.tensor([SHAPE[0]]).to("xla")].sum()).backward()
    torch.optim.SGD(weights, 1).step()
    del loss
    with pytest.raises(IndexError):
        torch_xla.sync(wait=True)
    torch.testing.assert_close([each.cpu() for each in weights], inputs_on("cpu")[1], rtol=0, atol=0)


def test_a_small_saving_is_not_worth_the_work():
    x, weights = inputs_on("xla")
    loss_of(gelu_in_parts, x[:8], weights).backward()
    torch_xla.sync(wait=True)
    assert metrics.counter_value("RematerializedValues") is None
