"""`torch.xla`: the part of `torch.cuda`'s interface that PyTorch and libraries expect of any device."""

import contextlib
import functools
from types import SimpleNamespace
from typing import Any

import torch

from torch_xla import _XLAC
from torch_xla._src.runtime import devices
from torch_xla._src.runtime.devices import DeviceLike
from torch_xla._src.runtime.devices import device_count as device_count
from torch_xla._src.runtime.devices import manual_seed as manual_seed
from torch_xla._src.runtime.step import sync

_initialized = True  # `torch.utils.checkpoint` saves the device's random state only if this is true.
_is_in_bad_fork = _XLAC.in_bad_fork
manual_seed_all = manual_seed
amp = SimpleNamespace(
    autocast=lambda enabled=True, dtype=None, cache_enabled=True: torch.autocast("xla", dtype, enabled, cache_enabled),
    GradScaler=functools.partial(torch.amp.GradScaler, "xla"),
    custom_fwd=functools.partial(torch.amp.custom_fwd, device_type="xla"),
    custom_bwd=functools.partial(torch.amp.custom_bwd, device_type="xla"),
)


class Event(torch.Event):
    """Querying or waiting for one launches the pending work. With `enable_timing`, recording it waits for that."""

    def __new__(cls, enable_timing: bool = False, blocking: bool = False) -> Any:
        return torch.Event("xla", enable_timing=enable_timing, blocking=blocking)  # Its methods refuse a subclass.


class Stream(torch.Stream):
    """The device has one stream, on which work runs in order. Each `Stream` is that one."""

    def __new__(cls, device: DeviceLike = None, priority: int = 0) -> "Stream":
        return super().__new__(cls, devices.resolve(device), priority=priority)

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        pass


def current_stream(device: DeviceLike = None) -> Stream:
    """Return the device's stream."""
    return Stream(device)


default_stream = current_stream


def set_stream(stream: torch.Stream | None) -> None:
    """Make `stream` the current one."""
    if stream is not None:
        set_device(stream.device)


def stream(stream: torch.Stream | None) -> contextlib.AbstractContextManager[None]:
    """Make `stream` the current one inside a `with` block."""
    set_stream(stream)
    return contextlib.nullcontext()


def is_available() -> bool:
    """Return True: the CPU platform is always there."""
    return True


is_initialized = is_bf16_supported = is_available


def current_device() -> int:
    """Return the index of the current device."""
    return devices.device().index


def set_device(device: DeviceLike) -> None:
    """Make `device` the current one."""
    devices.resolve(device)


def device(device: DeviceLike) -> contextlib.AbstractContextManager[None]:
    """Make `device` the current one inside a `with` block. As for CUDA, a negative index changes nothing."""
    if not (isinstance(device, int) and device < 0):
        set_device(device)
    return contextlib.nullcontext()


def get_device_name(device: DeviceLike = None) -> str:
    """Return the hardware behind the device, as in "CPU:0"."""
    return devices.real_devices()[devices.resolve(device).index]


def get_device_properties(device: DeviceLike = None) -> SimpleNamespace:
    """Return the device's `name` and `total_memory`."""
    return SimpleNamespace(name=get_device_name(device), total_memory=_XLAC.memory_info()[2])


def synchronize(device: DeviceLike = None) -> None:
    """Run all pending work, and wait for it."""
    set_device(device)
    sync(wait=True)


def get_amp_supported_dtype() -> list[torch.dtype]:
    """Return the dtypes that autocast can lower to."""
    return [torch.bfloat16, torch.float16]


def initial_seed() -> int:
    """Return the default generator's seed."""
    return _XLAC.default_generator().initial_seed()


def seed() -> None:
    """Seed the default generator from the system's entropy."""
    _XLAC.default_generator().seed()


seed_all = seed


def get_rng_state(device: DeviceLike = None) -> torch.Tensor:
    """Return the default generator's state, as bytes on the CPU."""
    set_device(device)
    return _XLAC.default_generator().get_state()


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = None) -> None:
    """Restore a state from `get_rng_state`."""
    set_device(device)
    _XLAC.default_generator().set_state(new_state.cpu())


def get_rng_state_all() -> list[torch.Tensor]:
    """Return the state of each device's default generator."""
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: list[torch.Tensor]) -> None:
    """Restore states from `get_rng_state_all`."""
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def memory_allocated(device: DeviceLike = None) -> int:
    """Return the bytes that computed tensors hold."""
    set_device(device)
    return _XLAC.memory_info()[0]


def max_memory_allocated(device: DeviceLike = None) -> int:
    """Return the most bytes that computed tensors have held at once."""
    set_device(device)
    return _XLAC.memory_info()[1]


memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated


def memory_stats(device: DeviceLike = None) -> dict[str, int]:
    """Return the bytes in use and their peak, under CUDA's names."""
    numbers = {"current": memory_allocated(device), "peak": max_memory_allocated(device)}
    kinds = ("active", "allocated", "reserved")
    return {f"{kind}_bytes.all.{name}": number for kind in kinds for name, number in numbers.items()}


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    """Start the peak anew from the bytes in use."""
    set_device(device)
    _XLAC.reset_peak_memory()


reset_max_memory_allocated = reset_peak_memory_stats


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    """Return the device's free and total bytes."""
    set_device(device)
    return _XLAC.available_memory(), _XLAC.memory_info()[2]


def empty_cache() -> None:
    """Wait for the running graph, and return the allocator's cached memory to the system."""
    _XLAC.empty_cache()
