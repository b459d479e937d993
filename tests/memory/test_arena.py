"""The arena that holds the interpreter's large arrays."""

import random

import pytest
import torch

import torch_xla
from tests.helpers import run_python


def test_arrays_of_many_sizes_and_lifetimes_keep_their_values(policy):
    policy("never")
    chance, living = random.Random(0), {}
    for step in range(400):
        living[step] = torch.full((chance.randrange(30_000, 1_500_000),), step, dtype=torch.int32).to("xla") * 2
        torch_xla.sync()
        if step % 97 == 0:
            torch.xla.empty_cache()
        if len(living) > 12:
            number = chance.choice(list(living))
            assert living.pop(number).cpu().eq(2 * number).all()


@pytest.mark.parametrize("action", ["torch.xla.empty_cache()", "torch.empty(1 << 26)"])
def test_idle_memory_is_given_back(action):
    source = f"""
        import re, sys, torch, torch_xla
        resident = lambda: int(re.search(r"VmRSS:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
        total = lambda size: torch.ones(size, device="xla").exp().sum().item()
        total(1 << 20)
        before, had_xla = resident(), 'jaxlib._jax' in sys.modules
        total(1 << 26)
        {action}
        assert ('jaxlib._jax' in sys.modules) == had_xla
        print(resident() - before)
    """
    assert int(run_python(source, XLA_COMPILE_POLICY="never").stdout) < 64  # It has used 256 MiB.
