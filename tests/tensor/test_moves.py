"""Moving a weight to the device shares its memory for a while, which nobody may notice."""

import numpy as np
import pytest
import torch

import torch_xla
from tests.helpers import run_python

SIZE = 100_000
WRITERS = {  # Each is made before the move, and used after it.
    "itself": lambda weight: weight,
    "a view": lambda weight: weight.detach()[:],
    "NumPy": lambda weight: torch.from_numpy(weight.detach().numpy()),
    "DLPack": lambda weight: torch.from_numpy(np.from_dlpack(weight.detach())),
    "a capsule": lambda weight: torch.from_dlpack(torch.utils.dlpack.to_dlpack(weight)),
}


@pytest.mark.parametrize("writer", WRITERS)
@torch.no_grad()
def test_a_write_on_the_host_stays_there(tier, writer):
    weight = torch.ones(SIZE, requires_grad=True)
    alias = WRITERS[writer](weight)
    moved = weight.to("xla")
    alias.add_(1)
    assert (moved.cpu().unique().item(), weight.unique().item()) == (1, 2)


@torch.no_grad()
def test_a_write_on_the_device_stays_there(tier):
    weight = torch.ones(SIZE, requires_grad=True)
    first, second = weight.to("xla"), weight.to("xla")
    first.add_(1)
    torch_xla.sync()
    assert [each.cpu().unique().item() for each in (first, second, weight)] == [2, 1, 1]


def test_moving_a_model_copies_nothing():
    source = """
        import re, torch
        peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
        torch.nn.Linear(8, 8).to("xla")(torch.ones(8).to("xla")).cpu()
        model = torch.nn.Linear(8192, 8192)
        before = peak()
        model.to("xla")(torch.ones(8192).to("xla")).cpu()
        print(peak() - before)
    """
    assert int(run_python(source, XLA_COMPILE_POLICY="auto").stdout) < 64  # It has 256 MiB.
