"""Routes PyTorch's higher-order ops for control flow to ours."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_xla._src.capture import loops
from torch_xla._src.capture.context import can_record
from torch_xla._src.patches.import_hooks import wrap
from torch_xla._src.util import tensors_in

_CALLERS = ("_cond_op_wrapper", "_while_loop_op_wrapper", "run_flattened_scan")


def _scan(step: Callable[..., Any], init: Sequence[Any], xs: Sequence[Any], additional_inputs: Sequence[Any]) -> Any:
    def flat(carry: list[Any], rows: list[Any]) -> tuple[list[Any], Any]:
        returned = step(*carry, *rows, *additional_inputs)
        return list(returned[: len(init)]), returned[len(init) :]

    carry, ys = loops.scan(flat, list(init), list(xs))
    return *carry, *ys


def _while_loop(condition: Any, step: Any, carry: Sequence[Any], additional_inputs: Sequence[Any], **_: object) -> Any:
    return loops.while_loop(condition, step, carry, additional_inputs)


def _kernel(ours: Callable[..., Any], theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return (ours if can_record(tensors_in((args, kwargs))) else theirs)(*args, **kwargs)


def _compile_and_call(original: Any, function: Any, args: Sequence[object], kwargs: Any = None) -> Any:
    if getattr(function, "__name__", "") in _CALLERS and can_record(tensors_in(args)):
        return function(*args, **kwargs or {})
    return original(function, args, kwargs)


def _compile(original: Any, *args: Any, **kwargs: Any) -> Any:
    compiled = original(*args, **kwargs)
    if args and getattr(args[0], "__name__", "") in _CALLERS:
        return functools.partial(_kernel, args[0], compiled)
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
