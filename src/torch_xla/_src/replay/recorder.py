"""Runs a step's Python code once, with its tensors captured, and makes a recording of it."""

import copy
import functools
import inspect
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torch_xla import _XLAC
from torch_xla._src.data import nested
from torch_xla._src.patches.import_hooks import wrap
from torch_xla._src.replay import adam, code, kinds, places
from torch_xla._src.replay.guards import ArgumentGuards, Arguments, Guards, python_modes
from torch_xla._src.replay.places import MISSING, Key, Place, flatten, is_on_device, is_plain
from torch_xla._src.replay.recording import Part, Recording
from torch_xla._src.replay.state import Line, State
from torch_xla._src.replay.tracing import Step, Tracer, UnreplayableError
from torch_xla._src.replay.variables import Variables

_STEP_OF_OPTIMIZER = Optimizer.profile_hook_step(id).__code__
_FORWARD_OF_DDP = torch.nn.parallel.DistributedDataParallel.forward.__code__
_UNSCHEDULED = ("params", "step", *adam.SWITCHES)


@functools.cache
def _tell_transformers(module: Any) -> None:
    """transformers reads masks to skip work, unless its test for JAX's tracers says that they have no value."""

    def is_jax_jitting(original: Callable[[object], bool], x: Any) -> bool:
        is_recording = not torch.compiler.is_compiling() and _XLAC.is_capturing()
        return original(x) or (is_recording and is_on_device(x) and not _XLAC.has_value(x))

    wrap(module, "is_jax_jitting", is_jax_jitting)


class Recorder:
    """After `run`, `recording` may be replayed if there are no `obstacles`, which a replay could not repeat."""

    def __init__(self, step: Step, function: Callable[..., object], arguments: Arguments) -> None:
        self._step, self._state = step, State(step.start)
        self._variables = Variables(self._state)
        self.recording = Recording(step, ArgumentGuards(arguments))
        self.obstacles: dict[str, Line] = self._state.refusals
        self.changed: dict[str, Line] = {}  # By their paths, as the next are.
        self.tallies: dict[str, Line] = {}
        self.first_tensors: list[Tensor] = []  # Those that the first part's guards would return.
        self._tensors: list[tuple[str, Any]] = [each for each in arguments if is_on_device(each[1])]
        self._initial: dict[Key, object] = {}  # What the places that have changed held at the start.
        self._ahead: dict[Key, tuple[Place, object]] = {}
        self._scheduled: dict[int, Place] = {}  # For each table that a scheduler may have changed, its count.
        self._capture: _XLAC.StepCapture | None = None
        self._state.follow(places.derived("the mode of dispatch", python_modes))
        for path, value in [*arguments, (getattr(function, "__name__", "self"), function)]:
            self._state.reach(value, path)

    def run(self, call: Callable[[], object]) -> Any:
        """Run the step. What it has done to tensors takes effect even if it raises."""
        had_dynamo = "torch._dynamo" in sys.modules
        if module := sys.modules.get("transformers.utils.import_utils"):
            _tell_transformers(module)
        with torch.autograd.set_multithreading_enabled(False), self._state.cleanup:
            self._begin_part()
            try:
                result = Tracer(self._step, self._state, self._variables, self._intercept).run(call)
            except BaseException as error:
                self._end_part([])
                raise self._explained(error) from error.__cause__
            returned: list[Tensor] = []
            self.recording.result = nested.map_tensors(lambda t: returned.append(t) or torch.empty(0), result)  # type: ignore[func-returns-value]
            self.recording.returned = self._end_part(list(filter(is_on_device, returned)))
        if not had_dynamo and "torch._dynamo.convert_frame" in sys.modules:
            self.obstacles["imports Dynamo"] = self._step.start  # It may have compiled a part of the step.
        if self._ahead:
            self.recording.ahead = Guards(self._ahead.values(), self._first, self._first_state)
        for path, value in flatten(result, "its result"):
            if not (is_on_device(value) or self._is_constant(value) or isinstance(value, type)):
                what = f"should return xla tensors and plain values, but {path} is a {type(value).__name__}"
                raise self._step.error(self._step.start, what)
        return nested.map_tensors(Tensor.detach, result)

    def _is_constant(self, value: object) -> bool:
        """An object from before the step is guarded where the step has found it."""
        return is_plain(value) or value is MISSING or (id(value) in self._state.objects and not torch.is_tensor(value))

    def _explained(self, error: BaseException) -> BaseException:
        """The core's errors for what a capture cannot hold name the capture."""
        if isinstance(error, UnreplayableError) or self._step.title not in str(error):
            return error
        lines = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        line = next((each for each in reversed(lines) if self._step.is_users(each[0])), self._state.line)
        reads = "reads a tensor's value on the host" in str(error)
        what = "reads a tensor's value on the host; return the tensor, and read it outside" if reads else str(error)
        error.__cause__ = None
        return self._step.error(line, what if reads else f"fails: {what}").with_traceback(error.__traceback__)

    def _begin_part(self) -> None:
        torch.clear_autocast_cache()  # A cast from before would be replayed as a constant.
        for _, tensor in self._tensors:
            self._state.alias(tensor)
        self._inlined: list[adam.InlinedStep] = []
        self._capture = _XLAC.StepCapture(self._step.title)

    def _end_part(self, returned: list[Tensor]) -> list[int]:
        """Return the indices of these tensors."""
        capture, self._capture = self._capture, None
        if capture is None:
            return []
        outputs: list[Tensor] = []

        def add(tensor: Tensor) -> int:
            outputs.append(tensor)
            return len(self._tensors) + len(outputs) - 1

        def index_of(tensor: Any) -> int:
            return indices[id(tensor)] if id(tensor) in indices else indices.setdefault(id(tensor), add(tensor))

        try:
            effects = self._effects()
            guards = self._guards()
            indices = {id(tensor): index for index, (_, tensor) in enumerate(self._tensors)}
            aliases = [self._state.alias(tensor) for _, tensor in self._tensors]
            pairs = enumerate(zip(self._tensors, aliases, strict=True))
            rebound = [(index, add(now.detach())) for index, ((_, now), was) in pairs if not now.is_set_to(was)]
            tensors = [(place, index_of(value)) for place, value in effects if is_on_device(value)]
            constants = [(place, value) for place, value in effects if not is_on_device(value)]
            result = list(map(index_of, returned))
            step, leftovers = capture.finish(aliases, outputs)
        except RuntimeError as error:
            raise self._explained(error) from None
        finally:
            capture.end()
        self.first_tensors = self.first_tensors if self.recording.parts else aliases
        self._tensors = [*self._tensors, *(("a result", each) for each in (*outputs, *leftovers))]
        self.recording.parts.append(Part(guards, step, self._inlined, constants, tensors, rebound))
        return result

    def _guards(self) -> Guards:
        """Those of the part that ends. What a later one reads is checked at the start too, where a miss is harmless."""
        state = self._state
        guards = Guards(state.guarded.values(), self._tensors, state)
        self._tensors, guards.found = [*self._tensors, *guards.found], []
        if not self.recording.parts:
            self._first, self._first_keys, self._first_state = self._tensors, set(state.guarded), copy.copy(state)
            return guards
        reads = list(state.guarded.values())
        # What a scheduler sets may stay the same for many steps, and then change.
        scheduled = (self._scheduled.get(owner) for owner, name in state.guarded if name not in _UNSCHEDULED)
        for place, value in (*reads, *((each, None) for each in scheduled if each is not None)):
            if place.key not in self._first_keys:
                self._ahead.setdefault(place.key, (place, self._initial.get(place.key, value)))
        return guards

    def _effects(self) -> list[tuple[Place, object]]:
        """Return the assignments that repeat the part's changes, and note those that none could."""
        effects = []
        for place, old, new, is_tally in list(self._state.changes()):
            self._initial.setdefault(place.key, old)
            line = self._state.lines[place.key]
            (self.tallies if is_tally else self.changed)[place.path] = line
            if is_tally:
                self._state.guarded.pop(place.key, None)
            elif place.set is not None and (is_on_device(new) or self._is_constant(new)):
                effects.append((place, new))
            else:
                what = f"changes {place.path} at each call; do that outside the step"
                self.obstacles[kinds.DRAWS if kinds.is_generator(place) else what] = line
        return effects

    def _intercept(self, frame: FrameType) -> Callable[[], None] | None:
        if frame.f_code is _STEP_OF_OPTIMIZER:
            args, kwargs = frame.f_locals["args"], frame.f_locals["kwargs"]
            return self._step_optimizer(args[0], [*args[1:], *kwargs.values()], frame)
        if frame.f_code is _FORWARD_OF_DDP:  # Its state is in C++, and changes after the first step.
            raise self._step.error(self._state.line, "calls DistributedDataParallel; average with xm.reduce_gradients")
        if frame.f_code.co_name != "step" or not frame.f_code.co_argcount:
            return None
        arguments = inspect.getargvalues(frame)
        scheduler, *given = (arguments.locals[name] for name in arguments.args)
        if not isinstance(scheduler, LRScheduler) or id(scheduler) not in self._state.objects:
            return None
        given += [arguments.locals[name] or None for name in (arguments.varargs, arguments.keywords) if name]
        count = places.entry(f"{self._state.objects[id(scheduler)].path}.last_epoch", vars(scheduler), "last_epoch")
        self._initial.setdefault(count.key, count.value())
        self._scheduled |= {id(each): count for each in (vars(scheduler), *scheduler.optimizer.param_groups)}
        return self._call_in_python(type(scheduler).step.__get__(scheduler), given, frame)

    def _step_optimizer(self, optimizer: Optimizer, given: list[object], frame: FrameType) -> Callable[[], None]:
        if id(optimizer) not in self._state.objects:
            self.obstacles["steps an optimizer that it has made"] = self._state.line
        elif adam.is_adam(optimizer) and not any(given):
            self._state.read_groups(optimizer, ["params"])
            if not adam.has_state(optimizer):  # The next recording may inline it.
                self.obstacles["adds to the state of its optimizer at each call"] = self._state.line
            elif adam.can_inline(optimizer):
                assert self._capture is not None
                inlined = adam.InlinedStep(optimizer, self._state)
                first = sum(each.count for each in self._inlined)
                self._inlined.append(inlined)
                return functools.partial(inlined.take_numbers, self._capture, _XLAC.next_sequence_number(), first)
        return self._call_in_python(type(optimizer).step.__get__(optimizer), given, frame)

    def _call_in_python(self, call: Callable[[], object], given: list[object], frame: FrameType) -> Callable[[], None]:
        if any(each is not None for each in given):
            raise self._step.error(self._state.line, "passes arguments to the step of an optimizer or a scheduler")
        self._end_part([])
        self.recording.parts[-1].call = call
        return functools.partial(self._resume, frame)

    def _resume(self, frame: FrameType) -> None:
        state = self._state
        for change in state.changes():
            self._initial.setdefault(change.place.key, change.old)
        state.begin_part()
        self._variables.begin_part()
        self._begin_part()
        for caller, _ in traceback.walk_stack(frame.f_back):  # Their variables are read unseen.
            if caller.f_code is Tracer.run.__code__:
                break
            for value in caller.f_locals.values() if code.is_followed(caller) else ():
                if id(value) in state.objects and isinstance(value, dict | list | set | tuple):
                    state.reach(value, state.objects[id(value)].path)
