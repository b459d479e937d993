"""Devices, steps, saving and collectives under the names that programs written for PyTorch/XLA use."""

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import torch
from torch.types import FileLike

import torch_xla
from torch_xla import _XLAC, runtime
from torch_xla._src.cluster import collectives as _collectives
from torch_xla._src.cluster.collectives import *  # noqa: F403
from torch_xla._src.cluster.collectives import _fetch_gradients as _fetch_gradients
from torch_xla._src.cluster.collectives import reduce_gradients
from torch_xla._src.cluster.replica_ops import Groups
from torch_xla._src.composites.xla_ops import XLA_LIB as XLA_LIB
from torch_xla._src.data import aliases, atomic
from torch_xla._src.data.nested import ToXlaTensorArena as ToXlaTensorArena
from torch_xla._src.data.nested import materialize, to_device
from torch_xla._src.runtime.devices import DeviceLike, resolve
from torch_xla._src.runtime.step import add_step_closure as add_step_closure
from torch_xla._src.runtime.step import optimization_barrier_ as optimization_barrier_
from torch_xla._src.runtime.world import is_master_ordinal as is_master_ordinal
from torch_xla._src.util import publish as _publish

_Device = torch.device | str


def get_ordinal(defval: int = 0) -> int:
    """Return `runtime.global_ordinal()`."""
    return runtime.global_ordinal()


def xrt_world_size(defval: int = 1) -> int:
    """Return `runtime.world_size()`."""
    return runtime.world_size()


def is_xla_tensor(tensor: torch.Tensor) -> bool:
    """Return whether the tensor is on the xla device."""
    return tensor.device.type == "xla"


def xla_real_devices(devices: Sequence[_Device] | None = None) -> list[str]:
    """Return the hardware behind these devices, by default all, as in "CPU:0"."""
    return [torch_xla.real_devices()[resolve(device).index] for device in devices or torch_xla.devices()]


def xla_device(n: int | None = None, devkind: str | None = None) -> torch.device:
    """Return device `n`, by default the current one."""
    if devkind is not None and devkind.upper() != runtime.device_type():
        raise RuntimeError(f"xla_device(): there is no {devkind} device; the platform is {runtime.device_type()}")
    return torch_xla.device(n)


def get_xla_supported_devices(max_devices: int | None = None) -> list[str]:
    """Return the devices' names: `["xla:0", ...]`."""
    return [str(device) for device in torch_xla.devices()][: max_devices or None]


def xla_device_hw(device: _Device) -> str:
    """Return the kind of hardware behind `device`, such as `"CPU"`."""
    resolve(device)
    return runtime.device_type()


def set_replication(device: _Device, devices: Sequence[_Device] | None) -> None:
    """Do nothing but check `device`: each process is one replica, whatever `devices` says."""
    resolve(device)


def get_memory_info(device: DeviceLike = None) -> dict[str, int]:
    """Return one device's memory: `bytes_used`, `peak_bytes_used`, `bytes_limit`, `kb_free` and `kb_total`."""
    resolve(device)
    used, peak, limit = _XLAC.memory_info()
    return {
        "bytes_used": used,
        "peak_bytes_used": peak,
        "bytes_limit": limit,
        "kb_free": (limit - used) // 1024,
        "kb_total": limit // 1024,
    }


def mark_step(wait: bool = False, reset_scope: bool = True) -> None:
    """Launch all pending work, as `torch_xla.sync` does."""
    torch_xla.sync(wait, reset_scope)


def wait_device_ops(devices: Sequence[_Device] = ()) -> None:
    """Wait for the work that has been launched, on all devices. Pending work stays pending."""
    _XLAC.wait()


def unlazy(tensors: Iterable[torch.Tensor]) -> None:
    """Compute `tensors` now."""
    _XLAC.materialize(list(tensors))


def optimizer_step(
    optimizer: torch.optim.Optimizer,
    barrier: bool = False,
    optimizer_args: Mapping[str, Any] | None = None,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Any:
    """Average the gradients over the replicas, return `optimizer.step(**optimizer_args)`, and sync if `barrier`."""
    reduce_gradients(optimizer, groups, pin_layout)
    loss = optimizer.step(**(optimizer_args or {}))
    if barrier:
        torch_xla.sync()
    return loss


def get_rng_state(device: DeviceLike = None) -> int:
    """Return the state of the device's random numbers, as an integer that fits int64."""
    resolve(device)
    return _XLAC.get_rng_state()


def set_rng_state(seed: int, device: DeviceLike = None) -> None:
    """Seed the device's random numbers. A value from `get_rng_state` replays the draws that followed it."""
    resolve(device)
    torch_xla.manual_seed(seed)


def _listed_or_all(tensors: Iterable[torch.Tensor] | None) -> list[torch.Tensor] | None:
    return None if tensors is None else list(tensors) or None


def get_stablehlo(tensors: Iterable[torch.Tensor] | None = None) -> str:
    """Return the pending work behind `tensors`, by default all of it, as StableHLO text."""
    return _XLAC.stablehlo_text(_listed_or_all(tensors))


def get_stablehlo_bytecode(tensors: Iterable[torch.Tensor] | None = None) -> bytes:
    """Return the pending work behind `tensors`, by default all of it, as StableHLO bytecode."""
    return _XLAC.stablehlo_bytecode(_listed_or_all(tensors))


def save(data: Any, file_or_path: FileLike, master_only: bool = True, global_master: bool = False) -> None:
    """Save `data` with `torch.save`, as CPU tensors, so that it loads without this backend.

    All processes call it. With `master_only`, the first on each host writes, or with `global_master` the first of all.
    A file at the path is replaced atomically. Tensors that share memory are stored once, and load sharing it.
    """
    data = aliases.download(data, read_only=True)
    if master_only and not is_master_ordinal(local=not global_master):
        return
    path = Path(file_or_path).resolve() if isinstance(file_or_path, str | os.PathLike) else None
    if path is not None and atomic.can_replace(path):
        with atomic.replacing(path, durable=path.exists()) as file:  # A new file puts no old one at risk.
            torch.save(data, file)
        atomic.remove_abandoned(path.parent)
    else:
        torch.save(data, file_or_path)


def send_cpu_data_to_device(datas: Any, device: _Device, input_sharding: object = None) -> Any:
    """Copy the CPU tensors in `datas` to `device`. A bare tensor comes back in a list.

    `input_sharding` is a `ShardingSpec`, or for a mapping a dict of them by key.
    """
    return to_device([datas] if isinstance(datas, torch.Tensor) else datas, device, input_sharding)


get_local_ordinal = runtime.local_ordinal


def master_print(*args: object, fd: TextIO | None = None, local: bool = False, flush: bool = False) -> None:
    """Print in the first process, to `fd` or standard output."""
    if is_master_ordinal(local):
        print(*args, file=fd, flush=flush)


class RateTracker:
    """Measures items per second. `smooth_factor` is the weight of the past in `rate`."""

    def __init__(self, smooth_factor: float | None = None) -> None:
        self._smooth_factor = 0.4 if smooth_factor is None else smooth_factor
        self._start = self._last = time.perf_counter()
        self._total = self._recent = 0.0
        self._rate: float | None = None

    def add(self, count: float) -> None:
        """Count more items."""
        self._total += count
        self._recent += count

    def rate(self) -> float:
        """Return the smoothed rate, updated with the items added since the last call."""
        if self._recent:
            now = time.perf_counter()
            latest = self._recent / (now - self._last)
            past = latest if self._rate is None else self._rate
            self._rate = self._smooth_factor * past + (1 - self._smooth_factor) * latest
            self._last, self._recent = now, 0.0
        return self._rate or 0.0

    def global_rate(self) -> float:
        """Return the rate since the tracker was made."""
        return self._total / (time.perf_counter() - self._start)


# accelerate, transformers and Lightning call this, and `_fetch_gradients`, by name.
def _maybe_convert_to_cpu(data: Any, convert: bool = True) -> Any:
    if convert:
        return aliases.download(data)
    materialize(data)
    return data


_publish(__name__, _collectives, ToXlaTensorArena, add_step_closure, optimization_barrier_, is_master_ordinal)
