"""Finds the `DevicePlugin` of the current platform, and calls its hooks."""

import functools
import os
from importlib import metadata

import torch

from torch_xla import _XLAC
from torch_xla._src import config
from torch_xla._src.runtime import world
from torch_xla._src.runtime.device_plugin import BUILT_IN, DevicePlugin, Library, cuda_device_count, library_in

_NONE = DevicePlugin()
_registered: dict[str, DevicePlugin] = {}


def register_plugin(name: str, device_plugin: DevicePlugin) -> None:
    """Make this the plugin for `PJRT_DEVICE=name`. Call it before the device is first used."""
    if not isinstance(device_plugin, DevicePlugin):
        raise TypeError(f"register_plugin expected a DevicePlugin, but got {device_plugin!r}")
    if _XLAC.runtime_started() and name.upper() == _XLAC.device_type():
        raise RuntimeError(f"register_plugin must be called before {name} is first used")
    _registered[name.upper()] = device_plugin


@functools.cache
def _installed(device_type: str) -> DevicePlugin | None:
    for entry in metadata.entry_points(group="torch_xla.plugins"):
        if entry.name.upper() == device_type:
            kind = entry.load()  # It need not be a subclass.
            plugin: DevicePlugin = (
                kind if issubclass(kind, DevicePlugin) else type(kind.__name__, (kind, DevicePlugin), {})
            )()
            return plugin
    for entry in metadata.entry_points(group="jax_plugins") if device_type not in BUILT_IN else ():
        named = device_type in (entry.name.upper(), entry.name.upper().removeprefix("XLA_").rstrip("0123456789"))
        if named and (path := library_in(entry.module)):
            return Library(path)
    return BUILT_IN.get(device_type)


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


def _own_gpu(device_type: str) -> dict[str, object]:
    """Without this option a client opens every GPU, and each process would use the first."""
    shares_host = config.LOCAL_WORLD_SIZE.get() > 1
    if not shares_host and (world.is_spmd() or world.launched_local_rank() is None):
        return {}
    rank, count = world.local_rank(), cuda_device_count() if device_type == "CUDA" else 0
    if count == 1:  # The launcher shows each process its own.
        return {}
    if 0 < count <= rank:
        raise ValueError(f"each process on a host needs a GPU, but the local rank is {rank} and {count} are visible")
    return {"visible_devices": [rank]}


def gpu_options(device_type: str) -> dict[str, object]:
    """Return the options for XLA's GPU plugins: memory, and this process's rank. Processes on a host get a GPU each."""
    if device_type not in ("CUDA", "ROCM"):
        return {}
    options = _memory_options()
    if world.process_count() > 1:
        options |= {"node_id": world.process_index(), "num_nodes": world.process_count()} | _own_gpu(device_type)
    return options


def aten_device() -> str:
    """Return what `XLA_ATEN_DEVICE` or else the plugin says."""
    name = config.ATEN_DEVICE.get() if config.ATEN_DEVICE.is_set() else default().aten_device() or "none"
    try:
        return name if name in ("auto", "none") else str(torch.device(name))
    except (RuntimeError, TypeError):
        raise ValueError(
            f"aten_device() should return a PyTorch device, 'auto' or None, but returned {name!r}"
        ) from None


def library_path() -> str:
    """Return the path of the current platform's library."""
    if given := config.PLUGIN_PATH.get():
        if not os.path.isfile(given):
            raise ValueError(f"PJRT_LIBRARY_PATH should name a PJRT plugin's library, but {given!r} is not a file")
        return os.path.abspath(given)
    if default() is _NONE:
        raise ValueError(
            f"PJRT_DEVICE is {_XLAC.device_type()!r}, but no installed package has a plugin of that name; "
            "use CPU, CUDA, TPU or NEURON, install the vendor's package, or set PJRT_LIBRARY_PATH"
        )
    return os.fspath(default().library_path())


@functools.cache
def configure_process() -> None:
    """Let the plugin prepare this process, once, if it is one of several."""
    if world.launched_count() > 1:
        default().configure_multiprocess(world.local_rank(), world.local_process_count())


def host_index() -> int:
    """Return this host's index."""
    if world.launched_count() == 1 and world.process_count() > 1:
        return world.process_index()
    return (
        config.GROUP_RANK.get() if world.process_count() > 1 and config.GROUP_RANK.is_set() else default().host_index()
    )
