"""Saving with one file per tensor, so that the host holds only one tensor at a time.

`PATH` holds the format's version and the data, with each tensor replaced by its number.
Tensor `N` is in `PATH.tensors/tensor_N.pt`.
"""

import itertools
import os
from pathlib import Path
from typing import Any

import torch

from torch_xla._nested import map_tensors, materialize, to_cpu
from torch_xla.core.xla_model import is_master_ordinal
from torch_xla.runtime import is_spmd

_VERSION_KEY = "torch_xla.serialization"
_VERSION = 1


def save(data: Any, path: str | os.PathLike[str], master_only: bool = True, global_master: bool = False) -> None:
    """Write `data` to `path`, and its tensors to the folder `path.tensors`. The other arguments are `xm.save`'s."""
    materialize(data)
    if master_only and not is_master_ordinal(local=not global_master):
        if is_spmd():  # The writer needs this process's shards.
            map_tensors(lambda tensor: to_cpu(tensor).new_empty(0), data)
        return
    folder = _folder(path)
    folder.mkdir(exist_ok=True)
    # The index goes first and comes back last, so an interrupted save cannot be loaded as a mix of two.
    for stale in [Path(path), *folder.glob("tensor_*.pt")]:
        stale.unlink(missing_ok=True)
    numbers = itertools.count()

    def write(tensor: torch.Tensor) -> torch.Tensor:
        number = next(numbers)
        torch.save(to_cpu(tensor), folder / f"tensor_{number}.pt")
        return torch.tensor(number, device="cpu")

    torch.save({_VERSION_KEY: _VERSION, "data": map_tensors(write, data)}, path)


def load(path: str | os.PathLike[str]) -> Any:
    """Read what `save` wrote, with its tensors on the CPU. Only what `torch.load(weights_only=True)` allows loads."""
    index = torch.load(path, weights_only=True)
    version = index.get(_VERSION_KEY) if isinstance(index, dict) else None
    if version is None:
        raise ValueError(f"load(): {path} was not written by torch_xla.utils.serialization.save; try torch.load")
    if version != _VERSION:
        raise ValueError(f"load(): {path} has format version {version}, and this release reads version {_VERSION}")
    folder = _folder(path)
    return map_tensors(lambda n: torch.load(folder / f"tensor_{int(n)}.pt", weights_only=True), index["data"])


def _folder(path: str | os.PathLike[str]) -> Path:
    return Path(f"{os.fspath(path)}.tensors")
