"""Reads environment variables. A bad value is an error that names the variable."""

import os
from collections.abc import Sequence

_FLAG_VALUES = {"": False, "0": False, "false": False, "1": True, "true": True}


def _refuse(name: str, expected: str) -> ValueError:
    return ValueError(f"the environment variable {name} should be {expected}, but is {os.environ[name]!r}")


def _text(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def flag(name: str) -> bool:
    """Return the value of an on-or-off variable."""
    if _text(name) not in _FLAG_VALUES:
        raise _refuse(name, "0 or 1")
    return _FLAG_VALUES[_text(name)]


def integer(name: str, default: int, least: int = 0) -> int:
    """Return the value of a variable that holds a count."""
    text = _text(name) or str(default)
    if not (text.isascii() and text.isdigit() and least <= int(text) < 2**40):
        raise _refuse(name, f"a whole number, {least} or more")
    return int(text)


def choice(name: str, options: Sequence[str]) -> str:
    """Return one of `options`, by default the first."""
    if _text(name) not in ("", *options):
        raise _refuse(name, "one of " + ", ".join(options))
    return _text(name) or options[0]
