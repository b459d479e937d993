"""Starting a program on each replica. There is one, so it runs in the calling process."""

from collections.abc import Callable, Sequence
from typing import Any

import torch


def spawn(
    fn: Callable[..., object],
    args: Sequence[Any] = (),
    nprocs: int | None = None,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> None:
    """Call `fn(0, *args)`."""
    if nprocs not in (None, 1):
        raise ValueError(f"spawn(): expected nprocs to be 1 or None, got {nprocs}")
    fn(0, *args)


class MpModelWrapper:
    """Holds a model that the replicas share until each moves it to its device."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model

    def to(self, device: torch.device | str) -> torch.nn.Module:
        """Return the model, moved to `device`."""
        return self._model.to(device)
