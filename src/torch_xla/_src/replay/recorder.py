"""Runs a step's Python code once, with its tensors captured, and makes a recording of it."""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from torch_xla import _XLAC
from torch_xla._src.data import nested
from torch_xla._src.replay import adam
from torch_xla._src.replay.places import (
    MISSING,
    Place,
    Reachable,
    flatten,
    is_on_device,
    is_plain,
    is_tally,
    same,
    value_of,
)
from torch_xla._src.replay.recording import Arguments, Guards, Part, Recording
from torch_xla._src.replay.tracing import CodeUse, UnreplayableError, traced_by, unreplayable

_NEW_STATE = Place("the optimizer's state", "step", functools.partial(dict))  # The next recording can inline its step.


@contextlib.contextmanager
def _telling_transformers() -> Iterator[None]:
    """transformers reads masks to skip work, unless its test for JAX's tracers says that they have no value."""
    module = vars(sys.modules.get("transformers.utils.import_utils", contextlib))
    with contextlib.ExitStack() as stack:
        if original := module.get("is_jax_jitting"):
            stack.callback(module.update, is_jax_jitting=original)
            module["is_jax_jitting"] = lambda x: original(x) or (is_on_device(x) and not _XLAC.has_value(x))
        yield


class Recorder:
    """After `run`, `recording` may be replayed if there are no `obstacles`: changes that a replay could not repeat."""

    def __init__(self, function: Callable[..., object], arguments: Arguments, code: CodeUse) -> None:
        self._code = code
        self._reachable = Reachable([(getattr(function, "__name__", "self"), function), *arguments], code)
        self._values = self._snapshot()
        self.recording = Recording(Guards(arguments, self._reachable.places, self._values))
        self.changed: list[Place] = []
        self.obstacles: list[Place] = []
        self.tallies: list[Place] = []
        self._tensors, self.recording.guards.tensors = self.recording.guards.tensors, []
        self._capture: _XLAC.StepCapture | None = None
        self._around_optimizer = contextlib.ExitStack()
        self._depth = 0  # Of calls of optimizers and schedulers, which may wrap one another.

    def reached(self, value: object) -> bool:
        """Return whether the object's state is among the guards."""
        return value in self._reachable

    def run(self, call: Callable[[], object]) -> Any:
        """Run the step. What it has done to tensors takes effect even if it raises."""
        with contextlib.ExitStack() as stack:
            stack.callback(register_optimizer_step_pre_hook(self._before_optimizer).remove)
            stack.callback(register_optimizer_step_post_hook(self._after_optimizer).remove)
            for scheduler in self._reachable.schedulers:
                stack.enter_context(self._intercepting(scheduler))
            stack.enter_context(_telling_transformers())
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(self._around_optimizer)
            self._begin_part()
            try:
                with self._code.following():
                    result = call()
            except BaseException as error:
                self._end_part([])
                raise self._explained(error) from error.__cause__
            returned: list[Tensor] = []
            self.recording.result = nested.map_tensors(lambda t: returned.append(t) or torch.empty(0), result)  # type: ignore[func-returns-value]
            self.recording.returned = self._end_part(list(filter(is_on_device, returned)))
        for path, value in flatten(result, "its result"):
            if not (is_plain(value) or is_on_device(value)):
                what = f"should return xla tensors and plain values, but {path} is a {type(value).__name__}"
                raise unreplayable(self._code.title, self._code.start, what)
        return nested.map_tensors(Tensor.detach, result)

    def _explained(self, error: BaseException) -> BaseException:
        """The core's errors for what a capture cannot hold name the capture."""
        if isinstance(error, UnreplayableError) or self._code.title not in str(error):
            return error
        lines = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        line = next((each for each in reversed(lines) if self._code.is_users(each[0])), self._code.start)
        reads = "reads a tensor's value on the host" in str(error)
        what = "reads a tensor's value on the host; return the tensor, and read it outside" if reads else str(error)
        error.__cause__ = None
        return unreplayable(self._code.title, line, what if reads else f"fails: {what}").with_traceback(
            error.__traceback__
        )

    def _snapshot(self) -> list[object]:
        return [value_of(place) for place in self._reachable.places]

    def _begin_part(self) -> None:
        torch.clear_autocast_cache()  # A cast from before would be replayed as a constant.
        self._aliases = [each.detach() for each in self._tensors]  # They stay where they are after `tensor.data = ...`.
        self._stand_ins: list[float] = []
        self._numbers: list[float] = []
        self._inlined: list[adam.InlinedStep] = []
        self._capture = _XLAC.StepCapture(self._code.title)

    def _end_part(self, returned: list[Tensor]) -> list[int]:
        """Return the indices of these tensors."""
        capture, self._capture = self._capture, None
        if capture is None:
            return []
        indices = {id(tensor): index for index, tensor in enumerate(self._tensors)}
        outputs: list[Tensor] = []

        def add(tensor: Tensor) -> int:
            outputs.append(tensor)
            return len(self._tensors) + len(outputs) - 1

        def index_of(tensor: Any) -> int:
            return indices[id(tensor)] if id(tensor) in indices else indices.setdefault(id(tensor), add(tensor))

        try:
            pairs = enumerate(zip(self._tensors, self._aliases, strict=True))
            rebound = [(index, add(now.detach())) for index, (now, was) in pairs if not now.is_set_to(was)]
            effects = self._effects()
            tensors = [(put, index_of(value)) for put, value in effects if is_on_device(value)]
            constants = [(put, value) for put, value in effects if not is_on_device(value)]
            result = list(map(index_of, returned))
            step, leftovers = capture.finish(self._aliases, outputs, self._stand_ins, self._numbers)
        except RuntimeError as error:
            raise self._explained(error) from None
        finally:
            capture.end()
        self._tensors = [*self._tensors, *outputs, *leftovers]
        self.recording.parts.append(Part(step, self._inlined, constants, tensors, rebound))
        return result

    def _effects(self) -> list[tuple[Callable[[Any], None], object]]:
        """Return the assignments that repeat the changes since the last call, and note those that none could."""
        effects = []
        before, self._values = self._values, self._snapshot()
        for place, old, new in zip(self._reachable.places, before, self._values, strict=True):
            if same(old, new):
                continue
            if is_tally(self._code, place, old, new):
                self.tallies.append(place)
                self.recording.guards.ignore(place)
                continue
            self.changed.append(place)
            if place.set is not None and (is_on_device(new) or is_plain(new) or new is MISSING):
                effects.append((place.set, new))
            else:
                self.obstacles.append(place)
        return effects

    def _call_in_python(self, call: Callable[[], object], given: list[object]) -> None:
        if any(each is not None for each in given):
            what = "passes arguments to the step of an optimizer or a scheduler"
            raise unreplayable(self._code.title, self._code.line_of("step"), what)
        self._end_part([])
        self.recording.parts[-1].call = call

    def _resume(self) -> None:
        before, self._values = self._values, self._snapshot()
        for place, old, new in zip(self._reachable.places, before, self._values, strict=True):
            if is_on_device(new) and new is not old:  # The next part would not find it.
                self.obstacles.append(place)
        self._begin_part()

    def _before_optimizer(self, optimizer: Optimizer, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        self._around_optimizer.enter_context(traced_by(None))
        self._code.objects.add(optimizer)
        given = [*args[1:], *kwargs.values()]
        if optimizer in self._reachable.inlined and adam.has_state(optimizer) and not any(given):
            self._inlined.append(inlined := adam.InlinedStep(optimizer))
            self._numbers += inlined()
            self._around_optimizer.enter_context(inlined.standing_in(self._stand_ins))
        else:
            self._call_in_python(optimizer.step, given)
            self._around_optimizer.callback(self._resume)
            if not adam.has_state(optimizer) and type(optimizer) in (torch.optim.Adam, torch.optim.AdamW):
                self.obstacles.append(_NEW_STATE)

    def _after_optimizer(self, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._around_optimizer.close()

    @contextlib.contextmanager
    def _intercepting(self, scheduler: LRScheduler) -> Iterator[None]:
        original = scheduler.step

        @functools.wraps(original)
        def step(*args: Any, **kwargs: Any) -> None:
            if self._depth:
                return original(*args, **kwargs)
            with traced_by(None):
                self._call_in_python(original, [*args, *kwargs.values()])
                self._depth += 1
                original()
                self._depth -= 1
                return self._resume()

        vars(scheduler)["step"] = step
        try:
            yield
        finally:
            del vars(scheduler)["step"]
