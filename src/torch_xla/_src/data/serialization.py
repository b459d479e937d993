"""Saving with one file per storage, so that the host holds only one at a time.

`PATH` is the index: the format's version, a random name for the save, and the data with each tensor replaced by a pair
`[N, i]`. That is entry `i` of the list in `PATH.tensors/tensor_NAME_N.pt`, whose tensors share a storage. A save writes
new files, replaces the index atomically, and then deletes the old files.

Version 1 has no name, and replaces a tensor by `N` alone. `PATH.tensors/tensor_N.pt` holds that tensor.
PyTorch/XLA's format has the same files. Its index is the data alone, with a `TensorReference` for each tensor.
"""

import functools
import os
import re
from pathlib import Path
from typing import Any, BinaryIO

import torch

from torch_xla._src.data import aliases, atomic
from torch_xla._src.data.nested import ToXlaTensorArena, map_tensors
from torch_xla._src.runtime.world import is_master_ordinal, is_spmd

_VERSION_KEY = "torch_xla.serialization"
_VERSION = 2
_NAME = "[0-9a-f]{16}"
_TENSOR_FILE = re.compile(rf"tensor_({_NAME}_)?[0-9]+\.pt")


class TensorReference:
    """Stands for the tensor in `PATH.tensors/tensor_<tid>.pt`, in PyTorch/XLA's format."""

    __module__ = "torch_xla.utils.serialization"

    def __init__(self, tid: int) -> None:
        self.tid = tid


def save(data: Any, path: str | os.PathLike[str], master_only: bool = True, global_master: bool = False) -> None:
    """Write `data` to `path`, and its tensors to the folder `path.tensors`. The other arguments are `xm.save`'s.

    The previous save is replaced atomically. Tensors that share memory are stored once, and load sharing it.
    """
    data, groups = aliases.alias_groups(data)
    if master_only and not is_master_ordinal(local=not global_master):
        if is_spmd():  # The writer needs this process's shards.
            for group in groups:
                aliases.download_group(group)
        return
    folder, name = _folder(path), os.urandom(8).hex()
    folder.mkdir(exist_ok=True)
    files = [folder / f"tensor_{name}_{number}.pt" for number in range(len(groups))]
    places = {id(tensor): [number, i] for number, group in enumerate(groups) for i, tensor in enumerate(group)}

    def write(index: BinaryIO) -> list[Path]:
        try:
            outline = map_tensors(lambda tensor: torch.tensor(places[id(tensor)], device="cpu"), data)
            torch.save({_VERSION_KEY: _VERSION, "name": name, "data": outline}, index)
            for file, group in zip(files, groups, strict=True):
                with file.open("xb") as stream:
                    torch.save(aliases.download_group(group, read_only=True), stream)
                    stream.flush()
                    os.fsync(stream.fileno())
            atomic.flush(folder)
        except BaseException:
            for file in files:
                file.unlink(missing_ok=True)
            raise
        return files

    atomic.replace_index(Path(path), write, lambda: [f for f in folder.iterdir() if _TENSOR_FILE.fullmatch(f.name)])


def load(path: str | os.PathLike[str]) -> Any:
    """Read what `save` or PyTorch/XLA's wrote, onto the CPU. Only what `torch.load(weights_only=True)` allows loads."""
    with torch.serialization.safe_globals([TensorReference]):
        index = torch.load(path, weights_only=True)
    version = index.get(_VERSION_KEY) if isinstance(index, dict) else None
    if version is None and not _folder(path).is_dir():
        raise ValueError(f"load(): {path} was not written by torch_xla.utils.serialization.save; try torch.load")
    if version not in (None, 1, _VERSION):
        raise ValueError(f"load(): {path} has format version {version}, and this release reads 1 to {_VERSION}")

    @functools.cache
    def read(stem: str) -> Any:
        return torch.load(_folder(path) / f"tensor_{stem}.pt", weights_only=True)

    if version is None:
        arena = ToXlaTensorArena(
            lambda references: [read(str(int(each.tid))) for each in references],
            lambda value: isinstance(value, TensorReference),
        )
        return arena.transform(index)
    if version == 1:
        return map_tensors(lambda number: read(str(int(number))), index["data"])
    name = index.get("name")
    if not isinstance(name, str) or not re.fullmatch(_NAME, name):
        raise ValueError(f"load(): expected the name of a save in {path}, of format version {version}, got {name!r}")
    return map_tensors(lambda place: read(f"{name}_{int(place[0])}")[int(place[1])], index["data"])


def _folder(path: str | os.PathLike[str]) -> Path:
    return Path(f"{os.fspath(path)}.tensors")
