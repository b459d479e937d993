"""Follows a step's Python code while it is recorded, and tells its `State` of all that it reads."""

import contextlib
import gc
import sys
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any

import torch

from torch_xla import _XLAC
from torch_xla._src.diagnostics import explain
from torch_xla._src.replay import code, kinds
from torch_xla._src.replay.state import Line, State
from torch_xla._src.replay.variables import Variables
from torch_xla._src.runtime import step

# Is told of each call. If it returns a function, that call is not followed, and the function is called at its end.
Interceptor = Callable[[FrameType], Callable[[], None] | None]

_CALL_OF_MODULE = torch.nn.Module._call_impl.__code__
_LOADERS = ("importlib._bootstrap", "torch._dynamo.convert_frame")


class UnreplayableError(RuntimeError):
    """A step under `torch_xla.compile(replay=True)` does something that a replay could not repeat."""


class Step:
    """The name and the first line of a step, for messages."""

    def __init__(self, title: str, start: Line) -> None:
        self.title, self.start = title, start

    def is_users(self, file: str) -> bool:
        """Return whether a message should name a line of this file. That has no bearing on what is guarded."""
        return file == self.start[0] or not explain.is_library(file)

    def error(self, line: Line, what: str) -> UnreplayableError:
        """Return the error for one of its lines. `what` completes the sentence "it ..."."""
        return UnreplayableError(f"{self.title} cannot replay {line[0]}:{line[1]}: it {what}")


def _host_state() -> dict[str, object]:
    """What PyTorch's and our own functions change, under a description of changing it."""
    with kinds.unseen():
        return {
            kinds.DRAWS: torch.default_generator.get_state().numpy().tobytes(),
            "adds a step closure; return the tensors, and add it outside": step.pending_closures(),
        }


@contextlib.contextmanager
def _without_inline_caches() -> Iterator[None]:
    """Python 3.11 does without them while it traces. Later versions do while every instruction is monitored."""
    with contextlib.ExitStack() as stack:
        if sys.version_info >= (3, 12):
            tool = next(each for each in range(5, -1, -1) if sys.monitoring.get_tool(each) is None)
            sys.monitoring.use_tool_id(tool, "torch_xla")
            stack.callback(sys.monitoring.free_tool_id, tool)
            sys.monitoring.set_events(tool, sys.monitoring.events.INSTRUCTION)
            stack.callback(sys.monitoring.set_events, tool, 0)
        yield


class Tracer:
    """Sees one run of a step on this thread."""

    def __init__(self, step: Step, state: State, variables: Variables, intercept: Interceptor) -> None:
        self._variables = variables
        self._step, self._state, self._intercept = step, state, intercept
        self._host = _host_state()
        self._paused = True

    def run(self, call: Callable[[], object]) -> object:
        """Return `call()`. This replaces the thread's trace function, which may be a debugger's, meanwhile."""
        with contextlib.ExitStack() as stack:
            if gc.isenabled():  # Finalizers are no part of the step.
                gc.disable()
                stack.callback(gc.enable)
            if "torch._dynamo" in sys.modules:  # Code that Dynamo has rewritten no longer reads its variables.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(_without_inline_caches())
            stack.callback(_XLAC.observe_attributes, None)
            _XLAC.observe_attributes(self._on_read)
            stack.callback(sys.settrace, sys.gettrace())
            sys.settrace(self._on_call)
            try:
                self._paused = False
                result = call()
            finally:
                self._paused = True
        self._check_host()
        return result

    def _check_host(self) -> None:
        for what, now in _host_state().items():
            if now != self._host[what]:
                raise self._step.error(self._state.line, what)

    def _on_read(self, owner: object, name: str) -> None:
        known, kind = self._state.objects, type(owner)
        if not self._paused and (id(owner) in known or id(kind) in known or issubclass(kind, ModuleType)):
            self._state.read(owner, name, sys._getframe(1))

    def _on_call(self, frame: FrameType, event: str, _: object) -> Any:
        if self._paused:
            return None
        if frame.f_globals.get("__name__") in _LOADERS:
            return self._skip(frame, lambda: None)
        if at_end := self._intercept(frame):
            return self._skip(frame, at_end)
        is_followed = code.is_followed(frame)
        self._variables.start(frame.f_code, is_followed)
        if frame.f_code is _CALL_OF_MODULE:  # PyTorch alone may hold it.
            self._state.reach(module := frame.f_locals["self"], type(module).__name__)
        return self._on_line if is_followed else None

    def _skip(self, frame: FrameType, at_end: Callable[[], None]) -> Any:
        def wait(frame: FrameType, event: str, _: object) -> Any:
            if event == "return":
                at_end()
                self._host, self._paused = _host_state(), False
            return wait

        self._check_host()
        self._paused, frame.f_trace_lines = True, False
        return wait

    def _on_line(self, frame: FrameType, event: str, _: object) -> Any:
        if self._paused:
            return None
        user = frame.f_back if event == "return" else frame
        if self._step.is_users(frame.f_code.co_filename):
            self._check_host()
            if user is not None and self._step.is_users(user.f_code.co_filename):
                self._state.line = user.f_code.co_filename, user.f_lineno
        if event == "line":
            self._variables.run_line(frame)
        return self._on_line
