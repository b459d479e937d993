"""The optimizers' CPU kernels, and what holds for all kernels: threads, determinism and instruction sets."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import torch_xla
from tests.kernels.checks import evaluate, ran, randn
from torch_xla.debug import metrics

pytestmark = pytest.mark.cpu_platform("its built-in kernels")


@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.AdamW, {}),
        (torch.optim.AdamW, {"fused": True, "maximize": True, "betas": (0.0, 0.5)}),
        (torch.optim.Adam, {"weight_decay": 0.3}),
    ],
)
def test_adam_updates_in_place_and_spares_what_others_hold(kind, options, verify):
    def train(device):
        torch.manual_seed(0)
        shapes = [(), (0, 3), (301, 257), (5, 3, 2, 2)]
        flat, *params = (torch.randn(shape).to(device) for shape in [(20,), *shapes])
        params = [*params[:-1], params[-1].contiguous(memory_format=torch.channels_last), flat[3:9]]
        optimizer, old = kind(params, lr=0.1, **options), []
        for step in range(3):
            for param in params[step % 2 :]:  # The first falls behind in its count of steps.
                param.grad = torch.randn_like(param, device="cpu").to(device)
            old.append(params[2].clone())
            optimizer.step()
            optimizer.zero_grad()
            torch_xla.sync()
        return [each.cpu() for each in (flat, *params, *old)], optimizer.state_dict()["state"]

    metrics.clear_counters()
    with torch_xla.verify_kernels(verify):
        actual = train("xla")
    assert ran(f"fused_{kind.__name__.lower()}")
    torch.testing.assert_close(actual, train("cpu"), check_device=False)


def test_kernels_leave_the_thread_count_alone():
    program = """if True:
        import torch, torch_xla
        threads, x = torch.get_num_threads(), torch.ones(300, 300).to("xla")
        assert torch.mm(x, x).cpu().eq(300).all() and torch.get_num_threads() == threads
    """
    assert subprocess.run([sys.executable, "-c", program], timeout=300, check=False).returncode == 0


def test_the_same_bits_every_time():
    def model(image, weight, projection):
        tokens = F.batch_norm(F.conv2d(image, weight, padding=1), None, None, training=True).flatten(2).mT
        head = F.layer_norm(F.linear(tokens, projection), (32,))[:, None]
        return F.scaled_dot_product_attention(head, head, head, is_causal=True)

    inputs = randn(torch.float32, (3, 32, 20, 20), (64, 32, 3, 3), (32, 64))
    first = evaluate(model, inputs, "xla")
    for _ in range(3):
        assert all(map(torch.equal, evaluate(model, inputs, "xla"), first))


@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_narrower_instruction_sets(capability):
    widest = torch.backends.cpu.get_cpu_capability()
    if capability not in {"AVX2": ["default"], "AVX512": ["default", "avx2"]}.get(widest, []):
        pytest.skip(f"the other tests cover {widest}")
    chosen = "mm_s or attention_masks or test_cross_entropy or (test_convolution and strided) or extreme"
    chosen += " or plain_definition or special or tanh_is or broadcasts_and_views or random_chains"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__).parent, "-k", chosen]
    environment = {**os.environ, "ATEN_CPU_CAPABILITY": capability}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
