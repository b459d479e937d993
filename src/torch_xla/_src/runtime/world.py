"""This process's rank and the size of its job, from the launcher's variables, or else from a plugin's client.

A process's *rank* is its index. A *replica* is a copy of the program: one for each process, or under SPMD one in all.
"""

import functools

from torch_xla import _XLAC
from torch_xla._src import config


def launched_count() -> int:
    """Return the number of processes that a launcher has started, which is known before the client is."""
    return config.WORLD_SIZE.get() if config.RANK.is_set() else 1


def launched_rank() -> int:
    """Return this process's index among those."""
    count = launched_count()
    rank = config.RANK.get() if count > 1 else 0
    if rank >= count:
        raise ValueError(f"the environment variable RANK should be below WORLD_SIZE, {count}, but is {rank}")
    return rank


@functools.cache
def _from_client() -> tuple[int, int]:
    processes = _XLAC.device_processes()
    return processes[_XLAC.local_devices()[0]], max(processes) + 1


def _rank_and_count() -> tuple[int, int]:
    """A plugin's client may find its peers by itself, as on a TPU pod. Those of the CPU and of GPUs never do."""
    if config.RANK.is_set() or _XLAC.device_type() in ("CPU", "CUDA", "ROCM"):
        return launched_rank(), launched_count()
    return _from_client()


def process_count() -> int:
    """Return the number of processes. On a plugin, without a launcher, this starts the client."""
    return _rank_and_count()[1]


def process_index() -> int:
    """Return this process's rank."""
    return _rank_and_count()[0]


def launched_local_rank() -> int | None:
    """Return this process's index on its host, if torchrun, SLURM or Open MPI has said it."""
    given = (variable.get() for variable in (config.LOCAL_RANK, config.SLURM_LOCAL_RANK, config.MPI_LOCAL_RANK))
    return next((rank for rank in given if rank >= 0), None)


def local_rank() -> int:
    """Return this process's index among those on its host. Without a launcher, each host has one."""
    rank = launched_rank()
    return local if launched_count() > 1 and (local := launched_local_rank()) is not None else rank


def local_process_count() -> int:
    """Return the number of processes on this host."""
    return (config.LOCAL_WORLD_SIZE.get() or launched_count()) if launched_count() > 1 else 1


def is_master_ordinal(local: bool = True) -> bool:
    """Return whether this process is the first: on its host if `local`, otherwise of all."""
    return (local_rank() if local else process_index()) == 0


def use_spmd(auto: bool = False) -> None:
    """Make `xla:0` represent all the devices of all processes, from now on. Tensors that exist are replicated."""
    if auto:
        raise NotImplementedError("use_spmd(auto=True) is not supported: mark shardings, or use xs.auto_policy")
    config.USE_SPMD.set(True)  # Child processes inherit the mode.
    is_spmd()


def is_spmd() -> bool:
    """Return whether one program is sharded over all devices."""
    if not _XLAC.settings().spmd and config.USE_SPMD.get():
        _XLAC.launch_collectives("xr.use_spmd()")
        _XLAC.change_settings(spmd=True)
    return _XLAC.settings().spmd


def world_size() -> int:
    """Return the number of replicas: of processes, or 1 under SPMD."""
    return 1 if is_spmd() else process_count()


def global_ordinal() -> int:
    """Return this replica's index among all replicas."""
    return 0 if is_spmd() else process_index()


def local_ordinal() -> int:
    """Return this replica's index among those on its host."""
    return 0 if is_spmd() else local_rank()
