"""One way in which a step can go: the state that it needs, and what it then does."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from torch_xla import _XLAC
from torch_xla._src.data import nested
from torch_xla._src.replay.adam import InlinedStep
from torch_xla._src.replay.guards import ArgumentGuards, Arguments, Guards, Miss
from torch_xla._src.replay.places import Place
from torch_xla._src.replay.tracing import Step


@dataclass
class Part:
    """The code up to a call that stays in Python: a scheduler's step, or that of an optimizer which is not inlined.

    Tensors are known by their index in a list that starts with the arguments, and grows by what each part's guards find
    and then by its outputs.
    """

    guards: Guards
    step: "_XLAC.RecordedStep"
    inlined: list[InlinedStep]
    constants: list[tuple[Place, object]]
    tensors: list[tuple[Place, int]]
    rebound: list[tuple[int, int]]  # `a.data = b`
    call: Callable[[], object] | None = None


@dataclass
class Recording:
    """`result` is the step's, with placeholders for the tensors that have the indices `returned`."""

    step: Step
    arguments: ArgumentGuards
    parts: list[Part] = field(default_factory=list)
    ahead: Guards | None = None  # What only later parts read, as it was at the start.
    result: object = None
    returned: list[int] = field(default_factory=list)

    def check(self, arguments: Arguments) -> list[Tensor] | Miss:
        """Return what `replay` needs, if the recording applies."""
        found = self.arguments.check(arguments)
        if isinstance(found, Miss) or isinstance(found := self.parts[0].guards.check(found), Miss):
            return found
        if self.ahead is not None and isinstance(later := self.ahead.check(found), Miss):
            return later
        if all(each.still_applies() for part in self.parts for each in part.inlined):
            return found
        return Miss("the step counts", "step counts of the optimizer that were equal now differ")

    def replay(self, tensors: list[Tensor]) -> Any:
        """Do what the step did. Its ops are left pending."""
        for part in self.parts:
            if part is not self.parts[0]:
                if isinstance(found := part.guards.check(tensors), Miss):
                    what = f"reads what an optimizer or a scheduler has just changed: {found.text}; read it outside"
                    raise self.step.error(self.step.start, what)
                tensors = found
            tensors += part.step(tensors, [number for each in part.inlined for number in each()])
            for place, value in part.constants:
                place.assignment(value)()
            for target, source in part.rebound:
                tensors[target].data = tensors[source]
            for place, index in part.tensors:
                place.set(tensors[index])  # type: ignore[misc]
            if part.call is not None:
                part.call()
        returned = iter(self.returned)
        return nested.map_tensors(lambda _: tensors[next(returned)], self.result)
