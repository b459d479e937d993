"""Compares a recording whose guards hold with what the step's code records now."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torch_xla import _XLAC
from torch_xla._src import config
from torch_xla._src.config import Undo
from torch_xla._src.replay.places import MISSING, flatten, same
from torch_xla._src.replay.recording import Recording


def verify_replay(enabled: bool = True) -> Undo:
    """Run each replayed step's code anyway, and raise if it differs from the recording. Also a context manager."""
    return config.change(affects_compiles=False, verify_replay=bool(enabled))


def _bytes_of(tensor: Tensor) -> bytes:
    return tensor.cpu().reshape(-1).view(torch.uint8).numpy().tobytes()


def operands_of(recording: Recording, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the storages that the first part would use."""
    return recording.parts[0].step.operands(tensors)


def differences(old: Recording, new: Recording, operands: Sequence[Sequence[Tensor]]) -> Iterator[str]:
    """Yield what the new recording does that the old one does not. `operands` has those of each."""
    if len(old.parts) != len(new.parts):
        yield "calls other optimizers or schedulers"
    for before, now in zip(old.parts, new.parts, strict=False):
        if before.step.graph_key() != now.step.graph_key():
            yield "records other ops or numbers"
        if list(map(_bytes_of, before.step.constants())) != list(map(_bytes_of, now.step.constants())):
            yield "uploads other values"
        constants = {place.key: value for place, value in before.constants}
        changed = [place for place, value in now.constants if not same(constants.get(place.key, MISSING), value)]
        changed += [place for place, _ in now.tensors if all(place.key != each.key for each, _ in before.tensors)]
        yield from (f"also changes {place.path}" for place in changed)
    if len({tuple(map(_XLAC._xla_get_tensor_id, each)) for each in operands}) > 1:
        yield "uses other tensors"
    results = [tuple(each for each in flatten(one.result) if not isinstance(each[1], Tensor)) for one in (old, new)]
    if not same(*results):
        yield "returns other values"
