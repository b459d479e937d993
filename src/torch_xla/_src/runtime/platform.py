"""The platform that runs the programs: its kind, its physical devices, and its disk cache."""

import os

from torch_xla import _XLAC
from torch_xla._src import config
from torch_xla._src.runtime import world


def device_type() -> str:
    """Return the platform's name, such as `"CPU"`, without starting the runtime."""
    return _XLAC.device_type()


def set_device_type(pjrt_device: str) -> None:
    """Choose the platform, as `PJRT_DEVICE` does. The choice is fixed once the device has been used."""
    if _XLAC.runtime_started() and pjrt_device.upper() != device_type():
        raise RuntimeError(f"set_device_type(): cannot change to {pjrt_device!r}, as {device_type()} is already in use")
    config.PLATFORM.set(pjrt_device)


def _is_known_without_starting() -> bool:
    return device_type() == "CPU" and world.process_count() == 1 and not _XLAC.runtime_started()


def addressable_runtime_device_count() -> int:
    """Return the number of physical devices that this process can use."""
    return config.CPU_DEVICES.get() if _is_known_without_starting() else len(_XLAC.local_devices())


def global_runtime_device_count() -> int:
    """Return the number of physical devices in all processes."""
    return config.CPU_DEVICES.get() if _is_known_without_starting() else len(_XLAC.device_processes())


def global_runtime_device_attributes() -> list[dict[str, object]]:
    """Return each physical device's `name` and `process_index`, in the order in which meshes number them."""
    processes = enumerate(_XLAC.device_processes())
    return [{"name": f"{device_type()}:{device}", "process_index": process} for device, process in processes]


def get_num_cached_compilation_graph() -> int:
    """Return the number of compiled programs that this process holds in memory."""
    return _XLAC.programs_cached()


def initialize_cache(path: str | os.PathLike[str], readonly: bool = False) -> None:
    """Keep compiled programs in the folder `path`, for this process and those that it starts.

    Call it before the first graph is compiled. With `readonly`, programs are loaded and none is stored.
    """
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise TypeError(f"initialize_cache expected the path of a folder, but got {path!r}")
    if os.path.exists(path) and not os.path.isdir(path):
        raise NotADirectoryError(f"initialize_cache expected the path of a folder, but {os.fspath(path)} is a file")
    if _XLAC.programs_made():
        raise RuntimeError("initialize_cache must be called before the first graph is compiled")
    config.DISK_CACHE_PATH.set(os.path.abspath(os.path.expanduser(path)))
    config.DISK_CACHE_READ_ONLY.set(bool(readonly))
    config.apply_cache_settings()
