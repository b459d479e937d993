"""Checks that the state is as it was in a recording. Tensors on the device must be alike, and all else the same."""

import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._device import DeviceContext

from torch_xla import _XLAC
from torch_xla._src.replay.places import MISSING, Place, is_on_device, is_plain, same
from torch_xla._src.replay.state import State

Arguments = Sequence[tuple[str, object]]  # Flattened.
Reads = Iterable[tuple[Place, Any]]

_MODES = (
    *("the composites, kernels or precision", "grad mode", "autocast", "autocast's dtype", "the default dtype"),
    *("TF32 for products", "TF32 for convolutions", "use_deterministic_algorithms", "inference mode"),
    *("the CPU's autocast", *["the choice of attention kernels"] * 3),
)


class Miss(NamedTuple):
    """Why a recording does not apply. `place` is the path of what differs."""

    place: str
    text: str


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        layout = "" if value.is_contiguous() else f" with strides {list(value.stride())}"
        gradient = " that requires a gradient" if value.requires_grad else ""
        return f"a tensor {str(value.dtype).removeprefix('torch.')}{list(value.shape)}{layout}{gradient}"
    is_short = value is MISSING or (is_plain(value) and not isinstance(value, bytes) and len(repr(value)) < 200)
    return repr(value) if is_short else "a value" if isinstance(value, bytes) else f"a {type(value).__name__}"


def _miss(path: str, was: str, now: str) -> Miss:
    return Miss(path, f"{path} was {was}, and is now {'another' if was == now else now}")


def _must_be_the_same(value: Any) -> bool:
    """The places of a parameter's gradient and hooks belong to that one object."""
    return not is_on_device(value) or isinstance(value, torch.nn.Parameter) or (value.is_leaf and value.requires_grad)


def _by_function(reads: Reads) -> dict[tuple[Callable[..., Any], int], list[tuple[Place, Any]]]:
    groups: dict[tuple[Callable[..., Any], int], list[tuple[Place, Any]]] = {}
    for place, value in reads:
        groups.setdefault((place.function, len(place.args)), []).append((place, value))
    return groups


def python_modes() -> tuple[object, ...]:
    """Return the modes and hooks that see this thread's ops. `with torch.device(...)` makes a new mode each time."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if not (torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack()):
        return hooks or ()
    functions = map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack()))
    return (
        *(sys.intern(str(each.device)) if type(each) is DeviceContext else each for each in functions),
        *map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack())),
        hooks,
    )


class ArgumentGuards:
    """The modes at the call, and its arguments."""

    def __init__(self, arguments: Arguments) -> None:
        self._modes = _XLAC.call_modes()
        self._arguments = [(path, value if _must_be_the_same(value) else MISSING) for path, value in arguments]

    def check(self, arguments: Arguments) -> list[Tensor] | Miss:
        """Return the tensors among the arguments."""
        if (modes := _XLAC.call_modes()) != self._modes:
            name = next(name for name, a, b in zip(_MODES, modes, self._modes, strict=True) if a != b)
            return Miss(name, f"{name} has changed")
        if len(arguments) != len(self._arguments):
            return Miss("the arguments", "the arguments have another structure")
        tensors = []
        for (path, value), (old_path, old) in zip(arguments, self._arguments, strict=True):
            if path != old_path:
                return Miss("the arguments", "the arguments have another structure")
            if not (isinstance(value, Tensor) if old is MISSING else same(value, old)):
                return _miss(path, "a tensor" if old is MISSING else _describe(old), _describe(value))
            if isinstance(value, Tensor) and (old is MISSING or is_on_device(value)):
                tensors.append(value)
        return tensors


class Guards:
    """Some places, and the tensors that come before those in them: the arguments, and what earlier parts have had."""

    def __init__(self, reads: Reads, earlier: Sequence[tuple[str, Tensor]], state: State) -> None:
        reads = list(reads)
        groups = _by_function(each for each in reads if is_on_device(each[1]))
        self._slots = [place for group in groups.values() for place, _ in group]
        self._readers = [
            functools.partial(map, function, *zip(*(place.args for place, _ in group), strict=True))
            for (function, _), group in groups.items()
        ]
        self.found = [(place.path, tensor) for group in groups.values() for place, tensor in group]
        tensors = [*earlier, *self.found]
        aliases = [state.alias(tensor) for _, tensor in tensors]
        self._key, self._types = _XLAC.layout_key(aliases), [type(tensor) for _, tensor in tensors]
        self._described = [(path, _describe(alias)) for (path, _), alias in zip(tensors, aliases, strict=True)]
        self._attributes = [
            (index, name, value)
            for index, (_, tensor) in enumerate(tensors)
            for name, value in state.tensor_attributes.get(id(tensor), {}).items()
        ]
        self._fix([each for each in reads if _must_be_the_same(each[1])])

    def _fix(self, fixed: list[tuple[Place, Any]]) -> None:
        self._fixed = fixed
        self._calls = [
            (function, tuple(each for place, _ in group for each in place.args), tuple(value for _, value in group))
            for (function, _), group in _by_function(
                each for each in fixed if each[1] is not MISSING or _gets(each[0])
            ).items()
        ]
        self._absent = [place for place, value in fixed if value is MISSING and not _gets(place)]

    def check(self, earlier: list[Tensor]) -> list[Tensor] | Miss:
        """Return `earlier` and the tensors in the places, if all is as it was."""
        try:  # The quick way.
            if all(itertools.starmap(_XLAC.all_return, self._calls)) and not (self._absent and self._absent_is_set()):
                tensors = [*earlier, *itertools.chain.from_iterable(read() for read in self._readers)]
                if list(map(type, tensors)) == self._types and _XLAC.layout_key(tensors) == self._key:
                    return self._check_attributes(tensors)
        except (LookupError, AttributeError, ValueError, TypeError, RuntimeError):
            pass
        return self._check_slowly([*earlier, *(place.value() for place in self._slots)])

    def _absent_is_set(self) -> bool:
        return any(place.value() is not MISSING for place in self._absent)

    def _check_attributes(self, tensors: list[Tensor]) -> list[Tensor] | Miss:
        for index, name, old in self._attributes:
            if not same(value := vars(tensors[index]).get(name, MISSING), old):
                return _miss(f"{self._described[index][0]}.{name}", _describe(old), _describe(value))
        return tensors

    def _check_slowly(self, tensors: list[Any]) -> list[Tensor] | Miss:
        now = [(place, place.value()) for place, _ in self._fixed]
        for (place, value), (_, old) in zip(now, self._fixed, strict=True):
            if not same(value, old):
                return _miss(place.path, _describe(old), _describe(value))
        for (path, was), kind, value in zip(self._described, self._types, tensors, strict=True):
            if type(value) is not kind or not is_on_device(value) or _describe(value) != was:
                return _miss(path, was, _describe(value))
        if _XLAC.layout_key(tensors) != self._key:
            return Miss("the storages", "the tensors lie in their storages, or share them, in another way")
        self._fix(now)  # Some values are equal, and not identical.
        return self._check_attributes(tensors)


def _gets(place: Place) -> bool:
    """Whether it says that it is not set without an exception."""
    return place.function is dict.get
