"""The Python state that a step has used so far: the objects from before it, and the places in them that it has read.

The code can get at such an object only by a read that is seen here first. So each is known before the step changes it.
"""

import collections
import contextlib
import gc
import types
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from torch_xla._src.replay import code as codes
from torch_xla._src.replay import kinds, places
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


class _Object:
    """An object from before the step, with its attributes as they were at the start of the part."""

    def __init__(self, value: Any, path: str) -> None:
        kind = type(value)
        self.value, self.path, self.is_class = value, path, issubclass(kind, type)
        self.lookup = kinds.native_base(kind).__getattribute__
        self.table: dict[str, Any] | None = None
        with contextlib.suppress(AttributeError):
            self.table = self.lookup(value, "__dict__")
        if self.is_class:
            self.table = gc.get_referents(self.table)[0]  # It is behind a proxy.
        members = (item for base in kind.__mro__[::-1] if "__slots__" in vars(base) for item in vars(base).items())
        self.slots = {name: each for name, each in members if type(each) is types.MemberDescriptorType}
        namespace = "__module__" if self.is_class else "__name__" if issubclass(kind, types.ModuleType) else None
        self.is_framework = namespace is not None and codes.is_framework((self.table or {}).get(namespace))
        self.before = self.attributes()

    def attributes(self) -> dict[str, Any]:
        """The framework changes its own modules and classes, and that is no effect of the step."""
        slots = {name: self.place(name).value() for name in self.slots}
        return {} if self.is_framework else {**(self.table or {}), **slots}

    def place(self, name: str) -> Place:
        path = f"{self.path}.{name}"
        if name in self.slots or self.table is None:
            return places.slot(path, self.value, self.slots[name])
        entry = places.entry(path, self.table, name)
        if self.is_class:  # Its caches must learn of a write.
            return entry._replace(set=partial(setattr, self.value, name), delete=partial(delattr, self.value, name))
        return entry


class State:
    """`guarded` has what the present part of the step has read, with its value at the start of that part."""

    def __init__(self, line: Line) -> None:
        self.line = line  # The user's that is running.
        self.lines: dict[Key, Line] = {}  # Where each place was first used.
        self.objects: dict[int, _Object] = {}
        self.refusals: dict[str, Line] = {}
        self.tensor_attributes: dict[int, dict[str, object]] = collections.defaultdict(dict)
        self.cleanup = contextlib.ExitStack()
        self._watched: dict[Key, tuple[Place, Any]] = {}
        self._used: set[Key] = set()  # For more than to add to them.
        self._written: set[object] = set()  # The keys of variables, and the names of attributes.
        self._cells: dict[types.CodeType, dict[int, dict[str, types.CellType]]] = collections.defaultdict(dict)
        self.begin_part()

    def begin_part(self) -> None:
        """Forget what was read, since Python code that is not followed may have changed it."""
        self.guarded: dict[Key, tuple[Place, Any]] = {}
        self.aliases: dict[int, Tensor] = {}  # They stay as they are after `tensor.data = ...`.
        self._explored: dict[int, bool] = {}  # Whether that was only to add.
        self._seen: set[object] = set()
        self._seen_lines: dict[types.CodeType, set[tuple[int, int]]] = {}  # Of the code that has started.
        self._on_start: dict[types.CodeType, list[Callable[[], None]]] = collections.defaultdict(list)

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
            self.objects[id(value)] = _Object(value, path)
            if kinds.has_autograd_history(value):
                what = f"differentiates through {path}, which was computed outside; detach it, or compute it inside"
                hook = value.grad_fn.register_prehook(lambda _: self.refusals.update({what: self.line}))
                self.cleanup.callback(hook.remove)
        if is_on_device(value):
            self.alias(value)
        elif type(value) is types.FunctionType:
            self._when_started(value.__code__, lambda: self._follow_function(value, path))
        elif self.objects[id(value)].is_class:  # Operators and `super()` find a method without reading an attribute.
            for name, member in (item for base in value.__mro__ for item in vars(base).items()):
                for function in _functions_in(member):
                    self._when_started(function.__code__, lambda name=name: self._read_class(value, name))  # type: ignore[misc]

    def _when_started(self, code: types.CodeType, action: Callable[[], None]) -> None:
        action() if code in self._seen_lines else self._on_start[code].append(action)

    def _follow_function(self, function: Any, path: str) -> None:
        self.guard(places.field(f"the code of {path}", function, "__code__"))
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name) is not None:  # Without any, the calls have given all arguments.
                self.follow(places.field(f"the defaults of {path}", function, name))
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if not codes.is_framework(function.__globals__.get("__name__")):
            self._add_cells(function.__code__, id(function), cells)
        if codes.is_framework(function.__globals__.get("__name__")) or codes.is_standard(function.__code__):
            for place in (places.field(path, cell, "cell_contents") for cell in cells.values()):  # It is a decorator.
                if callable(value := place.value()) and not type(value).__module__.startswith("torch._dynamo"):
                    self.follow(place)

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
                    self.reach(function if type(function) is types.FunctionType else None, code.co_name)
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
                self.watch(place) if writes else self.follow(place, adds)
            if writes:
                self._written.update([name] if scope == "attribute" else [place.key for place in found])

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
            self._read_class(type(owner), name, adds)
        if known is None or (known.is_framework and not is_followed):
            return
        if id(owner) not in self._explored:
            self.reach(owner, known.path)
        if known.is_class and name != "__dict__":
            self._read_class(owner, name, adds)
        elif is_on_device(owner) and not (name != "__dict__" and is_followed and not hasattr(Tensor, name)):
            return
        elif is_on_device(owner):  # Another call may have another tensor in its place.
            self.reach(self.tensor_attributes[id(owner)].setdefault(name, known.before.get(name, MISSING)), name)
        elif name == "param_groups" and not is_followed and isinstance(owner, Optimizer):
            self.read_groups(owner, ["params"])
        elif name == "__dict__" and not reader:
            self._read_all(known)
        else:
            for each in _REGISTRIES if name == "__dict__" else [name]:
                self._read_own(known, each, adds)

    def _attribute(self, known: _Object, name: str) -> Place:
        place = known.place(name)
        if place.key not in self._watched and not known.is_framework:
            self._watched[place.key], self.lines[place.key] = (place, known.before.get(name, MISSING)), self.line
        return place

    def _guard_identity(self, known: _Object) -> None:
        if kinds.is_mutable_class(type(known.value)):
            self.guard(derived(f"the class of {known.path}", type, known.value))
        if known.table is not None and not issubclass(type(known.value), type | types.ModuleType):
            self.guard(derived(f"{known.path}.__dict__", known.lookup, known.value, "__dict__"))

    def _read_own(self, known: _Object, name: str, adds: bool = False) -> None:
        self._guard_identity(known)
        if known.table is not None or name in known.slots:
            self.follow(self._attribute(known, name), adds)

    def _read_all(self, known: _Object) -> None:
        self._guard_identity(known)
        if known.table is not None:
            self.guard(derived(f"the names of the attributes of {known.path}", tuple, known.table))
            for name in list(known.table):
                self.follow(self._attribute(known, name))

    def _read_class(self, kind: type, name: str, adds: bool = False) -> None:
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
                if name in self._written or now.get(name, MISSING) is not before.get(name, MISSING):
                    self._attribute(known, name)
            known.before = now
        for key, (place, old) in list(self._watched.items()):
            if not same(old, new := place.value()):
                self._watched[key] = place, new
                yield Change(place, old, new, key not in self._used and _has_grown(place, old, new))
            elif key in self._written or key[1] in self._written:  # The code may have written what was there.
                self.guard(place)


def _functions_in(member: object) -> list[types.FunctionType]:
    held = gc.get_referents(member) if type(member) in (property, classmethod, staticmethod) else [member]
    return [each for each in held if type(each) is types.FunctionType]


def _has_grown(place: Place, old: Any, new: Any) -> bool:
    if type(old) is not int or type(new) is not int:
        return False
    return place.set is not None or (isinstance(place.args[0], list) and all(map(is_plain, place.args[0][old:])))
