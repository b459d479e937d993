"""Lets other threads finish before the interpreter shuts down. One that then asks for the GIL aborts the process."""

import contextlib
import time
from pathlib import Path

from torch_xla import _XLAC, _replicas

_PYTORCH_THREADS = ("pt_autograd", "pt_gloo")
_PATIENCE = 2.0  # Seconds. A daemon thread may keep PyTorch's threads busy for ever.


def _is_busy(thread: Path) -> bool:
    with contextlib.suppress(OSError):  # It may have ended.
        name, _, fields = (thread / "stat").read_text(errors="replace").partition("(")[2].rpartition(") ")
        return name.startswith(_PYTORCH_THREADS) and fields.startswith("R")
    return False


def _wait_for_pytorch_threads() -> None:
    # They free a backward pass's or a collective's Python objects after they have reported it done, and cannot be
    # joined. Reading a file releases the GIL, so one that waits for it shows as running.
    deadline = time.monotonic() + _PATIENCE
    while any(map(_is_busy, Path("/proc/self/task").glob("*"))) and time.monotonic() < deadline:
        time.sleep(0.001)


def finish_work_in_flight() -> None:
    """Wait for XLA's threads, then for PyTorch's."""
    try:
        if _XLAC.runtime_started() and not _XLAC.in_bad_fork():
            _replicas.finish()
    finally:
        _wait_for_pytorch_threads()
