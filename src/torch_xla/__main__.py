"""`python -m torch_xla` describes the installation, and checks that a training step matches PyTorch on the CPU."""

import copy
import platform
import sys
import textwrap
import time
from importlib import metadata
from pathlib import Path

import torch
from torch import nn

import torch_xla
from torch_xla import _XLAC
from torch_xla._src import config, patches
from torch_xla.debug import metrics

_FEATURES = ("avx2", "fma3", "avx512_f", "avx512_bf16", "amx_bf16", "neon", "sve", "bf16")


def _processor() -> str:
    has = torch.cpu.get_capabilities()
    features = " ".join(name for name in _FEATURES if has.get(name)) or "no vector features that we use"
    return f"{has['cpu_name']}, {torch.get_num_threads()} threads; {features}"


def _kernels() -> str:
    names = sorted(name.removeprefix("composite.") for name in _XLAC.kernel_names())
    return f"{torch.backends.cpu.get_cpu_capability()}: {', '.join(names)}" if names else "none on this platform"


def _disk_cache() -> str:
    folder = config.disk_cache_folder()
    if not folder:
        return "off; set XLA_PERSISTENT_CACHE_PATH to turn it on"
    sizes = [path.stat().st_size for path in Path(folder).glob("*.lazuli")]
    state = f"{folder}: {sum(sizes) / 2**20:.1f} of {config.DISK_CACHE_MAX_MIB.get()} MiB, programs: {len(sizes)}"
    if metrics.counter_value("PersistentCacheWriteFailure"):
        return state + "; it cannot be written"
    return state + ("; read-only" if config.DISK_CACHE_READ_ONLY.get() else "")


def _allocator() -> str:
    if _XLAC.block_cache_installed():
        return "jaxlib's is patched to reuse large blocks; XLA_CPU_BLOCK_CACHE=0 turns that off"
    wanted = config.BLOCK_CACHE.get() and _XLAC.device_type() == "CPU"
    return "jaxlib's own, as the patch " + ("did not take, so large steps are slower" if wanted else "is off")


def _self_check() -> str:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.LayerNorm(128), nn.GELU(), nn.Linear(128, 10))
    features, labels = torch.randn(64, 64), torch.randint(10, (64,))
    start, results = time.perf_counter(), []
    for device, policy in [("cpu", "never"), ("xla", "never"), ("xla", "always")]:
        with torch_xla.compile_policy(policy):
            moved = copy.deepcopy(model).to(device)
            loss = nn.functional.cross_entropy(moved(features.to(device)), labels.to(device))
            gradients = torch.autograd.grad(loss, list(moved.parameters()))
            torch_xla.sync(wait=True)
        results.append([each.cpu() for each in (loss, *gradients)])
    tolerance = 1e-4 if _XLAC.device_type() == "CPU" else 1e-2  # Accelerators multiply in lower precision.
    torch.testing.assert_close(results[1:], [results[0]] * 2, rtol=tolerance, atol=tolerance)
    return f"passed in {time.perf_counter() - start:.1f} s: a small model's loss and gradients are eager's"


def _show(label: str, text: str, indent: int = 12) -> None:
    print(textwrap.fill(text, 100, initial_indent=label.ljust(indent), subsequent_indent=" " * indent), flush=True)


def main() -> int:
    """Print the report, and return the exit status."""
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "jaxlib"))
    _show("Versions:", f"torch_xla {torch_xla.__version__} (Lazuli), {versions}, Python {platform.python_version()}")
    devices = zip(torch_xla.devices(), torch_xla.real_devices(), strict=True)
    _show("Devices:", ", ".join(f"{ours} ({real})" for ours, real in devices))
    _show("CPU:", _processor())
    _show("Kernels:", _kernels())
    try:
        verdict, status = _self_check(), 0
    except Exception as error:
        verdict, status = f"FAILED: {error}", 1
    _show("Disk cache:", _disk_cache())
    _show("Allocator:", _allocator())
    for index, patch in enumerate(patches.PATCHES):
        _show("" if index else "Patches:", f"{patch.name}, {patch.when}: {patch.what}")
        _show("", patch.install.__doc__ or "", indent=16)
    _show("Self-check:", verdict)
    return status


if __name__ == "__main__":
    sys.exit(main())
