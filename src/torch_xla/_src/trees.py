"""Nests of tensors: PyTorch's pytrees, and dataclasses, which it takes for leaves."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils import _pytree as pytree

from torch_xla._src.util import R


def _fields_of(leaf: Any) -> dict[str, Any] | None:
    if not hasattr(type(leaf), "__dataclass_fields__") or isinstance(leaf, nn.Module):
        return None
    return {field.name: getattr(leaf, field.name, None) for field in dataclasses.fields(leaf)}


def leaves_in(tree: object) -> list[object]:
    """Return all that is no container, in order."""
    found: list[object] = []
    for leaf in pytree.tree_leaves(tree):
        fields = _fields_of(leaf)
        found += [leaf] if fields is None else leaves_in(fields)
    return found


def tensors_in(tree: object) -> list[Tensor]:
    """Return the tensors, in order."""
    return [leaf for leaf in leaves_in(tree) if isinstance(leaf, Tensor)]


def with_tensors(tree: R, tensors: Sequence[Tensor]) -> R:
    """Return a copy of the nest that has these tensors in place of its own."""
    remaining = list(tensors)[::-1]

    def replace(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return remaining.pop()
        fields = _fields_of(leaf)
        if fields is None or not tensors_in(fields):
            return leaf
        record = copy.copy(leaf)
        for name, value in pytree.tree_map(replace, fields).items():
            object.__setattr__(record, name, value)
        return record

    copied: R = pytree.tree_map(replace, tree)
    return copied


def _children_of(tree: object) -> dict[Any, Any] | None:
    children, structure = pytree.tree_flatten(tree, is_leaf=lambda each: each is not tree)
    if structure.is_leaf():
        return _fields_of(tree)
    return dict(tree) if isinstance(tree, dict) else dict(enumerate(children))


def matched(model: object, tree: object, expectation: str) -> list[Tensor]:
    """Return the tensors of `tree` in the order of those of `model`. Dicts are matched by key.

    The two must agree in all but their tensors. If not, the error starts with `expectation`.
    """

    def match(ours: object, theirs: object) -> list[Tensor]:
        if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
            return [theirs]
        first, second = _children_of(ours), _children_of(theirs)
        if first is not None and second is not None and first.keys() == second.keys():
            return [tensor for key in first for tensor in match(first[key], second[key])]
        if not tensors_in((ours, theirs)) and ours == theirs:
            return []
        outlines = [pytree.tree_map_only(Tensor, lambda _: Tensor, each) for each in (model, tree)]
        raise ValueError(f"{expectation} of one structure, but got {outlines[0]} and {outlines[1]}")

    return match(model, tree)


def flat_call(
    name: str, function: Callable[..., R], args: Sequence[object], kwargs: dict[str, Any]
) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], R]]:
    """Return the tensors of a call, and a function that makes the call with others in their place."""
    own = tensors_in((args, kwargs))

    def call(tensors: Sequence[Tensor]) -> R:
        if all(a is b for a, b in zip(own, tensors, strict=True)):
            return function(*args, **kwargs)
        copies = with_tensors((args, kwargs), tensors)
        before = leaves_in(copies)
        result = function(*copies[0], **copies[1])
        after = leaves_in(copies)
        if len(after) != len(before) or any(a is not b for a, b in zip(before, after, strict=True)):
            raise RuntimeError(f"the body of {name} changes a container among its arguments; it must return a new one")
        return result

    return own, call
