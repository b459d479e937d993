"""Chooses the recording that applies to a call, or makes one."""

import collections
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_xla import _XLAC
from torch_xla._src.data import nested
from torch_xla._src.diagnostics import explain
from torch_xla._src.replay.places import Place, flatten, is_on_device, same
from torch_xla._src.replay.recorder import Recorder
from torch_xla._src.replay.recording import Arguments, Miss, Recording
from torch_xla._src.replay.tracing import CodeUse, unreplayable

_MOST_RECORDINGS = 64


class ReplayWarning(UserWarning):
    """A step under `torch_xla.compile(replay=True)` is recorded anew, or has an effect that replays leave out."""


def _start_of(function: Any) -> tuple[str, int]:
    function = inspect.unwrap(getattr(function, "forward", getattr(function, "func", function)))
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else explain.user_line()


def _needs_stand_in(value: object) -> bool:
    """A tensor from the host, or a part of another, such as a batch that has a new offset at each call."""
    if not isinstance(value, Tensor) or value.requires_grad:
        return False
    return value.is_cpu or (is_on_device(value) and not _XLAC.covers_storage(value))


class Replayer:
    """Calling it does what the function does, and leaves the ops pending."""

    def __init__(self, function: Callable[..., object], title: str) -> None:
        self._function = function
        self._code = CodeUse(title, _start_of(function))
        self._recordings: list[Recording] = []  # The latest used is first.
        self._obstacles: dict[object, set[str]] = {}  # Those of the latest recording, for each kind of arguments.
        self._own_changes: dict[str, Place] = {}
        self._misses: collections.Counter[str] = collections.Counter()  # For each of those, since the last replay.
        self._warned: set[str] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _XLAC.is_capturing():  # It is part of a larger step.
            return self._function(*args, **kwargs)
        arguments = [*flatten(args, "args"), *flatten(kwargs, "kwargs")]
        if not any(_needs_stand_in(value) for _, value in arguments):
            return self._call(args, kwargs, arguments)
        copies: list[tuple[Tensor, Tensor, int]] = []

        def stand_in(tensor: Tensor) -> Tensor:
            if not _needs_stand_in(tensor):
                return tensor
            with torch.inference_mode(False):  # So that it has a version.
                copy = tensor.to("xla", copy=True)
            copies.append((tensor, copy, copy._version))
            return copy

        args, kwargs = nested.map_tensors(stand_in, (args, kwargs))
        result = self._call(args, kwargs, [*flatten(args, "args"), *flatten(kwargs, "kwargs")])
        for tensor, copy, version in copies:
            if copy._version != version:
                tensor.copy_(copy)
        return result

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], arguments: Arguments) -> Any:
        misses = []
        for index, recording in enumerate(self._recordings):
            found = recording.check(arguments)
            if not isinstance(found, Miss):
                self._recordings.insert(0, self._recordings.pop(index))
                self._misses.clear()
                _XLAC.count("ReplayedSteps")
                return recording.replay(found)
            misses.append(found)
        if misses:
            self._report(misses[0])
        return self._record(args, kwargs, arguments)

    def _report(self, miss: Miss) -> None:
        explain.say(f"{self._code.title} records anew, because {miss.text}")
        if place := self._own_changes.get(miss.place):  # It may come round again, as in gradient accumulation.
            self._misses[place.path] += 1
            if self._misses[place.path] == _MOST_RECORDINGS:
                self._misses.clear()
                raise self._cannot_repeat(place, "to a new value at each call")
        else:
            self._warn(miss.place, f"records anew, because {miss.text}", explain.user_line())

    def _warn(self, subject: str, message: str, line: tuple[str, int]) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            warnings.warn_explicit(f"{self._code.title} {message}", ReplayWarning, *line)

    def _cannot_repeat(self, place: Place, how: str) -> RuntimeError:
        what = f"changes {place.path} {how}; do that outside the step"
        return unreplayable(self._code.title, self._code.line_of(place.variable), what)

    def _record(self, args: tuple[Any, ...], kwargs: dict[str, Any], arguments: Arguments) -> Any:
        _XLAC.count("RecordedSteps")
        for path, value in arguments:
            if isinstance(value, Tensor) and value.requires_grad and not isinstance(value, torch.nn.Parameter):
                what = f"gets {path}, which requires a gradient and is no Parameter"
                raise unreplayable(self._code.title, explain.user_line(), what)
        known = self._code.size()
        recorder = Recorder(self._function, arguments, self._code)
        result = recorder.run(lambda: self._function(*args, **kwargs))
        after = [*flatten(args, "args"), *flatten(kwargs, "kwargs")]
        if len(after) != len(arguments) or not all(same(a[1], b[1]) for a, b in zip(after, arguments, strict=True)):
            what = "changes a container among its arguments; return the new values instead"
            raise unreplayable(self._code.title, self._code.start, what)

        for place in recorder.tallies:
            message = f"changes {place.path} only when it records: a replay runs none of the step's Python code"
            self._warn(place.path, message, self._code.line_of(place.variable))
        self._own_changes |= {place.path: place for place in recorder.changed}
        kind = tuple(value.shape if isinstance(value, Tensor) else repr(type(value)) for _, value in arguments)
        for place in recorder.obstacles:  # Once is how a cache or an optimizer's state is made.
            if place.path in self._obstacles.get(kind, ()):
                raise self._cannot_repeat(place, "at each call")
        self._obstacles[kind] = {place.path for place in recorder.obstacles}
        # The guards are complete only if all that the code uses was known beforehand.
        complete = self._code.size() == known and all(map(recorder.reached, self._code.objects))
        if complete and not recorder.obstacles:
            self._recordings = [recorder.recording, *self._recordings][:_MOST_RECORDINGS]
        return result
