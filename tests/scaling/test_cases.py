"""Runs each `cases_*.py` with the devices and processes that it needs, which are fixed once the runtime has started."""

import pytest

from tests.scaling.jobs import python, torchrun

pytestmark = pytest.mark.slow


def pytest_on(name):
    return ["-m", "pytest", "-q", "-p", "no:cacheprovider", f"tests/scaling/cases_{name}.py"]


@pytest.mark.parametrize(
    "name",
    [
        "sharding",
        "windows",
        pytest.param("kernels", marks=pytest.mark.cpu_platform("its kernels")),
        "fsdp",
        "checkpoints",
    ],
)
def test_on_four_devices(name):
    assert " passed" in python(*pytest_on(name), CPU_NUM_DEVICES="4")  # The plugin has four too.


@pytest.mark.parametrize("processes", [2, 3])
@pytest.mark.cpu_platform("collectives between processes")
def test_replicas(processes):
    output = torchrun(*pytest_on("replicas"), "-x", processes=processes, PJRT_DEVICE="CPU", XLA_PEER_TIMEOUT="120")
    assert output.count(" passed") == processes


@pytest.mark.parametrize("processes", [2, 4])
@pytest.mark.cpu_platform("collectives between processes")
def test_meshes_of_processes(processes, tmp_path):
    environment = {"PJRT_DEVICE": "CPU", "XLA_PEER_TIMEOUT": "120", "SHARED": str(tmp_path), "GLOO_SOCKET_IFNAME": "lo"}
    assert torchrun(*pytest_on("meshes"), "-x", processes=processes, **environment).count(" passed") == processes


@pytest.mark.cpu_platform("collectives between processes")
def test_one_mesh_over_two_processes(tmp_path):
    environment = {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": "2", "XLA_PEER_TIMEOUT": "120", "SHARED": str(tmp_path)}
    assert torchrun(*pytest_on("hosts"), "-x", **environment).count(" passed") == 2
