"""The `xla` devices that PyTorch sees in this process, their seed, and strict mode."""

import torch

from torch_xla import _XLAC
from torch_xla._src import config
from torch_xla._src.config import Undo
from torch_xla._src.runtime import world

DeviceLike = torch.device | str | int | None


def device(index: int | None = None) -> torch.device:
    """Return the xla device with this index, by default the current one. The local rank is another name for it."""
    if index is not None and not 0 <= index < device_count() and index != world.local_rank():
        raise IndexError(f"expected an xla device index below {device_count()}, but got {index}")
    return torch.device("xla", 0)


def resolve(which: DeviceLike) -> torch.device:
    """Return the xla device for a `device` argument, or raise if it names another."""
    if which is None or isinstance(which, int):
        return device(which)
    if torch.device(which).type != "xla":
        raise ValueError(f"expected an xla device, but got {which}")
    return device(torch.device(which).index)


def device_count() -> int:
    """Return the number of xla devices in this process."""
    return _XLAC.device_count()


def devices() -> list[torch.device]:
    """Return the xla devices of this process."""
    return [device(index) for index in range(device_count())]


def real_devices() -> list[str]:
    """Return the hardware behind each device, as in "CPU:0"."""
    return [f"{_XLAC.device_type()}:{index}" for index in range(device_count())]


def manual_seed(seed: int, device: DeviceLike = None) -> None:
    """Seed the xla device's default generator. `torch.manual_seed` does that too."""
    resolve(device)
    _XLAC.default_generator().manual_seed(int(seed))


def strict(enabled: bool = True) -> Undo:
    """Make an op that would fall back to the CPU an error, as `XLA_STRICT=1` does. Also a context manager."""
    return config.change(affects_compiles=False, strict=bool(enabled))
