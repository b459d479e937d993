"""Which platform runs the programs, and this process's place among the replicas, of which there is one."""

import os

from torch_xla import _XLAC
from torch_xla._cache import initialize_cache as initialize_cache
from torch_xla._unsupported import unsupported

__getattr__ = unsupported(__name__, SPMD="use_spmd global_runtime_device_attributes")


def device_type() -> str:
    """Return the platform's name, such as `"CPU"`, without starting the runtime."""
    return _XLAC.device_type()


def set_device_type(pjrt_device: str) -> None:
    """Choose the platform, as `PJRT_DEVICE` does. The choice is fixed once the device has been used."""
    if _XLAC.runtime_started() and pjrt_device.upper() != device_type():
        raise RuntimeError(f"set_device_type(): cannot change to {pjrt_device!r}, as {device_type()} is already in use")
    os.environ["PJRT_DEVICE"] = pjrt_device


def world_size() -> int:
    """Return the number of replicas."""
    return 1


def global_ordinal() -> int:
    """Return this replica's index among all replicas."""
    return 0


def local_ordinal() -> int:
    """Return this replica's index among those on its host."""
    return 0


def host_index() -> int:
    """Return this host's index."""
    return 0


def process_index() -> int:
    """Return this process's index."""
    return 0


def process_count() -> int:
    """Return the number of processes."""
    return 1


def addressable_runtime_device_count() -> int:
    """Return the number of devices that this process can use."""
    return _XLAC.device_count()


def global_runtime_device_count() -> int:
    """Return the number of devices in all processes."""
    return _XLAC.device_count()


def is_spmd() -> bool:
    """Return whether one program is sharded over all devices."""
    return False
