"""Explains each new graph if PT_XLA_DEBUG_LEVEL is set, and otherwise warns once of time lost to recompiles."""

import collections
import os
import re
import sys
import sysconfig
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from torch_xla import _XLAC
from torch_xla._src import config
from torch_xla._src.util import bullets

_FRAMEWORK = (os.path.dirname(torch.__file__) + os.sep, str(Path(__file__).parents[2]) + os.sep)
_LIBRARIES = ("<frozen", "<eval_with_key>", *(sysconfig.get_path(kind) + os.sep for kind in ("stdlib", "purelib")))
_SECONDS_BEFORE_WARNING = 10.0

# The seconds that recompiles have taken, for each kind of difference: its sentence, without the shapes and numbers.
_lost_seconds: collections.defaultdict[str, float] = collections.defaultdict(float)
_latest: dict[str, tuple[str, tuple[str, int]]] = {}  # Of each kind: the sentence, and the line that changed.
_warned = False
_noting_lines: config.Undo | None = None  # Ops note their lines only from when a warning is due, since that takes time.


class RecompileWarning(UserWarning):
    """The program spends much time on compiling graphs that are like earlier ones."""


def is_library(file: str) -> bool:
    """Return whether the file is Python's, an installed package's or this package's."""
    return file.startswith(_FRAMEWORK + _LIBRARIES)


def _calling_lines() -> Iterator[tuple[str, int]]:
    """Yield the stack's files and lines outside PyTorch and this package, innermost first, and last "<unknown>"."""
    # Autograd's thread has no Python frames of its own, and works for a call of `backward` on the main thread.
    for thread in dict.fromkeys((threading.get_ident(), threading.main_thread().ident or 0)):
        frame = sys._current_frames().get(thread)
        while frame is not None:
            if not frame.f_code.co_filename.startswith(_FRAMEWORK):
                yield frame.f_code.co_filename, frame.f_lineno
            frame = frame.f_back
    yield "<unknown>", 0


def user_line() -> tuple[str, int]:
    """Return the innermost file and line outside PyTorch and this package."""
    return next(_calling_lines())


def say(message: str) -> None:
    """Print a message if PT_XLA_DEBUG_LEVEL is set."""
    if config.DEBUG_LEVEL.get():
        print(f"torch_xla: {message}", file=sys.stderr, flush=True)


def _describe_trigger(sizes: tuple[int, int, int], cause: str) -> tuple[str, tuple[str, int]]:
    """Return the graph's sizes and what ran it, and the innermost line that is not a library's."""
    lines = list(_calling_lines())
    library = lines[0]
    own = next((line for line in lines[:-1] if not line[0].startswith(_LIBRARIES)), library)
    text = " (ops: {}, inputs: {}, outputs: {})".format(*sizes) + "\n  Triggered by {}, at {}:{}".format(cause, *own)
    return text + ("" if library == own else ", in {}:{}".format(*library)), own


def _report(report: str, text: Callable[[str], str]) -> None:
    say(report)
    if path := config.DUMP_FILE.get():
        _dump(path, f"[{report}]\n## BEGIN_GRAPH\n{text(config.DUMP_FORMAT.get()).strip()}\n## END_GRAPH\n\n")


def interpreted(sizes: tuple[int, int, int], text: Callable[[str], str], cause: str, due: int | None) -> None:
    """Report a new graph that is interpreted, and would be compiled at its run `due`. The C++ core calls this."""
    if not config.DEBUG_LEVEL.get() and not config.DUMP_FILE.get():
        return
    never = _XLAC.settings().compile_policy == _XLAC.CompilePolicy.never
    why = "the compile policy is 'never'" if never else "a compiled program would be no faster"
    plan = f"It will be compiled if it reaches run {due}" if due else f"It will not be compiled, because {why}"
    _report(f"a new graph is interpreted{_describe_trigger(sizes, cause)[0]}\n  {plan}", text)


def compiled(
    sizes: tuple[int, int, int],
    text: Callable[[str], str],
    cause: str,
    reason: str,
    earned: bool,
    seconds: float,
    from_disk: bool,
    nearest: int | None,
    differences: Sequence[str],
) -> None:
    """Report a new program. It is `earned` if the graph's runs have paid for it. The C++ core calls this."""
    trigger, line = _describe_trigger(sizes, cause)
    _report(
        f"graph {_XLAC.programs_made()} was {'loaded from disk' if from_disk else 'compiled'} in {seconds:.2f} s"
        + f"{trigger}\n  Compiled because {reason}"
        + ("\n  No earlier graph is like it" if nearest is None else f"\n  Against graph {nearest}, the nearest:")
        + bullets(differences),
        text,
    )
    if differences and not (earned or from_disk or _warned or config.DEBUG_LEVEL.get() or _XLAC.settings().eager):
        _count_recompile(seconds, differences[0], line, reason)


def _count_recompile(seconds: float, difference: str, line: tuple[str, int], reason: str) -> None:
    global _warned, _noting_lines
    if changed := re.search(r" at (.+?):(\d+)", difference):
        line = changed[1], int(changed[2])
    kind = re.sub(r" at .+?:\d+|\[[^]]*\]|\b\d[\d.]*", "", difference)
    _lost_seconds[kind] += seconds
    _latest[kind] = difference, line
    if (total := sum(_lost_seconds.values())) < _SECONDS_BEFORE_WARNING:
        return
    if (
        not changed and _noting_lines is None and not config.HLO_DEBUG.get()
    ):  # The warning waits for the next recompile.
        _noting_lines = config.change(affects_compiles=False, source_locations=True)
        return
    if _noting_lines is not None:
        _noting_lines.remove()
    _warned = True
    costliest = max(_lost_seconds, key=_lost_seconds.__getitem__)
    difference, line = _latest[costliest]
    message = (
        f"recompiles have taken {total:.1f} s, and {_lost_seconds[costliest]:.1f} s of that went on changes like this "
        f"one: {difference}. The latest graph was compiled because {reason}. "
        "Set PT_XLA_DEBUG_LEVEL=2 to have each compile explained"
    )
    warnings.warn_explicit(message, RecompileWarning, *line)


def _dump(path: str, text: str) -> None:
    try:
        with open(path, "a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
    except OSError as error:
        warnings.warn(f"a graph could not be added to XLA_SAVE_TENSORS_FILE: {error}", stacklevel=1)
