"""`mark_composites`: makes parts of a model composites, without an edit of its code."""

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_xla._src.capture.parameter_overrides import overriding_parameters
from torch_xla._src.composites.attributes import Attributes, check_attributes, check_name
from torch_xla._src.composites.user_defined import composite, run_composite
from torch_xla._src.marking import known_layers
from torch_xla._src.marking.overrides import Function, Override, WithFunctions, functions_called_by
from torch_xla._src.trees import flat_call
from torch_xla._src.util import ModuleT

_NO_ATTRIBUTES = ("training", "composite_marks")
_DYNAMO_TRACES_VARS = torch.__version__ >= "2.13"


class _MarkedForward(Override):
    inner: Function | None = None  # What runs in place of the class's `forward`.
    fields: tuple[str, ...] = ()  # The module's when it was marked, for a Dynamo that cannot list them.

    def __init__(self, module: nn.Module, name: str, inner: Function | None) -> None:
        super().__init__(module)
        self.name, self.inner, self.fields = name, inner, tuple(vars(module))

    def __call__(self, *args: object, **kwargs: object) -> object:
        inputs, call = flat_call(self.name, self.inner or self.own_forward, args, kwargs)
        places = [
            (owner._parameters, key, parameter)
            for owner in self.module.modules()
            for key, parameter in owner._parameters.items()
            if parameter is not None
        ]
        parameters = list(dict.fromkeys(parameter for _, _, parameter in places))

        def body(tensors: Sequence[Tensor]) -> object:
            replacements: dict[Tensor, Any] = dict(zip(parameters, tensors[len(inputs) :], strict=True))
            if not torch.compiler.is_compiling():
                replaced = any(old is not new for old, new in replacements.items())
                owners = [owner for owner in self.module.modules() if replaced and owner._parameters]
                with overriding_parameters(owners, replacements):
                    return call(tensors[: len(inputs)])
            try:  # Dynamo and `torch.export` can trace only plain assignments.
                for table, key, parameter in places:
                    table[key] = replacements[parameter]
                return call(tensors[: len(inputs)])
            finally:
                for table, key, parameter in places:
                    table[key] = parameter

        return run_composite(self.name, 1, lambda: self._attributes(kwargs), body, [*inputs, *parameters])

    def _attributes(self, kwargs: Mapping[str, object]) -> Attributes:
        if torch.compiler.is_dynamo_compiling() and not _DYNAMO_TRACES_VARS:
            items = [(key, getattr(self.module, key)) for key in self.fields if key[0] != "_"]
        else:
            items = list(vars(self.module).items())
        fields = {key: value for key, value in items if key[0] != "_" and key not in _NO_ATTRIBUTES}
        attributes: Attributes = {}
        for key, value in {**fields, **kwargs}.items():
            with contextlib.suppress(ValueError):
                attributes |= check_attributes(self.name, {key: value}) if value is not None else {}
        return attributes


class LayerMark(NamedTuple):
    """A layer that looks like a known composite. `left_because` is empty if it is marked."""

    path: str
    composite: str
    left_because: str


def _as_composite(function: Function, name: str) -> Function:
    return composite(name)(function)


def _mark_known_layers(model: nn.Module) -> None:
    marks = []
    for path, name, found in known_layers.survey(model):
        marks.append(LayerMark(path, name, found if isinstance(found, str) else ""))
        if not isinstance(found, str):
            vars(model.get_submodule(path))["forward"] = found
    vars(model)["composite_marks"] = marks
    if left := [mark for mark in marks if mark.left_because]:
        path, name, why = left[0]
        warnings.warn(f"mark_composites left {len(left)} layers, such as {path}, a {name}: {why}", stacklevel=3)
    elif not marks:
        warnings.warn(f"mark_composites found no layer that it knows in a {type(model).__name__}", stacklevel=3)


def _mark_by_table(model: nn.Module, names: Mapping[Any, str]) -> None:
    for module in model.modules():
        called = {key: each for key, each in functions_called_by(module).items() if not isinstance(each, type)}
        changes = [(key, _as_composite, name) for key in called for kind, name in names.items() if called[key] is kind]
        name = next((names[kind] for kind in type(module).__mro__ if kind in names), None)
        if name is None and not changes:
            continue
        forward = vars(module).get("forward")
        if not isinstance(forward, Override | None):
            what = name or changes[0][2]
            raise ValueError(f"cannot mark a {type(module).__name__} as {what}: its `forward` has been replaced")
        if isinstance(forward, _MarkedForward):
            name, forward = name or forward.name, forward.inner
        if changes:
            forward = WithFunctions(module, (*getattr(forward, "changes", ()), *changes))
        vars(module)["forward"] = _MarkedForward(module, name, forward) if name else forward  # type: ignore[arg-type]


def mark_composites(model: ModuleT, names: Mapping[Any, str] | None = None) -> ModuleT:
    """Make parts of `model` composites, and return it. Its state dict and other models do not change.

    Without a table, those are its RMS norms, rotary embeddings and SwiGLUs, each checked at each call.
    `model.composite_marks` then lists each one's `path` and `composite`, and `left_because` if it was left.

    A table's keys are module classes, and global functions that a module's `forward` calls. A module's operands are the
    call's tensors, then its parameters. Its attributes are its public numbers, strings, booleans and lists of them, and
    such keyword arguments of the call.
    """
    for kind, name in (names or {}).items():
        if not (issubclass(kind, nn.Module) if isinstance(kind, type) else callable(kind)):
            raise TypeError(f"mark_composites expected module classes or functions as keys, but got {kind!r}")
        check_name(name)
    if names is None:
        _mark_known_layers(model)
    else:
        _mark_by_table(model, names)
    return model
