"""When a peer dies, stalls or never arrives, the others raise an error that says so."""

import pytest

from tests.scaling.jobs import ranks

pytestmark = [pytest.mark.slow, pytest.mark.cpu_platform("collectives between processes")]

PROGRAM = """
import os, signal, time, torch, torch.distributed as dist
import torch_xla, torch_xla.core.xla_model as xm, torch_xla.distributed.spmd as xs, torch_xla.runtime as xr
import torch_xla.distributed.xla_backend
{setup}
for step in range(3):
    if step == 2 and xr.process_index() == {victim}:
        {fault}
    {work}
"""
WORK = {
    "graph": ("x = torch.ones(4).to('xla')", "xm.all_reduce('sum', x).cpu()"),
    "host": ("dist.init_process_group('xla', init_method='xla://')", "dist.barrier()"),
    "spmd": ("xr.use_spmd(); x = xs.mark_sharding(torch.ones(4).to('xla'), xs.get_1d_mesh(), (0,))", "x.sum().item()"),
}


def survivors_error(work, victim, fault, seconds):
    source = PROGRAM.format(setup=WORK[work][0], work=WORK[work][1], victim=victim, fault=fault)
    ((status, output),) = ranks(source, awaited=[1 - victim], PJRT_DEVICE="CPU", XLA_PEER_TIMEOUT=str(seconds))
    assert status == 1, output  # An exception, and no abort.
    assert all(line.count("a peer ") <= 1 for line in output.splitlines())
    return output


@pytest.mark.parametrize(("work", "victim"), [("graph", 0), ("graph", 1), ("host", 0), ("spmd", 0)])
@pytest.mark.quotes
def test_a_peer_dies(work, victim):
    error = survivors_error(work, victim, "os.kill(os.getpid(), signal.SIGKILL)", 600)
    assert f"a peer has died or left the job (rank {victim} ended)" in error


@pytest.mark.parametrize("work", ["graph", "spmd"])
@pytest.mark.quotes
def test_a_peer_stalls(work):
    error = survivors_error(work, 1, "os.kill(os.getpid(), signal.SIGSTOP)", 10)
    assert "a peer did not join a collective within the time-out, XLA_PEER_TIMEOUT=10" in error


@pytest.mark.parametrize("present", [0, 1])
def test_a_peer_never_arrives(present):
    source = """
        import datetime, torch.distributed as dist, torch_xla.distributed.xla_backend
        dist.init_process_group("xla", init_method="xla://", timeout=datetime.timedelta(seconds=2))
    """
    ((status, output),) = ranks(source, present=[present])
    assert status == 1
    assert f"rank {1 - present} did not arrive" in output
    assert "within 2 seconds (XLA_PEER_TIMEOUT)" in output
