"""The interpreter on an accelerator: on the CPU's plugin, on the simulated device, and in the GPU check on CUDA."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_xla
import torch_xla.debug.metrics as met
from tests.helpers import on_a_plugin, run_python, times
from tests.runtime import simulated_device

here = pytest.mark.skipif(not on_a_plugin(), reason="needs an accelerator")


@pytest.fixture(autouse=True)
def interpreted(policy):
    policy("never")
    if on_a_plugin() and not torch_xla._XLAC.has_aten_device():
        assert not met.counter_value("FailedAtenSelfTest")
        pytest.skip("needs an ATen device")
    met.clear_all()


class Model(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.words, self.norm, self.heads = nn.Embedding(9, 16), nn.BatchNorm1d(16), nn.Linear(16, 48)
        self.convolution, self.out, self.dropout = nn.Conv1d(16, 16, 3, padding=1), nn.Linear(16, 9), dropout

    def forward(self, ids):
        x = self.norm(F.max_pool1d(self.convolution(self.words(ids).mT), 3, 1, 1)).mT
        q, k, v = self.heads(x).unflatten(2, (6, 8)).transpose(1, 2).chunk(3, 1)
        x = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout, is_causal=True).transpose(1, 2).flatten(2)
        x = F.dropout(F.rms_norm(x, [16]), self.dropout)
        return F.cross_entropy(self.out(x.gather(2, x.topk(16).indices)).mT, ids)


def step(model, optimizer, ids):
    optimizer.zero_grad()
    loss = model(ids)
    loss.backward()
    optimizer.step()
    torch_xla.sync()
    return loss.detach()


def trained(model, device, batches, optimizer=lambda weights: torch.optim.SGD(weights, 0.01, momentum=0.9)):
    model, losses = copy.deepcopy(model).to(device), []
    optimizer = optimizer(model.parameters())
    for ids in batches:
        try:
            losses.append(step(model, optimizer, ids.to(device)).item())
        except IndexError:
            losses.append(-1.0)
    return losses, [each.cpu() for each in model.state_dict().values()]


@pytest.fixture
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@here
@pytest.mark.usefixtures("exact_convolutions")
def test_new_shapes_compile_nothing(policy):
    policy("auto")
    model, batches = Model(), [torch.randint(9, (2, length)) for length in range(3, 12)]
    torch.testing.assert_close(trained(model, "xla", batches), trained(model, "cpu", batches), rtol=1e-3, atol=1e-4)
    assert times("CompileTime") + times("SingleOpCompileTime") == 0
    assert not met.counter_value("FailedKernelSelfTest")


@here
@pytest.mark.usefixtures("exact_convolutions")
@pytest.mark.parametrize("fused", [False, True])
def test_a_step_with_a_bad_index_did_not_happen(fused):
    def optimizer(weights):
        return torch.optim.SGD(weights, 0.01, momentum=0.9, fused=fused)

    model, batches = Model(), [torch.randint(9, (2, 5)) + 9 * (i == 2) for i in range(5)]
    results = [trained(model, device, batches, optimizer) for device in ("xla", "cpu")]
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


BAD_CALLS = {
    "gather": lambda x, i: x.gather(0, i[None]),
    "subscript": lambda x, i: x[:, i],
    "take": lambda x, i: x.take(9 * i),
    "put": lambda x, i: x.put_(9 * i, x[0].sin()),
    "index_add_": lambda x, i: x.index_add_(1, i, x.sin()),
    "index_put_": lambda x, i: x[1:].index_put_((i,), x.sin()),
    "scatter_": lambda x, i: x.scatter_(1, i[None], 1.0),
    "masked_scatter_": lambda x, i: x.masked_scatter_(i > 0, x[0].sin()),
    "nll_loss": lambda x, i: F.nll_loss(x.requires_grad_(), i).backward(),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x.requires_grad_()).sum().backward(),
    "bce": lambda x, i: F.binary_cross_entropy(x[0].sigmoid() * i, x[1].sigmoid()),
    "division": lambda x, i: i // (i - 7),
    "repeats": lambda x, i: x.repeat_interleave(i, 0, output_size=3),
    "unpool": lambda x, i: F.max_unpool1d(x[:1], i[None], 2),
}


@here
@pytest.mark.parametrize("name", BAD_CALLS)
def test_both_tiers_raise_the_same_error_and_write_nothing(name, policy):
    errors, values = [], torch.randn(3, 3)
    for tier in ("never", "always"):
        policy(tier)
        x, index = values.to("xla"), torch.tensor([0, 7, 1]).to("xla")
        with pytest.raises((IndexError, RuntimeError)) as caught:  # noqa: PT012
            BAD_CALLS[name](x, index)
            x.detach()[0] += 1
            torch_xla.sync(wait=True)
        errors.append(repr(caught.value))
        assert torch.equal(x.cpu(), values)
    assert errors[0] == errors[1]


@here
@pytest.mark.usefixtures("exact_convolutions")
def test_both_tiers_draw_the_same_numbers(policy):
    def draw(tier):
        policy(tier)
        torch.manual_seed(1)
        ones = torch.ones(300, 1000).to("xla")
        drawn = [F.dropout(ones, 0.3), ones.clone().normal_(), torch.randperm(50, device="xla"), ones[0].multinomial(5)]
        return [each.cpu() for each in drawn], trained(model, "xla", [torch.arange(9)[None]])

    model = Model(dropout=0.2)
    torch.testing.assert_close(draw("never"), draw("always"), rtol=1e-3, atol=1e-4)


@here
def test_weights_cross_between_the_tiers_and_are_held_once(policy):
    models = [nn.Linear(512, 512)]
    models.append(copy.deepcopy(models[0]).to("xla"))
    optimizers, x = [torch.optim.AdamW(each.parameters()) for each in models], torch.randn(2, 512)
    held = []
    for tier in ("never", "always", "never", "always", "always", "never"):
        policy(tier)
        for model, optimizer in zip(models, optimizers, strict=True):
            step(lambda x, model=model: model(x).square().mean(), optimizer, x.to(model.weight.device))
        torch.testing.assert_close(models[1].weight.cpu(), models[0].weight, rtol=1e-3, atol=2e-4)
        held.append(torch.xla.memory_allocated())
    assert max(held) - min(held) < models[0].weight.nbytes / 2


@here
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("masked", [False, True])
def test_fused_attention_matches_eager(dtype, masked):
    operands = [torch.randn(2, heads, tokens, 16).to(dtype) for heads, tokens in ((4, 19), (2, 37), (2, 37))]
    mask = (torch.rand(2, 1, 19, 37) > 0.3) & (torch.arange(19)[:, None] > 0)

    def results(device):
        leaves = [each.to(device).requires_grad_() for each in operands]
        given = mask.to(device) if masked else None
        out = F.scaled_dot_product_attention(*leaves, given, is_causal=not masked, enable_gqa=True)
        return [each.cpu() for each in (out, *torch.autograd.grad(out.square().sum(), leaves))]

    tolerance = 1e-4 if dtype == torch.float32 else 1e-1
    torch.testing.assert_close(results("xla"), results("cpu"), rtol=tolerance, atol=tolerance)
    assert times("SingleOpCompileTime") + (met.counter_value("FailedKernelSelfTest") or 0) == 0


@here
def test_a_step_reads_only_its_flags_and_a_fallback_stays_on_the_device(simulated):
    model = Model(dropout=0.1).to("xla")
    optimizer, ids = torch.optim.AdamW(model.parameters()), torch.randint(9, (2, 5)).to("xla")
    step(model, optimizer, ids)
    torch_xla.sync(wait=True)
    reads, kernels = simulated("host_reads"), simulated("kernels_run")
    step(model, optimizer, ids)
    assert simulated("host_reads") == reads
    assert simulated("kernels_run") > kernels + 100
    torch_xla.sync(wait=True)
    assert simulated("host_reads") == reads + 1

    with pytest.warns(torch_xla.FallbackWarning, match="runs on privateuseone:0"):
        values = torch.nonzero_static(model.out.bias.detach() > 0, size=3)
    assert simulated("host_reads") == reads + 1
    torch.testing.assert_close(values.cpu(), torch.nonzero_static(model.out.bias.detach().cpu() > 0, size=3))


@pytest.mark.slow
@pytest.mark.cpu_platform("it starts plugins of its own")
@pytest.mark.usefixtures("plugin")
@pytest.mark.parametrize("option", ["--plugin", "--simulated-device"])
def test_these_pass(option):
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", __file__, option], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout[-4000:]
    assert " passed" in done.stdout


@pytest.mark.cpu_platform("it starts a plugin of its own")
def test_a_device_that_fails_its_self_test_leaves_graphs_to_the_compiler(plugin):
    source = f"""
        import torch, torch_xla, torch_xla.debug.metrics as met
        from {simulated_device.__name__} import Plugin, plugins
        plugins.register_plugin("ACME", Plugin())
        x = torch.ones(300, 300).to("xla")
        print((x @ x).mean().item(), met.counter_value("FailedAtenSelfTest"), met.counter_value("CompiledRuns"))
    """
    done = run_python(source, PJRT_DEVICE="ACME", PJRT_LIBRARY_PATH=str(plugin), XLA_COMPILE_POLICY="auto")
    assert done.stdout.split() == ["300.0", "1", "1"]
    assert "privateuseone:0 cannot share memory with XLA" in done.stderr
