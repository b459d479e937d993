"""Names that libraries import, for features that this backend lacks: importing them works, and using them raises."""

from collections.abc import Callable
from typing import Any, NoReturn


def unsupported(module: str, **features: str) -> Callable[[str], Any]:
    """Return a `__getattr__` for `module`. Each keyword is a feature, and its value lists that feature's names."""
    placeholders = {
        name: _placeholder(module, name, feature.replace("_", " "))
        for feature, names in features.items()
        for name in names.split()
    }

    def lookup(name: str) -> Any:
        if name not in placeholders:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return placeholders[name]

    return lookup


def _placeholder(module: str, name: str, feature: str) -> type:
    message = f"{module}.{name} is not available: this backend does not support {feature}. See docs/migrating.md."

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(message)

    # A class can stand in for a function, and libraries also pass some of these names to isinstance().
    return type(name, (), {"__new__": refuse, "__doc__": message, "__module__": module})
