"""The Python state that a step has used so far: the objects from before it, and the places in them that it has read.

The code can get at such an object only by a read that is seen here first. So each is known before the step changes it.
"""

import collections
import contextlib
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from torch_xla._src.replay import code as codes
from torch_xla._src.replay import kinds, places
from torch_xla._src.replay.objects import Object
from torch_xla._src.replay.places import MISSING, Key, Place, derived, is_on_device, is_plain, same

Line = tuple[str, int]
_COPY_ALL = ("__getstate__", "__reduce__")  # What `object` has under these names reads the attributes unseen.
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_USE_ONLY_REGISTRIES = [getattr(torch.nn.Module, f"__{each}attr__").__code__ for each in ("get", "set", "del")]


class Change(NamedTuple):
    """What has happened to a place. A tally is a count or a log that the code has read only to add to it."""

    place: Place
    old: Any
    new: Any
    is_tally: bool


class State:
    """`guarded` has what the present part of the step has read, with its value at the start of that part."""

    def __init__(self, line: Line) -> None:
        self.line = line  # The user's that is running.
        self.lines: dict[Key, Line] = {}  # Where each place was first used.
        self.objects: dict[int, Object] = {}
        self.refusals: dict[str, Line] = {}
        self.tensor_attributes: dict[int, dict[str, object]] = collections.defaultdict(dict)
        self.cleanup = contextlib.ExitStack()
        self._watched: dict[Key, tuple[Place, Any]] = {}
        self._used: set[Key] = set()  # For more than to add to them.
        self.written: set[object] = set()  # The keys of variables, and the names of attributes.
        self.on_code: Callable[[Any, str], None]  # Is told of each function and class that is reached.
        self.begin_part()

    def begin_part(self) -> None:
        """Forget what was read, since Python code that is not followed may have changed it."""
        self.guarded: dict[Key, tuple[Place, Any]] = {}
        self.aliases: dict[int, Tensor] = {}  # They stay as they are after `tensor.data = ...`.
        self._explored: dict[int, bool] = {}  # Whether that was only to add.
        self._seen: set[object] = set()

    def watch(self, place: Place) -> tuple[Place, Any]:
        """Return the place with its value at the start of the part, and note any later change."""
        if place.key not in self._watched:
            self._watched[place.key], self.lines[place.key] = (place, place.value()), self.line
        return self._watched[place.key]

    def guard(self, place: Place, adds: bool = False) -> Any:
        """Guard the place, but nothing in its value, and return that."""
        self.guarded[place.key] = self.watch(place)
        if not adds:
            self._used.add(place.key)
        return self._watched[place.key][1]

    def follow(self, place: Place, adds: bool = False) -> None:
        """Guard the place and its value, unless the step has already put one of its own there."""
        if same(self.watch(place)[1], place.value()):
            self.reach(self.guard(place, adds), place.path, adds)
        elif not adds:
            self._used.add(place.key)

    def alias(self, tensor: Tensor) -> Tensor:
        """Return the tensor as it was when this part first saw it."""
        if id(tensor) not in self.aliases:
            with kinds.unseen():
                self.aliases[id(tensor)] = tensor.detach().requires_grad_(tensor.requires_grad)
        return self.aliases[id(tensor)]

    def reach(self, root: object, root_path: str, adds: bool = False) -> None:
        """Take the object for one from before the step, and guard all that it holds, except in its attributes."""
        waiting = collections.deque([(root_path, root)])
        while waiting:
            path, value = waiting.popleft()
            if value is MISSING or kinds.is_ignored(value) or self._explored.get(id(value), 2) <= adds:
                continue
            self._explored[id(value)] = adds
            self._note(value, path)
            waiting.append((type(value).__name__, type(value)))
            try:
                for each in kinds.contents(value, path):
                    waiting.append((each.path, self.guard(each, adds)) if isinstance(each, Place) else each)
            except kinds.Unguardable as error:
                self.refusals.setdefault(str(error), self.line)

    def _note(self, value: Any, path: str) -> None:
        if id(value) not in self.objects:
            self.objects[id(value)] = Object(value, path)
            if kinds.has_autograd_history(value):
                what = f"differentiates through {path}, which was computed outside; detach it, or compute it inside"
                hook = value.grad_fn.register_prehook(lambda _: self.refusals.update({what: self.line}))
                self.cleanup.callback(hook.remove)
        if is_on_device(value):
            self.alias(value)
        elif type(value) is types.FunctionType or self.objects[id(value)].is_class:
            self.on_code(value, path)

    def read(self, owner: Any, name: str, frame: types.FrameType) -> None:
        """Note that an attribute is about to be read, from a module, or from a known object or an instance of one."""
        is_followed = codes.is_followed(frame)
        if issubclass(type(owner), types.ModuleType):
            path = vars(owner).get("__name__", "a module")
            if not is_followed or path.startswith("jaxlib"):  # Our core calls that, with no frame of its own.
                return
            self.reach(owner, path)
        known = self.objects.get(id(owner))
        name = "__dict__" if name in _COPY_ALL else name
        adds = is_followed and frame.f_lasti in codes.uses_in(frame.f_code).only_adding
        reader = frame.f_code in _USE_ONLY_REGISTRIES if name == "__dict__" else is_followed
        if (seen := (id(owner if known else type(owner)), known is None, name, reader, adds)) in self._seen:
            return
        self._seen.add(seen)
        if is_followed or not self.objects.get(id(type(owner)), known).is_framework:  # type: ignore[union-attr]
            self.read_class(type(owner), name, adds)
        if known is None or (known.is_framework and not is_followed):
            return
        if id(owner) not in self._explored:
            self.reach(owner, known.path)
        if known.is_class and name != "__dict__":
            self.read_class(owner, name, adds)
        elif is_on_device(owner) and not (name != "__dict__" and is_followed and not hasattr(Tensor, name)):
            return
        elif is_on_device(owner):  # Another call may have another tensor in its place.
            self.reach((self.tensor_attributes[id(owner)].setdefault(name, known.before.get(name, MISSING)),), name)
        elif name == "param_groups" and not is_followed and isinstance(owner, Optimizer):
            self.read_groups(owner, ["params"])
        elif name == "__dict__" and not reader:
            self._read_all(known)
        else:
            for each in _REGISTRIES if name == "__dict__" else [name]:
                self._read_own(known, each, adds)

    def _attribute(self, known: Object, name: str) -> Place:
        place = known.place(name)
        if place.key not in self._watched and not known.is_framework:
            self._watched[place.key], self.lines[place.key] = (place, known.before.get(name, MISSING)), self.line
        return place

    def _guard_identity(self, known: Object) -> None:
        if kinds.is_mutable_class(type(known.value)):
            self.guard(derived(f"the class of {known.path}", type, known.value))
        if known.table is not None and not issubclass(type(known.value), type | types.ModuleType):
            self.guard(derived(f"{known.path}.__dict__", known.lookup, known.value, "__dict__"))

    def _read_own(self, known: Object, name: str, adds: bool = False) -> None:
        self._guard_identity(known)
        if known.table is not None or name in known.slots:
            self.follow(self._attribute(known, name), adds)

    def _read_all(self, known: Object) -> None:
        self._guard_identity(known)
        if known.table is not None:
            self.guard(derived(f"the names of the attributes of {known.path}", tuple, known.table))
            for name in list(known.table):
                self.follow(self._attribute(known, name))

    def read_class(self, kind: type, name: str, adds: bool = False) -> None:
        """Guard what the class and its bases have under the name."""
        for base in kind.__mro__:
            if kinds.is_mutable_class(base):
                self.reach(base, base.__name__)
                self.follow(self._attribute(self.objects[id(base)], name), adds)
            elif name in vars(base) and name[:2] != "__":
                self.reach(vars(base)[name], f"{base.__name__}.{name}")

    def read_groups(self, optimizer: Optimizer, names: Iterable[str]) -> None:
        """Guard only these entries of the groups. The numbers there change from step to step."""
        place = self._attribute(self.objects[id(optimizer)], "param_groups")
        groups = self.guard(place)
        self.guard(derived(f"the members of {place.path}", tuple, groups))
        for index, group in enumerate(groups):
            for name in names:
                self.follow(places.entry(f"{place.path}[{index}][{name!r}]", group, name))

    def changes(self) -> Iterator[Change]:
        """Yield the changes since the start of the part, or since the last call."""
        for known in list(self.objects.values()):
            now, before = known.attributes(), known.before
            for name in now.keys() | before.keys():
                if name in self.written or now.get(name, MISSING) is not before.get(name, MISSING):
                    self._attribute(known, name)
            known.before = now
        for key, (place, old) in list(self._watched.items()):
            if not same(old, new := place.value()):
                self._watched[key] = place, new
                yield Change(place, old, new, key not in self._used and _has_grown(place, old, new))
            elif key in self.written or key[1] in self.written:  # The code may have written what was there.
                self.guard(place)


def _has_grown(place: Place, old: Any, new: Any) -> bool:
    if type(old) is not int or type(new) is not int:
        return False
    return place.set is not None or (isinstance(place.args[0], list) and all(map(is_plain, place.args[0][old:])))
