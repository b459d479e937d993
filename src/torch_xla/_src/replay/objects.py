"""Where an object keeps its attributes."""

import contextlib
import gc
import types
from functools import partial
from typing import Any

from torch_xla._src.replay import code as codes
from torch_xla._src.replay import kinds, places
from torch_xla._src.replay.places import Place


class Object:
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
        elif not isinstance(self.table, dict):  # An alias such as `list[int]` shows its class's.
            self.table = None
        members = (item for base in kind.__mro__[::-1] if "__slots__" in vars(base) for item in vars(base).items())
        self.slots = {name: each for name, each in members if type(each) is types.MemberDescriptorType}
        namespace = "__module__" if self.is_class else "__name__" if issubclass(kind, types.ModuleType) else None
        self.is_framework = namespace is not None and codes.is_framework((self.table or {}).get(namespace))
        self.before = self.attributes()

    def attributes(self) -> dict[str, Any]:
        """Return them as they are now. Changes of the framework's modules and classes are not the step's."""
        slots = {name: self.place(name).value() for name in self.slots}
        return {} if self.is_framework else {**(self.table or {}), **slots}

    def place(self, name: str) -> Place:
        """Return the place of an attribute of its own."""
        path = f"{self.path}.{name}"
        if name in self.slots or self.table is None:
            return places.slot(path, self.value, self.slots[name])
        entry = places.entry(path, self.table, name)
        if self.is_class:  # Its caches must learn of a write.
            return entry._replace(set=partial(setattr, self.value, name), delete=partial(delattr, self.value, name))
        return entry
