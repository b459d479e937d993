"""The entry point of programs that are written for any number of replicas."""

from collections.abc import Callable, Sequence
from typing import Any


def launch(
    fn: Callable[..., object], args: Sequence[Any] = (), start_method: str = "spawn", debug_single_process: bool = False
) -> None:
    """Call `fn(index, *args)` on each replica. There is one, and it runs in this process."""
    fn(0, *args)
