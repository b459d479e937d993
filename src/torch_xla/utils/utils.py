"""Small helpers that example programs use."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch_xla._src import config
from torch_xla._src.cluster import kv_store


class SampleGenerator:
    """A loader that yields the same `data`, `sample_count` times in each pass."""

    def __init__(self, data: Any, sample_count: int) -> None:
        self._data = data
        self._sample_count = sample_count
        self._served = 0

    def __iter__(self) -> Iterator[Any]:
        return itertools.repeat(self._data, self._sample_count)

    def __next__(self) -> Any:
        if self._served >= self._sample_count:
            raise StopIteration
        self._served += 1
        return self._data

    def __len__(self) -> int:
        return self._sample_count


def get_free_tcp_ports(count: int = 1) -> list[int]:
    """Return this many ports that are free now on the loopback address."""
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(kv_store.listen("127.0.0.1")).getsockname()[1] for _ in range(count)]


def getenv_as(name: str, type: Callable[[str], Any], defval: Any = None) -> Any:
    """Return the environment variable `name` converted by `type`, or `defval` if it is not set."""
    text = config.getenv(name)
    if text is None:
        return defval
    try:
        if type is bool:
            return text.lower() == "true" if text.lower() in ("true", "false") else int(text) != 0
        return type(text)
    except ValueError:
        raise ValueError(f"{name}: expected a value of type {type.__name__}, got {text!r}") from None
