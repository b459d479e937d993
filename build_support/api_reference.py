"""Writes docs/api.md from the docstrings of the installed package: `python build_support/api_reference.py`."""

import ast
import importlib
import inspect
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch_xla
from torch_xla._src import config
from torch_xla._src.runtime import device_module

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
_OURS = ("torch_xla", "torch.xla")

_INTRODUCTION = """# API reference

`python build_support/api_reference.py` writes this page from the docstrings: edit those, and run it again.
A module or name that starts with an underscore is private. The source has the type annotations."""


def public_modules() -> dict[str, ModuleType]:
    """Return the modules that have no underscore at the start of any part of their path, and `torch.xla`."""
    paths = [module.name for module in pkgutil.walk_packages(torch_xla.__path__, "torch_xla.")]
    modules = {path: importlib.import_module(path) for path in sorted(paths) if "._" not in path}
    return {"torch_xla": torch_xla, **modules, "torch.xla": device_module}


def _statements(module: ModuleType) -> list[ast.stmt]:
    return ast.parse(inspect.getsource(module)).body


def _declared_names(module: ModuleType) -> Iterator[str]:
    """Yield what the module lists in `__all__`, or else what it defines or re-exports with `*` or `name as name`."""
    if hasattr(module, "__all__"):
        yield from module.__all__
        return
    for statement in _statements(module):
        match statement:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                yield name
            case ast.Assign(targets=targets):
                yield from (target.id for target in targets if isinstance(target, ast.Name))
            case ast.ImportFrom(module=str(source), names=[ast.alias(name="*")]):
                yield from _declared_names(importlib.import_module(source))
            case ast.ImportFrom(names=aliases):
                yield from (alias.name for alias in aliases if alias.asname == alias.name)


def public_names(module: ModuleType) -> dict[str, Any]:
    """Return the module's public functions, classes and string constants."""
    values = {name: getattr(module, name) for name in sorted(_declared_names(module)) if not name.startswith("_")}
    return {
        name: value
        for name, value in values.items()
        if inspect.isfunction(value) or inspect.isclass(value) or isinstance(value, str)
    }


def public_members(cls: type) -> dict[str, Any]:
    """Return the public methods and properties that the class, or a base class in this package, defines."""
    ours = [base for base in reversed(cls.__mro__) if base.__module__.startswith(_OURS)]
    members = {name: getattr(cls, name) for base in ours for name in vars(base) if not name.startswith("_")}
    return {name: value for name, value in members.items() if inspect.isroutine(value) or isinstance(value, property)}


def _parameter(parameter: inspect.Parameter) -> inspect.Parameter:
    default = ... if inspect.isfunction(parameter.default) else parameter.default  # Its repr has an address.
    return parameter.replace(annotation=parameter.empty, default=default)


def _heading(name: str, value: Any) -> str:
    """Return the name with its parameters, as it is called."""
    function = value
    if inspect.isclass(value):
        function = value.__init__ if inspect.isfunction(value.__init__) else None
    if not callable(function) or not function.__module__.startswith(_OURS):
        return name
    parameters = [_parameter(each) for each in inspect.signature(function).parameters.values() if each.name != "self"]
    return name + str(inspect.Signature(parameters)).replace("=Ellipsis", "=...").replace("=<factory>", "=...")


def _entry(name: str, value: Any) -> Iterator[str]:
    yield f"### `{name}`"
    if (heading := _heading(name, value)) != name:
        yield f"`{heading}`"
    yield inspect.cleandoc(value.__doc__ or "")
    if inspect.isclass(value) and (members := public_members(value)):
        texts = {key: " ".join((member.__doc__ or "").split()) for key, member in members.items()}
        yield "\n".join(f"- `{_heading(key, members[key])}`: {text}" for key, text in texts.items())


def _is_second_path(module: ModuleType) -> bool:
    """Return whether the module's package exports all that users need from it."""
    package = importlib.import_module(module.__name__.rpartition(".")[0] or module.__name__)
    exported, names = set(getattr(package, "__all__", ())), public_names(module).keys()
    only_imports = all(isinstance(each, ast.Expr | ast.ImportFrom) for each in _statements(module))
    return package is not module and (names <= exported or (only_imports and bool(names & exported)))


def _section(path: str, module: ModuleType) -> Iterator[str]:
    names = public_names(module)
    if not names or _is_second_path(module):
        return
    yield f"## `{path}`"
    yield inspect.cleandoc(module.__doc__ or "")
    if constants := [f'`{name} = "{value}"`' for name, value in names.items() if isinstance(value, str)]:
        yield f"Constants: {', '.join(constants)}."
    for name, value in names.items():
        if not isinstance(value, str):
            yield from _entry(name, value)


def render() -> str:
    """Return the page."""
    paragraphs = [_INTRODUCTION]
    for path, module in public_modules().items():
        paragraphs += _section(path, module)
    variables = [value for value in vars(config).values() if isinstance(value, config.Variable)]
    rows = [f"| `{variable.name}` | {variable.doc} |" for variable in variables]
    paragraphs += ["## Environment variables", "\n".join(["| Variable | Meaning |", "|---|---|", *rows])]
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
