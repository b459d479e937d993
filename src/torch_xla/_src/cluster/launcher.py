"""Starts a process for each replica."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_xla import _XLAC
from torch_xla._src import config
from torch_xla._src.cluster import kv_store, replica_ops
from torch_xla._src.runtime import plugins, world


def replicas_to_start() -> int:
    """Return how many processes `launch` starts: one for each of the host's devices, or 1 inside a job or SPMD."""
    if world.launched_count() > 1 or world.is_spmd():
        return 1
    return config.CPU_DEVICES.get() if _XLAC.device_type() == "CPU" else plugins.default().physical_chip_count()


def _run_replica(
    index: int, count: int, master: tuple[str, int], threads: int, fn: Callable[..., object], *args: Any
) -> None:
    config.MASTER_ADDR.set(master[0])
    config.MASTER_PORT.set(master[1])
    config.CPU_DEVICES.set(1)
    for rank, size in ((config.RANK, config.WORLD_SIZE), (config.LOCAL_RANK, config.LOCAL_WORLD_SIZE)):
        rank.set(index)
        size.set(count)
    torch.set_num_threads(threads)
    plugins.configure_process()
    fn(index, *args)
    if _XLAC.runtime_started():
        replica_ops.finish()


def start(
    fn: Callable[..., object],
    args: Sequence[Any],
    count: int,
    start_method: str,
    join: bool = True,
    daemon: bool = False,
) -> object:
    """Call `fn(index, *args)` in `count` new processes with a device each, or for a count of 1 in this one."""
    if count == 1:
        if world.launched_count() == 1 and not _XLAC.runtime_started():
            plugins.default().configure_single_process()
        fn(world.global_ordinal(), *args)
        return None
    if start_method == "fork" and _XLAC.runtime_started():
        raise RuntimeError("cannot fork replicas after the xla device has been used; use start_method='spawn'")
    with kv_store.listen(config.MASTER_ADDR.get()) as probe:
        master = config.MASTER_ADDR.get(), config.MASTER_PORT.get() or probe.getsockname()[1]
    threads = torch.get_num_threads() // (1 if config.OMP_THREADS.is_set() else count)
    return torch.multiprocessing.start_processes(  # type: ignore[attr-defined, no-untyped-call]
        _run_replica, (count, master, max(threads, 1), fn, *args), count, join, daemon, start_method
    )


def launch(
    fn: Callable[..., object], args: Sequence[Any] = (), start_method: str = "spawn", debug_single_process: bool = False
) -> None:
    """Call `fn(index, *args)` in a process for each device, and wait for them. If one fails, the others are ended.

    It calls `fn` in this process with one device, under SPMD, and under `torchrun`, where `index` is the local rank.
    """
    if config.TORCHRUN_ID.is_set():
        plugins.configure_process()
        fn(world.local_rank(), *args)
    else:
        start(fn, args, 1 if debug_single_process else replicas_to_start(), start_method)
