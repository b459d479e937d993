"""Guards the code that a step runs, and the global variables and closures that its lines use."""

import collections
import functools
import gc
import types
from collections.abc import Callable
from typing import Any

from torch_xla._src.replay import code as codes
from torch_xla._src.replay import places
from torch_xla._src.replay.state import State


def _functions_in(member: object) -> list[types.FunctionType]:
    held = gc.get_referents(member) if type(member) in (property, classmethod, staticmethod) else [member]
    return [each for each in held if type(each) is types.FunctionType]


class Variables:
    """A frame does not tell its function. So all functions that the state has reached wait for their code to start."""

    def __init__(self, state: State) -> None:
        self._state, state.on_code = state, self._add
        # For each code, the cells of each function that has it.
        self._cells: dict[types.CodeType, dict[int, dict[str, types.CellType]]] = collections.defaultdict(dict)
        self.begin_part()

    def begin_part(self) -> None:
        """Forget which code has run."""
        self._seen_lines: dict[types.CodeType, set[tuple[int, int]]] = {}  # Of the code that has started.
        self._on_start: dict[types.CodeType, list[Callable[[], None]]] = collections.defaultdict(list)

    def _add(self, value: Any, path: str) -> None:
        if type(value) is types.FunctionType:
            return self._when_started(value.__code__, functools.partial(self._follow_function, value, path))
        # Operators and `super()` find a method without reading an attribute.
        for name, member in (item for base in value.__mro__ for item in vars(base).items()):
            for function in _functions_in(member):
                self._when_started(function.__code__, functools.partial(self._state.read_class, value, name))
        return None

    def _when_started(self, code: types.CodeType, action: Callable[[], None]) -> None:
        action() if code in self._seen_lines else self._on_start[code].append(action)

    def _follow_function(self, function: Any, path: str) -> None:
        self._state.guard(places.field(f"the code of {path}", function, "__code__"))
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name) is not None:  # Without any, the calls have given all arguments.
                self._state.follow(places.field(f"the defaults of {path}", function, name))
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if not codes.is_framework(function.__globals__.get("__name__")):
            self._add_cells(function.__code__, id(function), cells)
        if codes.is_framework(function.__globals__.get("__name__")) or codes.is_standard(function.__code__):
            for place in (places.field(path, cell, "cell_contents") for cell in cells.values()):  # It is a decorator.
                if callable(value := place.value()) and not type(value).__module__.startswith("torch._dynamo"):
                    self._state.follow(place)

    def _add_cells(self, code: types.CodeType, owner: int, cells: dict[str, types.CellType]) -> None:
        """The functions that the code makes share them."""
        if cells and owner not in self._cells[code] and code in self._seen_lines:
            self._seen_lines[code].clear()
        self._cells[code][owner] = cells
        for inner in code.co_consts:
            if type(inner) is types.CodeType:
                self._add_cells(inner, owner, {name: cells[name] for name in inner.co_freevars if name in cells})

    def start(self, code: types.CodeType, is_followed: bool) -> None:
        """Note that the code runs."""
        if code in self._seen_lines:
            return
        self._seen_lines[code] = set()
        for action in self._on_start.pop(code, ()):
            action()
        if is_followed and code not in self._cells:
            if set(code.co_freevars) - {"__class__"} and not codes.is_standard(code):  # PyTorch holds the function.
                for function in gc.get_referrers(code):
                    self._state.reach(function if type(function) is types.FunctionType else None, code.co_name)
            self._add_cells(code, 0, {})

    def run_line(self, frame: types.FrameType) -> None:
        """Note the variables that the frame's next line uses."""
        code, table = frame.f_code, frame.f_globals
        self.start(code, True)
        if (line := (id(table), frame.f_lineno)) in self._seen_lines[code]:
            return
        self._seen_lines[code].add(line)
        for scope, name, writes, adds in codes.uses_in(code).by_line.get(frame.f_lineno, ()):
            if scope == "global":
                found = [places.entry(name, table, name)]
                found += [] if writes or name in table else [places.entry(name, frame.f_builtins, name)]
            else:
                closures = list(self._cells[code].values()) if scope == "cell" else []
                found = [places.field(name, cells[name], "cell_contents") for cells in closures if name in cells]
            for place in found:
                self._state.watch(place) if writes else self._state.follow(place, adds)
            if writes:
                self._state.written.update([name] if scope == "attribute" else [place.key for place in found])
