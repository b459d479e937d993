"""These run with PJRT_DEVICE=CUDA, most telling first. `./run check-gpu` gives each a process of its own.

Without a GPU, the CPU's plugin runs CUDA's modules for those that need none of NVIDIA's libraries.
"""

import copy
import gzip
import os
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
from tests.helpers import assert_matches_eager, assert_same_as_cpu, compiles, results_and_gradients, run_python
from torch_xla._src.cluster import launcher
from torch_xla.debug import profiler

pytestmark = pytest.mark.skipif(torch_xla.runtime.device_type() != "CUDA", reason="needs PJRT_DEVICE=CUDA")
needs_a_gpu = pytest.mark.skipif("xla_cpu_pjrt" in os.environ.get("PJRT_LIBRARY_PATH", ""), reason="needs a real GPU")


@pytest.fixture
def float32_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def trained(model, batches, device, wrap=lambda step: step, **upload):
    """Return the losses and the final state. Nothing is read before the end, so the runs overlap."""
    model = copy.deepcopy(model).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    @wrap
    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    losses = []
    for x in batches:
        losses.append(step(x.to(device, **upload)))
        torch_xla.sync()
    return [torch.stack(losses).cpu(), *(each.cpu() for each in model.state_dict().values())]


def mlp():
    return nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 16))


@pytest.mark.parametrize("non_blocking", [False, True])
def test_steps_that_overlap_give_eagers_weights(non_blocking):
    model, batches = mlp(), torch.randn(12, 16, 32)
    actual = trained(model, batches, "xla", non_blocking=non_blocking)
    torch.testing.assert_close(actual, trained(model, batches, "cpu"), rtol=1e-4, atol=1e-4)


def padding(rows=1):
    return (torch.arange(200) < torch.tensor([200, 77, 0])[:, None, None, None]).expand(3, 1, rows, 200)


ATTENTION = {
    "plain": {},
    "causal": {"is_causal": True},
    "grouped": {"is_causal": True, "key_heads": 2},
    "heads first": {"is_causal": True, "tokens_first": False, "scale": 0.3},
    "float16": {"is_causal": True, "dtype": torch.float16},
    "cross": {"queries": 72},
    "causal cross": {"queries": 72, "is_causal": True},
    "odd": {"queries": 33},
    "padding": {"attn_mask": padding()},
    "causal padding": {"attn_mask": padding(200).flip(3).tril(), "key_heads": 2},
    "additive": {"attn_mask": torch.randn(1, 4, 200, 200).bfloat16()},
}


@needs_a_gpu
@pytest.mark.parametrize("name", ATTENTION)
def test_attention_runs_on_cudnn_and_matches_eager(name):
    options = {"key_heads": 4, "queries": 200, "tokens_first": True, "dtype": torch.bfloat16} | ATTENTION[name]
    key_heads, queries, tokens_first, dtype = map(options.pop, ("key_heads", "queries", "tokens_first", "dtype"))
    inputs = [torch.randn(3, *shape, 64).to(dtype) for shape in ((queries, 4), (200, key_heads), (200, key_heads))]

    def attend(*operands):
        operands = [x.transpose(1, 2) if tokens_first else x.transpose(1, 2).contiguous() for x in operands]
        given = {key: x.to(operands[0].device) if torch.is_tensor(x) else x for key, x in options.items()}
        return F.scaled_dot_product_attention(*operands, **given, enable_gqa=True)

    met.clear_all()
    actual = results_and_gradients(attend, inputs, "xla", True)
    torch_xla.sync()
    for ours, eagers in zip(actual, results_and_gradients(attend, inputs, "cpu", True), strict=True):
        torch.testing.assert_close(ours.cpu(), eagers, rtol=0, atol=0.02 * eagers.abs().max().item())
    for op in ("", "_backward"):
        assert met.counter_value(f"Kernel::composite.scaled_dot_product_attention{op}") == 1


def test_replayed_steps_give_eagers_weights():
    model, batches = mlp(), torch.randn(12, 16, 32)
    met.clear_all()
    actual = trained(model, batches, "xla", lambda step: torch_xla.compile(step, replay=True))
    torch.testing.assert_close(actual, trained(model, batches, "cpu"), rtol=1e-4, atol=1e-4)
    assert met.counter_value("ReplayedSteps") >= 8


def test_the_compiler_changes_no_value():
    def program(device):
        a, b, logits = (each.to(device) for each in (torch.randn(999), torch.randn(999), torch.randn(4, 10) * 1e10))
        tokens = torch.randn(8, 16).to(device) + 1
        tokens[:, 1:] = tokens[:, :-1].clone()
        masked = (a / 0) * (b > 0)
        return a * a - b * b, (logits * 0.7).softmax(1), tokens.unsqueeze(0).clone(), masked, (a * 200).exp().log() > 99

    assert_same_as_cpu(program, rtol=0, atol=0, equal_nan=True)


@pytest.mark.usefixtures("float32_convolutions")
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolutions_train_with_their_weights_channels_last(rank):
    conv, transposed, norm = (getattr(nn, f"{kind}{rank}d") for kind in ("Conv", "ConvTranspose", "BatchNorm"))
    layers = [conv(3, 8, 3, padding=1, bias=False), norm(8), nn.Tanh(), conv(8, 8, 1), conv(8, 8, 3, groups=2)]
    model = nn.Sequential(*layers, nn.GroupNorm(2, 8), transposed(8, 4, 2, stride=2), transposed(4, 4, 1))
    batches = torch.randn(6, 4, 3, *[7] * rank)
    met.clear_all()
    torch.testing.assert_close(trained(model, batches, "xla"), trained(model, batches, "cpu"), rtol=1e-3, atol=1e-4)
    assert compiles() <= 3  # The first step, the others, and the stack of losses.


@pytest.mark.usefixtures("float32_convolutions")
def test_a_weight_that_is_channels_last_serves_any_other_use():
    def program(device):
        x, weight = torch.randn(2, 3, 8, 8).to(device), torch.randn(4, 3, 2, 5).to(device)
        results = [
            each.to("cpu", copy=True) for each in (F.conv2d(x, weight), weight, weight[1, :, 0], weight.flatten() * 2)
        ]
        weight[2] += 1
        torch_xla.sync()
        return results, weight, [F.conv2d(x, torch.randn(4, 3, 2, 5).to(device)).cpu() for _ in range(4)]

    assert_same_as_cpu(program, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("spoil", ["nothing", "large mean", "first element", "first rows"])
@pytest.mark.parametrize("norm", ["layer", "batch", "group"])
def test_norms_in_one_pass_lose_no_precision(norm, spoil):
    x = torch.randn(32, 4, 24, 40) + 1000 * (spoil == "large mean")
    x[0, :, 0, 0] += 1e4 * (spoil == "first element")
    x[..., :3] += 100 * (spoil == "first rows")
    function = {
        "layer": lambda x: F.layer_norm(x, [24, 40]),
        "batch": lambda x: F.batch_norm(x, None, None, training=True),
        "group": lambda x: F.group_norm(x, 2),
    }[norm]
    atol = 1e-3 if spoil == "large mean" else 1e-4  # The mean itself is rounded to 6e-5.
    torch.testing.assert_close(function(x.to("xla")).cpu(), function(x.double()).float(), rtol=1e-4, atol=atol)
    assert_matches_eager(function, torch.randn(3, 4, 24, 40))


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=needs_a_gpu)], ids=str)
@pytest.mark.parametrize("name", ["relu", "gelu"])
def test_an_activation_in_a_products_epilogue_matches_eager(name, dtype):
    def layer(x, weight, bias):
        y = F.linear(x, weight, bias)
        return y.relu() if name == "relu" else F.gelu(y, approximate="tanh")

    inputs = [torch.randn(4, 64, 256).to(dtype), torch.randn(512, 256).to(dtype) / 16, torch.randn(512).to(dtype)]
    met.clear_all()
    actual = results_and_gradients(layer, inputs, "xla", True)
    torch_xla.sync()
    for ours, eagers in zip(actual, results_and_gradients(layer, inputs, "cpu", True), strict=True):
        assert (ours.cpu().float() - eagers).norm() < (1e-3 if dtype == torch.float32 else 2e-2) * eagers.float().norm()
    inputs[0][1, 2, 3] = torch.nan
    assert layer(*(x.to("xla") for x in inputs)).cpu().isnan().equal(layer(*inputs).isnan())
    if met.counter_value("FailedKernelSelfTest"):
        pytest.skip("the results are right, but cuBLASLt's epilogue failed its self-test and is not used")
    assert met.counter_value(f"Kernel::composite.{name}") == 2


@needs_a_gpu
def test_cublas_adds_the_bias_before_rounding():
    x, weight = F.pad(torch.tensor([[256.0, 1.0]] * 64), (0, 62)), torch.ones(3, 64, 64)
    x, weight, bias = (each.bfloat16().to("xla") for each in (x, weight, torch.full((64,), -256.0)))
    assert torch.stack([F.linear(x, each, bias) for each in weight]).unique().tolist() == [1]


def test_dropout_keeps_its_share_in_independent_masks():
    first, second = (F.dropout(torch.ones(512, 512, device="xla"), 0.25).ne(0).float().cpu() for _ in range(2))
    neighbours = [first.roll(1, 0), first.roll(1, 1), second]
    assert first.mean() == pytest.approx(0.75, abs=0.005)
    assert [(first * each).mean() for each in neighbours] == pytest.approx([0.75**2] * 3, abs=0.005)


def test_the_disk_cache_holds_the_program_and_the_compilers_caches(tmp_path):
    source = """
        import sys, torch, torch_xla.debug.metrics as met
        x = torch.randn(256, 256)
        torch.testing.assert_close((x.to("xla") @ x.to("xla").T).tanh().sum(int(sys.argv[1])).cpu(),
                                   (x @ x.T).tanh().sum(int(sys.argv[1])), rtol=1e-3, atol=1e-3)
        print(met.counter_value("PersistentCacheHit") or 0)
    """
    assert [run_python(source, dim, XLA_PERSISTENT_CACHE_PATH=str(tmp_path)).stdout for dim in (0, 0)] == ["0\n", "1\n"]
    (folder,) = tmp_path.glob("*.xla")
    assert not list(folder.glob("kernels.*"))
    for choice in folder.rglob("*.textproto"):
        choice.write_text("damaged")
    assert run_python(source, 1, XLA_PERSISTENT_CACHE_PATH=str(tmp_path)).stdout == "0\n"


def relative_error(function, *inputs):
    exact = function(*(x.double() for x in inputs))
    return ((function(*(x.to("xla") for x in inputs)).cpu() - exact).norm() / exact.norm()).item()


@needs_a_gpu
def test_products_are_float32_unless_pytorch_allows_tf32(monkeypatch):
    a, b = torch.randn(2, 512, 512)
    assert relative_error(torch.matmul, a, b) < 2e-6
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    assert relative_error(torch.matmul, a, b) > 2e-5


@needs_a_gpu
def test_convolutions_follow_cudnns_flag(monkeypatch):
    x, weight = torch.randn(8, 64, 32, 32), torch.randn(64, 64, 3, 3)
    assert relative_error(F.conv2d, x, weight) > 2e-5
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert relative_error(F.conv2d, x, weight) < 5e-6


def test_deterministic_algorithms_repeat_their_bits():
    index, rows = torch.randint(4, (20_000,)).to("xla"), torch.randn(20_000, 32).to("xla")
    torch.use_deterministic_algorithms(True)
    try:
        first, *rest = (torch.zeros(4, 32, device="xla").index_add(0, index, rows).cpu() for _ in range(5))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(first.equal, rest))


@needs_a_gpu
def test_an_op_that_the_compiler_refuses_falls_back():
    x, weight = torch.randint(9, (2, 3, 8, 8)), torch.randint(9, (4, 3, 3, 3))
    with pytest.warns(UserWarning, match="convolution"):
        assert F.conv2d(x.to("xla"), weight.to("xla")).cpu().equal(F.conv2d(x, weight))


@needs_a_gpu
@pytest.mark.parametrize("preallocate", ["", "true"])
def test_the_client_takes_memory_as_it_is_told(preallocate):
    source = """
        import torch, torch_xla.core.xla_model as xm
        torch.ones(4).to("xla").sum().item()
        print(xm.get_memory_info()["bytes_limit"] / torch.cuda.mem_get_info()[1])
    """
    told = {"XLA_PYTHON_CLIENT_PREALLOCATE": preallocate, "XLA_PYTHON_CLIENT_MEM_FRACTION": preallocate and ".05"}
    assert float(run_python(source, **told).stdout) == pytest.approx(0.05 if preallocate else 0.95, abs=0.02)


@needs_a_gpu
def test_the_peak_memory_includes_a_runs_temporaries():
    x = torch.ones(2**14, 64).to("xla")
    assert (x @ x.T @ x).sum().item() > 0
    info = xm.get_memory_info()
    assert info["peak_bytes_used"] >= 2**30 > info["bytes_used"]


@needs_a_gpu
def test_a_profile_shows_the_devices_kernels(tmp_path):
    profiler.start_trace(tmp_path)
    torch.ones(64).to("xla").sin().cpu()
    profiler.stop_trace()
    assert b"/device:GPU:0" in gzip.decompress(next(tmp_path.rglob("*.trace.json.gz")).read_bytes())


@needs_a_gpu
def test_launch_counts_the_gpus():
    assert launcher.replicas_to_start() == torch.cuda.device_count()


@needs_a_gpu
def test_a_python_kernel_gets_cuda_tensors():
    def kernel(x):
        assert x.is_cuda
        return x * 3

    x = torch.randn(1000, 1000)
    with torch_xla.register_kernel("composite.silu", kernel, platform="cuda"):
        for _ in range(3):
            torch.testing.assert_close((F.silu(x.to("xla") + 1) - 1).cpu(), (x + 1) * 3 - 1)
    with torch_xla.register_kernel("composite.silu", lambda x: {}[0], platform="cuda"), pytest.raises(KeyError):
        F.silu(x.to("xla")).cpu()


@needs_a_gpu
def test_an_ffi_handler_launches_on_xlas_stream(tmp_path):
    source, library = Path(__file__).with_name("scale_kernel.cu"), tmp_path / "kernel.so"
    flags = ["-std=c++17", "-shared", "-Xcompiler=-fPIC", "-w", f"-I{torch_xla.ffi_include_dir()}"]
    subprocess.run(["nvcc", *flags, source, "-o", library], check=True)
    x = torch.randn(1000)
    with torch_xla.register_kernel("composite.silu", torch_xla.load_ffi_kernel(library, "Triple"), platform="cuda"):
        torch.testing.assert_close(F.silu(x.to("xla") + 1).cpu(), (x + 1) * 3)
