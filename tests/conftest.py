import importlib.util
import os
from pathlib import Path

import pytest
import torch

import torch_xla
from tests.helpers import on_a_plugin
from tests.runtime import simulated_device
from torch_xla._src.diagnostics import explain

NO_PLUGIN = "xla-cpu-pjrt has no wheel for this machine"
SIMULATED = pytest.StashKey()

explain._warned = True  # Tests recompile all the time, and the warning would land in whichever one counts warnings.

# A graph that runs once would be interpreted, and its test would compare ATen with itself. Subprocesses inherit this.
torch_xla.compile_policy(os.environ.setdefault("XLA_COMPILE_POLICY", "always"))


def pytest_addoption(parser):
    parser.addoption("--plugin", action="store_true", help="run on the CPU's PJRT plugin, as on an accelerator")
    parser.addoption("--simulated-device", action="store_true", help="the same, with an ATen device that acts as CUDA")


def pytest_configure(config):
    if config.getoption("plugin") or config.getoption("simulated_device"):
        if (library := plugin_library()) is None:
            pytest.exit(NO_PLUGIN, 0)
        os.environ.update(PJRT_DEVICE="ACME", PJRT_LIBRARY_PATH=str(library))
    if config.getoption("simulated_device"):
        config.stash[SIMULATED] = simulated_device.install()


def pytest_collection_modifyitems(items):
    for item in items if on_a_plugin() else ():
        for mark in item.iter_markers("cpu_platform"):
            item.add_marker(pytest.mark.skip(f"needs the CPU platform: {mark.args[0]}"))


def plugin_library():
    if importlib.util.find_spec("xla_plugins") is None:
        return None
    return Path(importlib.util.find_spec("xla_plugins.xla_cpu_pjrt").origin).with_name("xla_cpu_pjrt.so")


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
    return plugin_library() or pytest.skip(NO_PLUGIN)


@pytest.fixture
def simulated(pytestconfig):
    """Return a function that reads a counter of the simulated device."""
    return pytestconfig.stash.get(SIMULATED, None) or pytest.skip("needs --simulated-device")


@pytest.fixture(autouse=True)
def no_bad_data_in_a_kernel(pytestconfig):
    """On CUDA that would ruin the context."""
    counter = pytestconfig.stash.get(SIMULATED, lambda name: 0)
    before = counter("failed_kernels")
    yield
    assert counter("failed_kernels") == before


@pytest.fixture(autouse=True)
def seeded_and_synced():
    """Seed each test, and run the ops that it leaves pending, so that their compiles and errors reach no other test."""
    torch.manual_seed(0)
    yield
    torch_xla.sync(wait=True)
