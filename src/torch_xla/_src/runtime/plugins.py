"""Finds the PJRT plugin for a device type other than the CPU."""

import importlib.util
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from torch_xla._src import config
from torch_xla._src.runtime import world

Plugin = tuple[str, dict[str, object]]

# For each of JAX's own plugins: the pip extra that installs it, and the packages that may hold its library.
_KNOWN = {"CUDA": ("cuda", ["jax_plugins.xla_cuda13", "jax_plugins.xla_cuda12"]), "TPU": ("tpu", ["libtpu"])}


def _library_in(package: str) -> str | None:
    """Return the plugin in a package's folder, without importing the package, which would import JAX."""
    try:
        spec = importlib.util.find_spec(package)
    except ModuleNotFoundError:
        return None
    folders = [] if spec is None else list(spec.submodule_search_locations or [os.path.dirname(spec.origin or "")])
    libraries = [path for folder in folders for path in Path(folder).glob("*.so") if ".cpython-" not in path.name]
    return str(max(libraries, key=lambda path: path.stat().st_size)) if libraries else None


def _from_entry_points(device_type: str) -> Plugin | None:
    for entry in metadata.entry_points(group="torch_xla.plugins"):
        if entry.name.upper() == device_type:
            plugin = entry.load()()
            options: dict[str, object] | None = getattr(plugin, "client_create_options", dict)()
            return os.fspath(plugin.library_path()), dict(options or {})
    for entry in metadata.entry_points(group="jax_plugins"):
        named = device_type in (entry.name.upper(), entry.name.upper().removeprefix("XLA_").rstrip("0123456789"))
        if named and (path := _library_in(entry.module)):
            return path, {}
    return None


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


def cuda_device_count() -> int:
    """Return how many GPUs the driver shows. This needs no CUDA build of torch, and makes no context."""
    # In another process, because a child that is forked after `cuInit` cannot use CUDA.
    source = "from ctypes import *; d, n = CDLL('libcuda.so.1'), c_int(); d.cuInit(0); d.cuDeviceGetCount(byref(n))"
    asked = subprocess.run([sys.executable, "-Sc", f"{source}; print(n.value)"], capture_output=True, check=False)
    return int(asked.stdout or 0)


def find(device_type: str) -> Plugin:
    """Return the path of the plugin's library, and the options for its client."""
    if given := config.PLUGIN_PATH.get():
        if not os.path.isfile(given):
            raise ValueError(f"PJRT_LIBRARY_PATH should name a PJRT plugin's library, but {given!r} is not a file")
        return os.path.abspath(given), {}
    if plugin := _from_entry_points(device_type):
        return plugin
    if device_type not in _KNOWN:
        raise ValueError(
            f"PJRT_DEVICE is {device_type!r}, but no installed package has a plugin of that name; "
            "use CPU, CUDA or TPU, install the vendor's package, or set PJRT_LIBRARY_PATH"
        )
    extra, packages = _KNOWN[device_type]
    if path := next(filter(None, map(_library_in, packages)), None):
        return path, {}
    raise ValueError(
        f"PJRT_DEVICE is {device_type!r}, but its plugin is not installed; "
        f"in Lazuli's source folder, run: pip install '.[{extra}]'"
    )
