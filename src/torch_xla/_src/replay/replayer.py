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
from torch_xla._src.replay import verify
from torch_xla._src.replay.guards import Arguments, Miss
from torch_xla._src.replay.places import flatten, is_on_device, same
from torch_xla._src.replay.recorder import Recorder
from torch_xla._src.replay.recording import Recording
from torch_xla._src.replay.state import Line
from torch_xla._src.replay.tracing import Step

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
        self._step = Step(title, _start_of(function))
        self._recordings: list[Recording] = []  # The latest used is first.
        self._obstacles: dict[object, set[str]] = {}  # Those of the latest recording, for each kind of arguments.
        self._own_changes: dict[str, Line] = {}  # The paths of the places that the step itself has changed.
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
                if _XLAC.settings().verify_replay:
                    return self._verify(recording, found, args, kwargs, arguments)
                _XLAC.count("ReplayedSteps")
                return recording.replay(found)
            misses.append(found)
        if misses:
            self._report(misses[0])
        return self._record(args, kwargs, arguments)

    def _report(self, miss: Miss) -> None:
        explain.say(f"{self._step.title} records anew, because {miss.text}")
        if line := self._own_changes.get(miss.place):  # It may come round again, as in gradient accumulation.
            self._misses[miss.place] += 1
            if self._misses[miss.place] == _MOST_RECORDINGS:
                self._misses.clear()
                what = f"changes {miss.place} to a new value at each call; do that outside the step"
                raise self._step.error(line, what)
        else:
            self._warn(miss.place, f"records anew, because {miss.text}", explain.user_line())

    def _warn(self, subject: str, message: str, line: tuple[str, int]) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            warnings.warn_explicit(f"{self._step.title} {message}", ReplayWarning, *line)

    def _verify(
        self, old: Recording, found: list[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any], arguments: Arguments
    ) -> Any:
        _XLAC.count("VerifiedSteps")
        operands = verify.operands_of(old, [each.detach() for each in found])
        recorder = Recorder(self._step, self._function, arguments)
        result = recorder.run(lambda: self._function(*args, **kwargs))
        new = recorder.recording
        differences = verify.differences(old, new, [operands, verify.operands_of(new, recorder.first_tensors)])
        if what := next(differences, None) or next(iter(recorder.obstacles), None):
            raise RuntimeError(f"the guards of {self._step.title} hold, but its code now {what}")
        return result

    def _record(self, args: tuple[Any, ...], kwargs: dict[str, Any], arguments: Arguments) -> Any:
        _XLAC.count("RecordedSteps")
        for path, value in arguments:
            if isinstance(value, Tensor) and value.requires_grad and not isinstance(value, torch.nn.Parameter):
                raise self._step.error(
                    explain.user_line(), f"gets {path}, which requires a gradient and is no Parameter"
                )
        recorder = Recorder(self._step, self._function, arguments)
        result = recorder.run(lambda: self._function(*args, **kwargs))
        after = [*flatten(args, "args"), *flatten(kwargs, "kwargs")]
        if len(after) != len(arguments) or not all(same(a[1], b[1]) for a, b in zip(after, arguments, strict=True)):
            what = "changes a container among its arguments; return the new values instead"
            raise self._step.error(self._step.start, what)

        for path, line in recorder.tallies.items():
            self._warn(path, f"changes {path} only when it records: a replay runs none of the step's Python code", line)
        self._own_changes |= recorder.changed
        kind = tuple(value.shape if isinstance(value, Tensor) else repr(type(value)) for _, value in arguments)
        for what, line in recorder.obstacles.items():  # Once is how a cache or an optimizer's state is made.
            if what in self._obstacles.get(kind, ()):
                raise self._step.error(line, what)
            explain.say(f"{self._step.title} keeps no recording of this call, because it {what}")
        self._obstacles[kind] = set(recorder.obstacles)
        if not recorder.obstacles:
            self._recordings = [recorder.recording, *self._recordings][:_MOST_RECORDINGS]
        return result
