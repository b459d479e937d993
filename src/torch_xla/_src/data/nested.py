"""Maps over the tensors in batches and checkpoints, whose containers are often not registered as pytrees."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from torch_xla import _XLAC


def map_tensors(fn: Callable[[torch.Tensor], torch.Tensor], data: Any) -> Any:
    """Copy `data` with `fn` applied to its tensors. A tensor that occurs twice is converted once and stays shared."""
    converted: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in converted:
            converted[id(tensor)] = (tensor, fn(tensor))  # Holding the tensor keeps its id from being reused.
        return converted[id(tensor)][1]

    return _visit(convert, data)


def materialize(data: Any) -> None:
    """Compute the `xla` tensors in `data`, all in one program."""
    tensors: list[torch.Tensor] = []

    def collect(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device.type == "xla":
            tensors.append(tensor)
        return tensor

    _visit(collect, data)
    if tensors:
        _XLAC.materialize(tensors)


def to_device(data: Any, device: torch.device | str, sharding: Any = None) -> Any:
    """Copy `data` with its tensors on `device`, sharded by a `ShardingSpec`, or by a mapping of its keys to them."""
    if sharding is None:
        return map_tensors(lambda tensor: tensor.to(device), data)
    if hasattr(sharding, "upload"):
        return map_tensors(sharding.upload, data)
    if not isinstance(sharding, Mapping):
        kind = type(sharding).__name__
        raise TypeError(f"input_sharding should be a ShardingSpec or a dict of them, but is a {kind}")
    if not isinstance(data, Mapping) or not sharding.keys() <= data.keys():
        has = f"has {list(data)}" if isinstance(data, Mapping) else f"is a {type(data).__name__}"
        raise ValueError(f"input_sharding has the keys {list(sharding)}, but the batch {has}")
    return _map_values(lambda key, value: to_device(value, device, sharding.get(key)), data)


def _map_values(fn: Callable[[Any, Any], Any], data: Mapping[Any, Any]) -> Mapping[Any, Any]:
    mapping = copy.copy(data) if isinstance(data, MutableMapping) else {}
    for key, value in data.items():
        mapping[key] = fn(key, value)
    return mapping


class ToXlaTensorArena:
    """Converts all the values in a nest that `select_fn` chooses, with one call of `convert_fn` on their list."""

    def __init__(self, convert_fn: Callable[[list[Any]], Sequence[Any]], select_fn: Callable[[Any], bool]) -> None:
        self._convert, self._select = convert_fn, select_fn

    def transform(self, inputs: Any) -> Any:
        """Return a copy of the nest with the converted values."""
        chosen: dict[int, Any] = {}
        _visit(lambda value: chosen.setdefault(id(value), value), inputs, self._select)
        converted = dict(zip(chosen, self._convert(list(chosen.values())) if chosen else (), strict=True))
        return _visit(lambda value: converted[id(value)], inputs, self._select)


def _visit(fn: Callable[[Any], Any], data: Any, select: Callable[[Any], bool] = torch.is_tensor) -> Any:
    if select(data):
        return fn(data)
    if isinstance(data, PackedSequence):  # Its batch sizes must stay on the CPU.
        values, *indices = _visit(fn, [data.data, data.sorted_indices, data.unsorted_indices], select)
        return PackedSequence(values, data.batch_sizes, *indices)
    if isinstance(data, Mapping):
        return _map_values(lambda _, value: _visit(fn, value, select), data)
    if isinstance(data, (list, tuple)):
        items = [_visit(fn, item, select) for item in data]
        return getattr(type(data), "_make", type(data))(items)
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        record = copy.copy(data)
        for field in dataclasses.fields(data):
            object.__setattr__(record, field.name, _visit(fn, getattr(data, field.name), select))
        return record
    return data
