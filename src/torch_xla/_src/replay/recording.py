"""One way in which a step can go: the state that it needs, and what it then does."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from torch_xla import _XLAC
from torch_xla._src.data import nested
from torch_xla._src.replay.adam import InlinedStep
from torch_xla._src.replay.places import Place, Reader, is_on_device, is_plain, same, value_of

Arguments = Sequence[tuple[str, object]]  # Flattened.
Setter = Callable[[Any], None]


class Miss(NamedTuple):
    """Why a recording does not apply. `place` is the path of what differs."""

    place: str
    text: str


@dataclass
class Part:
    """The code up to a call that stays in Python: a scheduler's step, or that of an optimizer which is not inlined.

    Tensors are known by their index in a list that starts with the guards' and grows by each part's outputs.
    """

    step: "_XLAC.RecordedStep"
    inlined: list[InlinedStep]
    constants: list[tuple[Setter, object]]
    tensors: list[tuple[Setter, int]]
    rebound: list[tuple[int, int]]  # `a.data = b`
    call: Callable[[], object] | None = None


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        layout = "" if value.is_contiguous() else f" with strides {list(value.stride())}"
        gradient = " that requires a gradient" if value.requires_grad else ""
        return f"a tensor {str(value.dtype).removeprefix('torch.')}{list(value.shape)}{layout}{gradient}"
    return repr(value) if is_plain(value) or type(value).__name__ == "_Missing" else f"a {type(value).__name__}"


def _miss(path: str, was: str, now: str) -> Miss:
    return Miss(path, f"{path} was {was}, and is now {'another' if was == now else now}")


_MODES = (
    "the composites, kernels or precision",
    "grad mode",
    "autocast",
    "autocast's dtype",
    "the default dtype",
    "TF32 for products",
    "TF32 for convolutions",
    "use_deterministic_algorithms",
)


class Guards:
    """The state in which a recording was made. Tensors on the device must be alike, and all else the same."""

    def __init__(self, arguments: Arguments, places: Sequence[Place], values: Sequence[object]) -> None:
        self._mode = _XLAC.call_modes()
        self._arguments = [(path, Tensor if is_on_device(value) else value) for path, value in arguments]
        values_by_place = {id(place): value for place, value in zip(places, values, strict=True)}
        self._slots = Reader(place for place in places if is_on_device(values_by_place[id(place)]))
        given: list[Any] = [value for _, value in arguments if is_on_device(value)]
        self.tensors: list[Any] = given + [values_by_place[id(place)] for place in self._slots.places]
        self._key = _XLAC.layout_key(self.tensors)
        self._described = [_describe(each) for each in self.tensors]
        # A gradient's place belongs to one parameter.
        pairs = zip(places, values, strict=True)
        self._fix(
            {id(place): (place, value) for place, value in pairs if not is_on_device(value) or _has_gradient(value)}
        )

    def _fix(self, fixed: dict[int, tuple[Place, object]]) -> None:
        """Stored values are compared by identity first, and derived ones, which are numbers, by equality."""
        self._fixed = fixed
        self._stored = Reader(place for place, _ in fixed.values() if place.set is not None)
        derived = Reader(place for place, _ in fixed.values() if place.set is None)
        self._same_numbers = derived.checks((fixed[id(place)][1] for place in derived.places), operator.eq)
        self._same_objects = self._stored.checks((fixed[id(place)][1] for place in self._stored.places), operator.is_)

    def ignore(self, place: Place) -> None:
        """Let the value of a place that holds no tensor differ."""
        self._fix({key: each for key, each in self._fixed.items() if key != id(place)})

    def check(self, arguments: Arguments) -> list[Tensor] | Miss:
        """Return the tensors of the arguments and the places, if all is as it was."""
        if (mode := _XLAC.call_modes()) != self._mode:
            name = next(name for name, a, b in zip(_MODES, mode, self._mode, strict=True) if a != b)
            return Miss(name, f"{name} has changed")
        if len(arguments) != len(self._arguments):
            return Miss("the arguments", "the arguments have another structure")
        tensors: list[Any] = []
        for (path, value), (old_path, old) in zip(arguments, self._arguments, strict=True):
            if path != old_path:
                return Miss("the arguments", "the arguments have another structure")
            if old is Tensor and isinstance(value, Tensor):
                tensors.append(value)
            elif not same(value, old):
                return _miss(path, "a tensor" if old is Tensor else _describe(old), _describe(value))
        try:  # The quick way.
            unchanged = all(check() for check in (*self._same_numbers, *self._same_objects))
            given = [*tensors, *self._slots()]
            if unchanged and _XLAC.layout_key(given) == self._key:
                return given
        except (IndexError, AttributeError, ValueError, TypeError, RuntimeError):
            pass
        return self._check_slowly(tensors + [value_of(place) for place in self._slots.places])

    def _check_slowly(self, tensors: list[Any]) -> list[Tensor] | Miss:
        for place, old in self._fixed.values():
            if not same(value := value_of(place), old):
                return _miss(place.path, _describe(old), _describe(value))
        self._same_objects = self._stored.checks(self._stored(), operator.is_)
        paths = [path for path, old in self._arguments if old is Tensor] + [place.path for place in self._slots.places]
        for path, value, was in zip(paths, tensors, self._described, strict=True):
            if not is_on_device(value) or _describe(value) != was:
                return _miss(path, was, _describe(value))
        if _XLAC.layout_key(tensors) != self._key:
            return Miss("the storages", "the tensors lie in their storages, or share them, in another way")
        return tensors


def _has_gradient(tensor: Any) -> bool:
    return bool(tensor.is_leaf and (tensor.requires_grad or type(tensor) is not Tensor))


@dataclass
class Recording:
    """The guards, the parts, and the step's result, whose tensors are placeholders for those with these indices."""

    guards: Guards
    parts: list[Part] = field(default_factory=list)
    result: object = None
    returned: list[int] = field(default_factory=list)

    def check(self, arguments: Arguments) -> list[Tensor] | Miss:
        """Return what `replay` needs, if the recording applies."""
        found = self.guards.check(arguments)
        if isinstance(found, Miss) or all(each.still_applies() for part in self.parts for each in part.inlined):
            return found
        return Miss("the step counts", "step counts of the optimizer that were equal now differ")

    def replay(self, tensors: list[Tensor]) -> Any:
        """Do what the step did. Its ops are left pending."""
        for part in self.parts:
            tensors += part.step(tensors, [number for each in part.inlined for number in each()])
            for put, value in part.constants:
                put(value)
            for target, source in part.rebound:
                tensors[target].data = tensors[source]
            for put, index in part.tensors:
                put(tensors[index])
            if part.call is not None:
                part.call()
        returned = iter(self.returned)
        return nested.map_tensors(lambda _: tensors[next(returned)], self.result)
