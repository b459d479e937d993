"""Routes PyTorch's higher-order ops for control flow to ours."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torch_xla._src.capture import loops
from torch_xla._src.capture.context import can_record
from torch_xla._src.patches.import_hooks import wrap
from torch_xla._src.trees import tensors_in


def _scan(step: Callable[..., Any], init: Sequence[Any], xs: Sequence[Any], additional_inputs: Sequence[Any]) -> Any:
    def flat(carry: list[Any], rows: list[Any]) -> tuple[list[Any], Any]:
        returned = step(*carry, *rows, *additional_inputs)
        return list(returned[: len(init)]), returned[len(init) :]

    carry, ys = loops.scan(flat, list(init), list(xs))
    return *carry, *ys


def _while_loop(condition: Any, step: Any, carry: Sequence[Any], additional_inputs: Sequence[Any], **_: object) -> Any:
    return loops.while_loop(condition, step, carry, additional_inputs)


def _nested_while_loop(condition: Any, step: Any, leaves: Sequence[Any], _: object) -> Any:
    given = {**inspect.getclosurevars(condition).nonlocals, **inspect.getclosurevars(step).nonlocals}
    return loops.while_loop(given["cond_fn"], given["body_fn"], *pytree.tree_unflatten(leaves, given["in_spec"]))


def _nested_scan(step: Any, init: Sequence[Any], xs: Sequence[Any]) -> Any:
    given = step.keywords
    return loops.scan(given["combine_fn"], given["spec_init"].unflatten(init), given["spec_xs"].unflatten(xs))


# By the name of what PyTorch's front end would compile. It has flattened the nests, and Dynamo would restore them.
_FRONT_ENDS: dict[str, Callable[..., Any]] = {
    "_cond_op_wrapper": loops.cond,
    "_while_loop_op_wrapper": _nested_while_loop,
    "run_flattened_scan": _nested_scan,
}


def _kernel(ours: Callable[..., Any], theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return (ours if can_record(tensors_in((args, kwargs))) else theirs)(*args, **kwargs)


def _front_end(function: object, theirs: Callable[..., Any], *args: Any) -> Any:
    """Under vmap the predicate may differ between rows, which only PyTorch's own op can follow."""
    ours, tensors = _FRONT_ENDS[function.__name__], tensors_in(args)  # type: ignore[attr-defined]
    is_batched = ours is not _nested_scan and any(map(torch._C._functorch.is_batchedtensor, tensors))
    is_traced = torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack()
    is_ours = can_record(tensors) or (
        any(each.device.type == "xla" for each in tensors) and not is_batched and not is_traced
    )
    return (ours if is_ours else theirs)(*args)


def _compile_and_call(original: Any, function: Any, args: Sequence[object], kwargs: Any = None) -> Any:
    if getattr(function, "__name__", "") in _FRONT_ENDS:
        return _front_end(function, lambda *_: original(function, args, kwargs), *args)
    return original(function, args, kwargs)


def _compile(original: Any, *args: Any, **kwargs: Any) -> Any:
    compiled = original(*args, **kwargs)
    if args and getattr(args[0], "__name__", "") in _FRONT_ENDS:
        return functools.partial(_front_end, args[0], compiled)
    return compiled


def route_higher_order_ops() -> None:
    """PyTorch's kernels read the condition on the host, and unroll loops. Its front end runs Dynamo at each call."""
    key = torch._C._dispatch_key_parse
    kernels: dict[str, Callable[..., Any]] = {"cond": loops.cond, "while_loop": _while_loop, "scan": _scan}
    for name, ours in kernels.items():
        op = getattr(torch.ops.higher_order, name)
        for specific, general in (("AutogradXLA", "Autograd"), ("XLA", "CompositeExplicitAutograd")):
            op.py_impl(key(specific))(functools.partial(_kernel, ours, op.py_kernels[key(general)]))
        op.fallthrough(key("AutocastXLA"))
    if hasattr(utils := sys.modules["torch._higher_order_ops.utils"], "_hop_compile_and_call"):
        wrap(utils, "_hop_compile_and_call", _compile_and_call)
    else:  # In torch 2.11, each front end calls `torch.compile` itself.
        wrap(torch, "compile", _compile)


def allow_associative_scan() -> None:
    """Its default mode refuses devices that Inductor has no kernel for. The generic one is plain ops."""

    def scan(
        original: Any, combine_fn: Any, xs: Any, dim: int, reverse: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        is_pointwise = (*args, kwargs.get("combine_mode", "pointwise"))[0] == "pointwise"
        if is_pointwise and any(each.device.type == "xla" for each in tensors_in(xs)):
            return original(combine_fn, xs, dim, reverse, "generic")
        return original(combine_fn, xs, dim, reverse, *args, **kwargs)

    module = sys.modules["torch._higher_order_ops.associative_scan"]
    wrap(module, "associative_scan", scan)
    vars(torch._higher_order_ops)["associative_scan"] = module.associative_scan
