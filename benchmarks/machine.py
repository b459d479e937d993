"""The CPU's name and matmul rate, a step's FLOPs, and this process's memory and CPU use."""

import math
import os
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import workloads

Shape = tuple[int, ...]


def cpu_name() -> str:
    """Return the CPU's name. A virtual machine's is often vague, so the instruction set that ATen uses follows."""
    return f"{torch.cpu.get_capabilities()['cpu_name']} ({torch.backends.cpu.get_cpu_capability()})"


def describe() -> str:
    """Return what a table of times was measured on."""
    return f"{cpu_name()}, {len(os.sched_getaffinity(0))} cores, torch {torch.__version__}"


def memory_mib(peak: bool = False) -> float:
    """Return this process's resident memory. `getrusage` won't do: a child's peak starts at its parent's."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:" if peak else "VmRSS:")[2].split()[0]) / 1024


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def wait_until_idle() -> None:
    """Return once this process's thread pools have stopped spinning, so that they can't slow the next process."""
    for _ in range(250):
        before = time.process_time()
        time.sleep(0.02)
        if time.process_time() - before < 0.001:
            return
    raise RuntimeError("this process still uses the CPU 5 s after its work; is OMP_WAIT_POLICY set to ACTIVE?")


def _convolution_backward(grad: Shape, _input: Shape, weight: Shape, *others: Any, **_: Any) -> int:
    return 2 * math.prod(grad) * math.prod(weight[1:]) * sum(others[-1][:2])


def _grouped_product(a: Shape, b: Shape, *_others: Any, **_: Any) -> int:
    return 2 * math.prod(a) * b[-1]


def step_gflop(name: str, batch_multiplier: float) -> float:
    """Count a step's matmul and convolution work, with attention unmasked."""
    model, batch = workloads.build(name, batch_multiplier)
    # PyTorch's counter ignores a convolution's groups in its gradient, and has no formula for a grouped product.
    formulas = {
        torch.ops.aten.convolution_backward: _convolution_backward,
        torch.ops.aten._grouped_mm: _grouped_product,
    }
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        model(**batch)["loss"].backward()
    return counter.get_total_flops() / 1e9


def matmul_gflops() -> float:
    """Return the best float32 rate of PyTorch's BLAS and of oneDNN."""
    best = 0.0
    for size in (1024, 2048):
        a, b = torch.randn(2, size, size)
        calls = [partial(torch.mm, a, b, out=torch.empty_like(a))]
        if torch.backends.mkldnn.is_available():
            calls.append(partial(torch.nn.functional.linear, a.to_mkldnn(), b.to_mkldnn()))
        seconds = min(min(timeit.repeat(call, number=1, repeat=4)) for call in calls)
        best = max(best, 2 * size**3 / seconds / 1e9)
    return best
