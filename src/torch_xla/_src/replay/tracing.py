"""Follows a step's Python code while it is recorded: the names that it uses, and the lines that cannot be replayed."""

import collections
import contextlib
import dis
import random
import sys
import weakref
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch

from torch_xla._src.diagnostics import explain
from torch_xla._src.runtime import step

Line = tuple[str, int]
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")
_CALL_OF_MODULE = torch.nn.Module._call_impl.__code__
_STORES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")


class UnreplayableError(RuntimeError):
    """A step under `torch_xla.compile(replay=True)` does something that a replay could not repeat."""


def unreplayable(title: str, line: Line, what: str) -> UnreplayableError:
    """Return the error for a line of the step. `what` completes the sentence "it ..."."""
    return UnreplayableError(f"{title} cannot replay {line[0]}:{line[1]}: it {what}")


class CodeUse:
    """What is known of the code that a step has run, in all its recordings."""

    def __init__(self, title: str, start: Line) -> None:
        self.title, self.start = title, start
        self.names: set[str] = set()  # Every attribute that any of the code may use.
        self.globals: dict[tuple[int, str], dict[str, Any]] = {}  # Those of the user's code, with their tables.
        self.loads: collections.Counter[str] = collections.Counter()  # Of each variable or attribute, by the user.
        self.lines: dict[str, Line] = {}  # For each of those, a line that writes it, or else one that reads it.
        self.objects: weakref.WeakSet[object] = weakref.WeakSet()  # The modules and optimizers that were called.
        self.generators: list[torch.Generator] = []
        self._seen: set[CodeType] = set()

    def is_users(self, file: str) -> bool:
        """Return whether the file is the step's own, or no library's."""
        return file == self.start[0] or not explain.is_library(file)

    def size(self) -> tuple[int, int]:
        """Return something that changes when the code is found to use more."""
        return len(self.names), len(self.globals)

    def line_of(self, variable: str) -> Line:
        """Return where the user's code uses a variable or an attribute, or else where the step starts."""
        return self.lines.get(variable, self.start)

    def _learn(self, frame: FrameType, *_: object) -> None:
        code = frame.f_code
        if code is _CALL_OF_MODULE:
            self.objects.add(frame.f_locals["self"])
        if code in self._seen:
            return
        self._seen.add(code)
        self.names.update(code.co_names, (each for each in code.co_consts if type(each) is str and each.isidentifier()))
        for each in dis.get_instructions(code) if self.is_users(code.co_filename) else ():
            line = code.co_filename, (each.positions and each.positions.lineno) or code.co_firstlineno
            if each.opname in _LOADS:
                self.loads[each.argval] += 1
                self.lines.setdefault(each.argval, line)
            elif each.opname in _STORES:
                self.lines[each.argval] = line
            if each.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
                self.globals[id(frame.f_globals), each.argval] = frame.f_globals

    def host_state(self) -> dict[str, object]:
        """Return what the code must not change, under a description of changing it."""
        generators = [torch.default_generator, *self.generators]
        numpy_state: Any = np.random.get_state()
        return {
            "draws random numbers on the host or from a generator of its own, or seeds a generator": (
                [each.get_state().numpy().tobytes() for each in generators],
                random.getstate(),
                (numpy_state[1].tobytes(), *numpy_state[2:]),
            ),
            "adds a step closure; return the tensors, and add it outside": step.pending_closures(),
        }

    def learning(self) -> contextlib.AbstractContextManager[None]:
        """Learn from the code that this thread runs."""
        return traced_by(self._learn)

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Learn, and raise at a user's line that changes the host's state."""
        state, line = self.host_state(), self.start

        def on_line(frame: FrameType, event: str, _: object) -> Any:
            nonlocal line
            for what, now in self.host_state().items():
                if now != state[what]:
                    raise unreplayable(self.title, line, what)
            caller = frame.f_back if event == "return" else frame
            if caller is not None and self.is_users(caller.f_code.co_filename):
                line = caller.f_code.co_filename, caller.f_lineno
            return on_line

        def on_call(frame: FrameType, event: str, _: object) -> Any:
            self._learn(frame)
            return on_line if self.is_users(frame.f_code.co_filename) else None

        with traced_by(on_call):
            yield


@contextlib.contextmanager
def traced_by(function: Any) -> Iterator[None]:
    """Replace this thread's trace function, which may be a debugger's, for a block."""
    previous = sys.gettrace()
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(previous)
