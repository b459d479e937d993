"""Tells the user about compiles: each one on request, and otherwise once if they keep coming."""

import collections
import os
import sys
import warnings
from collections.abc import Callable, Sequence

from torch_xla import _XLAC, _callbacks, _environment

_MAX_DIFFERENCES = 5
_RECOMPILES_BEFORE_WARNING = 10

_recompiles: collections.Counter[tuple[str, int]] = collections.Counter()
_warned = False


class RecompileWarning(UserWarning):
    """One line of the program keeps compiling graphs."""


def debug_level() -> int:
    """Return the value of `PT_XLA_DEBUG_LEVEL`."""
    return _environment.integer("PT_XLA_DEBUG_LEVEL", 0)


def dump_format() -> str:
    """Return the value of `XLA_SAVE_TENSORS_FMT`."""
    return _environment.choice("XLA_SAVE_TENSORS_FMT", ("text", "hlo", "stablehlo"))


def say(message: str) -> None:
    """Print an explanation, if they are on."""
    if debug_level():
        print(f"torch_xla: {message}", file=sys.stderr, flush=True)


def bullets(differences: Sequence[str]) -> str:
    """Return the first few differences, each on a new line."""
    shown = list(differences[:_MAX_DIFFERENCES])
    if len(differences) > len(shown):
        shown.append(f"and {len(differences) - len(shown)} more")
    return "".join(f"\n    - {line}" for line in shown)


def compiled(
    cause: str,
    sizes: tuple[int, int, int],
    seconds: float,
    from_disk: bool,
    nearest: int | None,
    differences: Sequence[str],
    text: Callable[[str], str],
) -> None:
    """Report a graph that was not in the cache. The core calls this."""
    global _warned
    own, library = _callbacks.user_line(skip_libraries=True), _callbacks.user_line()
    report = (
        f"graph {_XLAC.programs_made()} was {'loaded from disk' if from_disk else 'compiled'} in {seconds:.2f} s"
        + " (ops: {}, inputs: {}, outputs: {})".format(*sizes)
        + "\n  Triggered by {}, at {}:{}".format(cause, *own)
        + ("" if library == own else ", in {}:{}".format(*library))
        + ("\n  No earlier graph is like it" if nearest is None else f"\n  Against graph {nearest}, the nearest:")
        + bullets(differences)
    )
    say(report)
    if path := os.environ.get("XLA_SAVE_TENSORS_FILE"):
        _dump(path, f"[{report}]\n## BEGIN_GRAPH\n{text(dump_format()).strip()}\n## END_GRAPH\n\n")
    if nearest is None or from_disk or _warned or debug_level() or _XLAC.is_eager():
        return
    _recompiles[own] += 1
    if _recompiles[own] == _RECOMPILES_BEFORE_WARNING:
        _warned = True
        message = (
            f"this line has recompiled {_RECOMPILES_BEFORE_WARNING} times. The last time, {differences[0]}. "
            "Set PT_XLA_DEBUG_LEVEL=2 to have each compile explained"
        )
        warnings.warn_explicit(message, RecompileWarning, *own)


def _dump(path: str, text: str) -> None:
    try:
        with open(path, "a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
    except OSError as error:
        warnings.warn(f"a graph could not be added to XLA_SAVE_TENSORS_FILE: {error}", stacklevel=1)
