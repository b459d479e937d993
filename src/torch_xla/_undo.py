"""The result of a call that changes a setting."""

from collections.abc import Callable
from types import TracebackType
from typing import Self

from torch_xla import _XLAC


class Undo:
    """The change is already in force. `remove()`, or the end of a `with` block, takes it back."""

    def __init__(self, undo: Callable[[], None], *, affects_compiles: bool = True) -> None:
        self._undo: Callable[[], None] | None = undo
        self._affects_compiles = affects_compiles

    def remove(self) -> None:
        """Take the change back. Later calls do nothing."""
        undo, self._undo = self._undo, None
        if undo is not None:
            undo()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            # The setting is read when a graph is compiled, so what the block recorded must be launched now.
            if error is None and self._affects_compiles and _XLAC.anything_pending():
                _XLAC.sync(True, "the end of a block that changed a setting")
        finally:
            self.remove()
