"""Loaders that move batches to the device and end a step between them.

They need no threads: `sync()` returns at once, so the next batch is read while the step runs.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

import torch_xla
from torch_xla._src.data.nested import to_device


class ParallelLoader:
    """One pass over `cpu_loader`. The arguments that size queues and threads have no effect.

    `input_sharding` is a `ShardingSpec`, or for batches that are mappings a dict of them by key.
    """

    def __init__(
        self,
        cpu_loader: Iterable[Any],
        devices: Sequence[torch.device | str],
        batchdim: int = 0,
        batches_per_execution: int = 1,
        loader_prefetch_size: int = 16,
        device_prefetch_size: int = 8,
        host_to_device_transfer_threads: int = 1,
        input_sharding: object = None,
    ) -> None:
        if len(devices) != 1:
            raise NotImplementedError(f"ParallelLoader(): a process has one xla device, got {len(devices)}")
        if batches_per_execution < 1:
            raise ValueError(f"ParallelLoader(): batches_per_execution must be positive, got {batches_per_execution}")
        self.batches_per_execution = batches_per_execution
        self._loader, self._source = cpu_loader, iter(cpu_loader)
        self._device, self._sharding = torch.device(devices[0]), input_sharding

    def per_device_loader(self, device: torch.device | str) -> "PerDeviceLoader":
        """Return an iterator over the batches on `device`."""
        return PerDeviceLoader(self, device)

    def close(self) -> None:
        """End the pass early."""
        self._source = iter(())


class MpDeviceLoader:
    """Wraps `loader` so that each pass yields batches on `device`. `kwargs` are those of `ParallelLoader`."""

    def __init__(self, loader: Any, device: torch.device | str, **kwargs: Any) -> None:
        # accelerate and transformers use these attributes by name.
        self._loader = loader
        self._device = device
        self._parallel_loader_kwargs = kwargs

    def __iter__(self) -> Iterator[Any]:
        loader = ParallelLoader(self._loader, [self._device], **self._parallel_loader_kwargs)
        return loader.per_device_loader(self._device)

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        # accelerate expects a DataLoader's `dataset`, for one.
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._loader, name)


class PerDeviceLoader(Iterator[Any]):
    """The batches of `loader` on `device`. It syncs between batches and at the end."""

    def __init__(self, loader: ParallelLoader, device: torch.device | str) -> None:
        asked, own = torch.device(device), loader._device
        if (asked.type, asked.index or 0) != (own.type, own.index or 0):
            raise ValueError(f"per_device_loader(): this loader serves {own}, not {device}")
        self._parent: Any = loader
        self._served = 0

    def __len__(self) -> int:
        return len(self._parent._loader)

    def __next__(self) -> Any:
        if self._served % self._parent.batches_per_execution == 0:
            torch_xla.sync()
        try:
            batch = next(self._parent._source)
        except StopIteration:
            torch_xla.sync()
            raise
        self._served += 1
        return to_device(batch, self._parent._device, self._parent._sharding)
