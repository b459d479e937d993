"""These run with PJRT_DEVICE=CUDA, on a machine that has a GPU and a CUDA build of torch."""

import gzip
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
from tests.helpers import results_and_gradients, run_python
from torch_xla._src.cluster import launcher
from torch_xla.debug import profiler

pytestmark = pytest.mark.skipif(torch_xla.runtime.device_type() != "CUDA", reason="needs PJRT_DEVICE=CUDA")


def relative_error(function, *inputs):
    exact = function(*(x.double() for x in inputs))
    return ((function(*(x.to("xla") for x in inputs)).cpu() - exact).norm() / exact.norm()).item()


def test_products_are_float32_unless_pytorch_allows_tf32(monkeypatch):
    a, b = torch.randn(2, 512, 512)
    assert relative_error(torch.matmul, a, b) < 2e-6
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    assert relative_error(torch.matmul, a, b) > 2e-5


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


def test_an_op_that_the_compiler_refuses_falls_back():
    x, weight = torch.randint(9, (2, 3, 8, 8)), torch.randint(9, (4, 3, 3, 3))
    with pytest.warns(UserWarning, match="convolution"):
        assert F.conv2d(x.to("xla"), weight.to("xla")).cpu().equal(F.conv2d(x, weight))


@pytest.mark.parametrize("preallocate", ["", "true"])
def test_the_client_takes_memory_as_it_is_told(preallocate):
    source = """
        import torch, torch_xla.core.xla_model as xm
        torch.ones(4).to("xla").sum().item()
        print(xm.get_memory_info()["bytes_limit"] / torch.cuda.mem_get_info()[1])
    """
    told = {"XLA_PYTHON_CLIENT_PREALLOCATE": preallocate, "XLA_PYTHON_CLIENT_MEM_FRACTION": preallocate and ".05"}
    assert float(run_python(source, **told).stdout) == pytest.approx(0.05 if preallocate else 0.95, abs=0.02)


def test_the_peak_memory_includes_a_runs_temporaries():
    x = torch.ones(2**14, 64).to("xla")
    assert (x @ x.T @ x).sum().item() > 0
    info = xm.get_memory_info()
    assert info["peak_bytes_used"] >= 2**30 > info["bytes_used"]


def test_a_profile_shows_the_devices_kernels(tmp_path):
    profiler.start_trace(tmp_path)
    torch.ones(64).to("xla").sin().cpu()
    profiler.stop_trace()
    assert b"/device:GPU:0" in gzip.decompress(next(tmp_path.rglob("*.trace.json.gz")).read_bytes())


def test_launch_counts_the_gpus():
    assert launcher.replicas_to_start() == torch.cuda.device_count()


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


def test_an_ffi_handler_launches_on_xlas_stream(tmp_path):
    source, library = Path(__file__).with_name("scale_kernel.cu"), tmp_path / "kernel.so"
    flags = ["-std=c++17", "-shared", "-Xcompiler=-fPIC", "-w", f"-I{torch_xla.ffi_include_dir()}"]
    subprocess.run(["nvcc", *flags, source, "-o", library], check=True)
    x = torch.randn(1000)
    with torch_xla.register_kernel("composite.silu", torch_xla.load_ffi_kernel(library, "Triple"), platform="cuda"):
        torch.testing.assert_close(F.silu(x.to("xla") + 1).cpu(), (x + 1) * 3)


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
