"""The platforms other than the CPU: each is a PJRT plugin, and a `DevicePlugin` that describes it."""

import functools
import importlib.util
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from torch_xla import _XLAC
from torch_xla._src import config
from torch_xla._src.runtime import world


class DevicePlugin:
    """Describes a platform. A subclass gives `library_path`; the other hooks suit a host with one device."""

    def library_path(self) -> str:
        """Return the path of the PJRT plugin's library."""
        raise NotImplementedError(f"{type(self).__name__} should define library_path()")

    def client_create_options(self) -> dict[str, object]:
        """Return the options for the PJRT client: booleans, numbers, strings and lists of integers."""
        return {}

    def host_index(self) -> int:
        """Return this host's index, for a job whose launcher gives none."""
        return 0

    def physical_chip_count(self) -> int:
        """Return how many processes `launch` starts on this host."""
        return 1

    def configure_single_process(self) -> None:
        """Prepare a process that `launch` runs alone. It is called before the client starts."""

    def configure_multiprocess(self, local_rank: int, local_world_size: int) -> None:
        """Prepare one of several processes of `launch` or torchrun. It is called before the client starts."""

    def requires_xla_coordinator(self) -> bool:
        """Return whether the clients of a job find each other through XLA's coordination service."""
        return True


class _Library(DevicePlugin):
    def __init__(self, path: str) -> None:
        self._path = path

    def library_path(self) -> str:
        return self._path


class _Packaged(DevicePlugin):
    """One of JAX's own plugins, which a pip extra installs in one of these packages."""

    def __init__(self, extra: str, *packages: str) -> None:
        self._extra, self._packages = extra, packages

    def library_path(self) -> str:
        if path := next(filter(None, map(_library_in, self._packages)), None):
            return path
        raise ValueError(
            f"PJRT_DEVICE is {self._extra.upper()!r}, but its plugin is not installed; "
            f"in Lazuli's source folder, run: pip install '.[{self._extra}]'"
        )


class _Cuda(_Packaged):
    def physical_chip_count(self) -> int:
        return config.GPU_DEVICES.get() or max(_cuda_device_count(), 1)


class _Tpu(_Packaged):
    def library_path(self) -> str:
        return config.TPU_LIBRARY.get() or super().library_path()


_NONE = DevicePlugin()
_registered: dict[str, DevicePlugin] = {}
_BUILT_IN = {"CUDA": _Cuda("cuda", "jax_plugins.xla_cuda13", "jax_plugins.xla_cuda12"), "TPU": _Tpu("tpu", "libtpu")}


def register_plugin(name: str, device_plugin: DevicePlugin) -> None:
    """Make this the plugin for `PJRT_DEVICE=name`. Call it before the device is first used."""
    if not isinstance(device_plugin, DevicePlugin):
        raise TypeError(f"register_plugin expected a DevicePlugin, but got {device_plugin!r}")
    if _XLAC.runtime_started() and name.upper() == _XLAC.device_type():
        raise RuntimeError(f"register_plugin must be called before {name} is first used")
    _registered[name.upper()] = device_plugin


def _library_in(package: str) -> str | None:
    """Return the plugin in a package's folder, without importing the package, which would import JAX."""
    try:
        spec = importlib.util.find_spec(package)
    except ModuleNotFoundError:
        return None
    folders = [] if spec is None else list(spec.submodule_search_locations or [os.path.dirname(spec.origin or "")])
    libraries = [path for folder in folders for path in Path(folder).glob("*.so") if ".cpython-" not in path.name]
    return str(max(libraries, key=lambda path: path.stat().st_size)) if libraries else None


@functools.cache
def _installed(device_type: str) -> DevicePlugin | None:
    for entry in metadata.entry_points(group="torch_xla.plugins"):
        if entry.name.upper() == device_type:
            kind = entry.load()  # It need not be a subclass.
            plugin: DevicePlugin = (
                kind if issubclass(kind, DevicePlugin) else type(kind.__name__, (kind, DevicePlugin), {})
            )()
            return plugin
    for entry in metadata.entry_points(group="jax_plugins") if device_type not in _BUILT_IN else ():
        named = device_type in (entry.name.upper(), entry.name.upper().removeprefix("XLA_").rstrip("0123456789"))
        if named and (path := _library_in(entry.module)):
            return _Library(path)
    return _BUILT_IN.get(device_type)


def default() -> DevicePlugin:
    """Return the plugin of the current platform. The CPU's, and an unknown one's, has the default hooks."""
    device_type = _XLAC.device_type()
    return _registered.get(device_type) or (device_type != "CPU" and _installed(device_type)) or _NONE


def _memory_options() -> dict[str, object]:
    preallocate = config.GPU_PREALLOCATE.get()
    return {
        "preallocate": preallocate,
        "memory_fraction": config.GPU_MEMORY_FRACTION.get() or (0.75 if preallocate else 0.95),
        "allocator": config.GPU_ALLOCATOR.get(),
        "collective_memory_size": config.GPU_COLLECTIVE_MIB.get() << 20,
    }


def gpu_options(device_type: str) -> dict[str, object]:
    """Return the options for XLA's GPU plugins: memory, and this process's rank. Processes on a host get a GPU each."""
    if device_type not in ("CUDA", "ROCM"):
        return {}
    options = _memory_options()
    if world.process_count() > 1:
        options |= {"node_id": world.process_index(), "num_nodes": world.process_count()}
        options |= {"visible_devices": [world.local_rank()]} if config.LOCAL_WORLD_SIZE.get() > 1 else {}
    return options


def extension_for(library: str) -> str:
    """Return the module that registers FFI handlers with JAX's CUDA plugin, or "" for any other library."""
    package = f"jax_{Path(library).parent.name.removeprefix('xla_')}_plugin"
    known = package.startswith("jax_cuda") and importlib.util.find_spec(package)
    return f"{package}.cuda_plugin_extension" if known else ""


def _cuda_device_count() -> int:
    """Return how many GPUs the driver shows. This needs no CUDA build of torch, and makes no context."""
    # In another process, because a child that is forked after `cuInit` cannot use CUDA.
    source = "from ctypes import *; d, n = CDLL('libcuda.so.1'), c_int(); d.cuInit(0); d.cuDeviceGetCount(byref(n))"
    asked = subprocess.run([sys.executable, "-Sc", f"{source}; print(n.value)"], capture_output=True, check=False)
    return int(asked.stdout or 0)


def library_path() -> str:
    """Return the path of the current platform's library."""
    if given := config.PLUGIN_PATH.get():
        if not os.path.isfile(given):
            raise ValueError(f"PJRT_LIBRARY_PATH should name a PJRT plugin's library, but {given!r} is not a file")
        return os.path.abspath(given)
    if default() is _NONE:
        raise ValueError(
            f"PJRT_DEVICE is {_XLAC.device_type()!r}, but no installed package has a plugin of that name; "
            "use CPU, CUDA or TPU, install the vendor's package, or set PJRT_LIBRARY_PATH"
        )
    return os.fspath(default().library_path())


@functools.cache
def configure_process() -> None:
    """Let the plugin prepare this process, once, if it is one of several."""
    if world.process_count() > 1:
        default().configure_multiprocess(world.local_rank(), world.local_process_count())


def host_index() -> int:
    """Return this host's index."""
    return (
        config.GROUP_RANK.get() if world.process_count() > 1 and config.GROUP_RANK.is_set() else default().host_index()
    )
