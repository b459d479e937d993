"""This process's place in its job, as the launcher's variables tell it. Nothing here opens a connection."""

import os

from torch_xla import _XLAC
from torch_xla._environment import flag, integer

TIMEOUT = "XLA_PEER_TIMEOUT"


def size() -> int:
    """Return the number of processes."""
    return integer("WORLD_SIZE", 1, least=1) if "RANK" in os.environ else 1


def rank() -> int:
    """Return this process's index."""
    if size() == 1:
        return 0
    if integer("RANK", 0) >= size():
        raise ValueError(
            f"the environment variable RANK should be below WORLD_SIZE, {size()}, but is {integer('RANK', 0)}"
        )
    return integer("RANK", 0)


def local_rank() -> int:
    """Return this process's index among those on its host."""
    return integer("LOCAL_RANK", rank()) if size() > 1 else 0


def host_index() -> int:
    """Return this host's index."""
    return integer("GROUP_RANK", 0) if size() > 1 else 0


def timeout() -> int:
    """Return the seconds that a process waits for the others."""
    return integer(TIMEOUT, 600, least=1)


def cpu_devices() -> int:
    """Return the number of devices that this process has on the CPU platform."""
    return integer("CPU_NUM_DEVICES", 1, least=1)


def is_spmd() -> bool:
    """Return whether one program is sharded over all devices. Programs may set the variable after their imports."""
    if not _XLAC.is_spmd() and flag("XLA_USE_SPMD"):
        _XLAC.launch_collectives("xr.use_spmd()")
        _XLAC.use_spmd()
    return _XLAC.is_spmd()


def replicas() -> int:
    """Return the number of copies of the program: one for each process, unless they run one program together."""
    return 1 if is_spmd() else size()


def replica() -> int:
    """Return this copy's index."""
    return 0 if is_spmd() else rank()
