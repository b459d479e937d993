"""Keeps importable the private paths under which earlier releases pickled classes and functions."""

import importlib
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

# From a path under `torch_xla` to one under `torch_xla._src`.
MOVED = {
    "_cache": "runtime.platform",
    "_callbacks": "callbacks",
    "_compile": "compile_api",
    "_composite": "marking.api",
    "_composite_list": "composites.op_list",
    "_device_module": "runtime.device_module",
    "_devices": "runtime.devices",
    "_explain": "diagnostics.explain",
    "_export": "export",
    "_export.program": "export.program",
    "_kernels": "composites.kernels",
    "_launch": "cluster.launcher",
    "_report": "diagnostics.composite_usage",
    "_step": "runtime.step",
    "core._collectives": "cluster.collectives",
}


class _Importer(Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        return ModuleSpec(name, self, is_package=True) if package == "torch_xla" and old in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        new = importlib.import_module(f"torch_xla._src.{MOVED[module.__name__.partition('.')[2]]}")
        vars(module)["__getattr__"] = new.__getattribute__


def install() -> None:
    """Make the old paths importable. Nothing is loaded until one is imported."""
    sys.meta_path.append(_Importer())
