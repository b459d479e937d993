"""Which platform runs the programs, and this process's place among the replicas and devices."""

import os

from torch_xla import _XLAC, _world
from torch_xla._cache import initialize_cache as initialize_cache


def device_type() -> str:
    """Return the platform's name, such as `"CPU"`, without starting the runtime."""
    return _XLAC.device_type()


def set_device_type(pjrt_device: str) -> None:
    """Choose the platform, as `PJRT_DEVICE` does. The choice is fixed once the device has been used."""
    if _XLAC.runtime_started() and pjrt_device.upper() != device_type():
        raise RuntimeError(f"set_device_type(): cannot change to {pjrt_device!r}, as {device_type()} is already in use")
    os.environ["PJRT_DEVICE"] = pjrt_device


def world_size() -> int:
    """Return the number of replicas: of processes, or 1 under SPMD."""
    return _world.replicas()


def global_ordinal() -> int:
    """Return this replica's index among all replicas."""
    return _world.replica()


def local_ordinal() -> int:
    """Return this replica's index among those on its host."""
    return 0 if is_spmd() else _world.local_rank()


def host_index() -> int:
    """Return this host's index."""
    return _world.host_index()


def process_index() -> int:
    """Return this process's index."""
    return _world.rank()


def process_count() -> int:
    """Return the number of processes."""
    return _world.size()


def _is_known_without_starting() -> bool:
    return device_type() == "CPU" and _world.size() == 1 and not _XLAC.runtime_started()


def addressable_runtime_device_count() -> int:
    """Return the number of physical devices that this process can use."""
    return _world.cpu_devices() if _is_known_without_starting() else len(_XLAC.local_devices())


def global_runtime_device_count() -> int:
    """Return the number of physical devices in all processes."""
    return _world.cpu_devices() if _is_known_without_starting() else len(_XLAC.device_processes())


def global_runtime_device_attributes() -> list[dict[str, object]]:
    """Return each physical device's `name` and `process_index`, in the order in which meshes number them."""
    processes = enumerate(_XLAC.device_processes())
    return [{"name": f"{device_type()}:{device}", "process_index": process} for device, process in processes]


def use_spmd(auto: bool = False) -> None:
    """Make `xla:0` stand for all the devices of all processes, from now on. Tensors that exist are replicated."""
    if auto:
        raise NotImplementedError("use_spmd(auto=True) is not supported: mark shardings, or use xs.auto_policy")
    os.environ["XLA_USE_SPMD"] = "1"
    is_spmd()


def is_spmd() -> bool:
    """Return whether one program is sharded over all devices."""
    return _world.is_spmd()
