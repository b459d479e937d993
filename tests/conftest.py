import importlib.util
import os
from pathlib import Path

import pytest
import torch

import torch_xla
from torch_xla._src.diagnostics import explain

explain._warned = True  # Tests recompile all the time, and the warning would land in whichever one counts warnings.

# A graph that runs once would be interpreted, and its test would compare ATen with itself. Subprocesses inherit this.
torch_xla.compile_policy(os.environ.setdefault("XLA_COMPILE_POLICY", "always"))


@pytest.fixture
def policy(monkeypatch):
    """Return a function that sets the compile policy for the rest of the test, in its subprocesses too."""
    previous = torch_xla.get_compile_policy()

    def choose(name):
        monkeypatch.setenv("XLA_COMPILE_POLICY", name)
        torch_xla.compile_policy(name)

    yield choose
    torch_xla.sync(wait=True)
    torch_xla.compile_policy(previous)


@pytest.fixture(params=["always", "never"], ids=["compiled", "interpreted"])
def tier(request, policy):
    """Run the test once in each tier."""
    policy(request.param)
    return request.param


@pytest.fixture(scope="session")
def plugin():
    """The library of a PJRT plugin that runs on the CPU, and stands in for an accelerator's."""
    if importlib.util.find_spec("xla_plugins") is None:
        pytest.skip("xla-cpu-pjrt has no wheel for this machine")
    return Path(importlib.util.find_spec("xla_plugins.xla_cpu_pjrt").origin).with_name("xla_cpu_pjrt.so")


@pytest.fixture(autouse=True)
def seeded_and_synced():
    """Seed each test, and run the ops that it leaves pending, so that their compiles and errors reach no other test."""
    torch.manual_seed(0)
    yield
    torch_xla.sync(wait=True)
