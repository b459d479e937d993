"""This process's rank and the size of its job, from the launcher's variables. Nothing here opens a connection.

A process's *rank* is its index. A *replica* is a copy of the program: one for each process, or under SPMD one in all.
"""

from torch_xla import _XLAC
from torch_xla._src import config


def process_count() -> int:
    """Return the number of processes."""
    return config.WORLD_SIZE.get() if config.RANK.is_set() else 1


def process_index() -> int:
    """Return this process's rank."""
    count = process_count()
    rank = config.RANK.get() if count > 1 else 0
    if rank >= count:
        raise ValueError(f"the environment variable RANK should be below WORLD_SIZE, {count}, but is {rank}")
    return rank


def local_rank() -> int:
    """Return this process's index among those on its host."""
    rank = process_index()
    return local if process_count() > 1 and (local := config.LOCAL_RANK.get()) >= 0 else rank


def local_process_count() -> int:
    """Return the number of processes on this host."""
    return (config.LOCAL_WORLD_SIZE.get() or process_count()) if process_count() > 1 else 1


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
