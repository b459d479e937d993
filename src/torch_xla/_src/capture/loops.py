"""Branches and loops on nests of tensors. Where those are not all plain xla tensors, they are Python's own."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from torch_xla._src.capture import control_flow
from torch_xla._src.capture.context import can_record
from torch_xla._src.trees import flat_call, leaves_in, matched, tensors_in, with_tensors
from torch_xla._src.util import T, outside_dynamo

Carry = TypeVar("Carry")


def stays_on_device(*trees: object) -> bool:
    """Return whether a body can be recorded for these values."""
    leaves: list[Any] = [leaf for leaf in leaves_in(trees) if leaf is not None]
    return all(isinstance(leaf, Tensor) and leaf.device.type == "xla" for leaf in leaves) and can_record(leaves)


def recomputes(partition_fn: Callable[..., object] | None) -> bool:
    """Return whether the backward pass should compute each iteration again."""
    return partition_fn is not None and getattr(partition_fn, "__name__", "") != "default_partition"


def cond(predicate: Any, if_true: Callable[..., T], if_false: Callable[..., T], operands: Sequence[object]) -> T:
    """As `torch.cond`."""
    tensors = tensors_in(operands)
    if not stays_on_device(predicate, tensors):
        return (if_true if predicate else if_false)(*operands)
    returned: list[T] = []

    def branch(function: Callable[..., T]) -> control_flow.Body:
        def body(arguments: Sequence[Tensor]) -> list[Tensor]:
            returned.append(flat_call("cond", function, operands, {})[1](arguments))
            return matched(returned[0], returned[-1], "cond expected branches with results")

        return body

    results = control_flow.cond(predicate, branch(if_true), branch(if_false), tensors)
    return with_tensors(returned[0], results)


def while_loop(
    condition: Callable[..., Any], step: Callable[..., Any], carry: Sequence[Any], others: Sequence[object] = ()
) -> Any:
    """As `torch.while_loop`. The functions take `others` after the carry."""
    carry = tuple(carry)

    def following(now: Sequence[Any]) -> tuple[Any, ...]:
        returned = step(*now, *others)
        return tuple(returned) if isinstance(returned, tuple | list) else (returned,)

    if not stays_on_device(carry):
        while condition(*carry, *others):
            carry = following(carry)
        return carry
    results = control_flow.while_loop(
        lambda now: [torch.as_tensor(condition(*with_tensors(carry, now), *others), device="xla")],
        lambda now: matched(carry, following(with_tensors(carry, now)), "while_loop expected carries"),
        tensors_in(carry),
    )
    return with_tensors(carry, results)


@outside_dynamo
def scan(
    fn: Callable[[Carry, Any], tuple[Carry, Any]],
    init: Carry,
    xs: Any,
    partition_fn: Callable[..., object] | None = None,
    is_fn_pure: bool = False,
) -> tuple[Carry, Any]:
    """Call `carry, y = fn(carry, x)` for each row `x` of `xs`, as one loop. Return the last carry and the stacked `y`.

    Each of these is a nest of tensors. `fn` is recorded once for each call of `scan`, so `is_fn_pure` has no effect.
    With any `partition_fn` but AOTAutograd's `default_partition`, the backward pass recomputes each iteration.
    """
    if not callable(fn):
        raise ValueError(f"scan expected a function, but got {fn!r}")
    carry, stacked = tensors_in(init), tensors_in(xs)
    if len(lengths := {each.shape[:1] for each in stacked}) != 1 or () in lengths:
        raise ValueError(f"scan expected xs of one length, but got the shapes {[list(each.shape) for each in stacked]}")
    length, count, returned = len(stacked[0]), len(carry), []

    def step(arguments: Sequence[Tensor]) -> list[Tensor]:
        following, y = fn(with_tensors(init, arguments[:count]), with_tensors(xs, arguments[count:]))
        returned.append(y)
        return matched(init, following, "scan expected carries") + matched(returned[0], y, "scan expected results")

    if stays_on_device(carry, stacked):
        results = control_flow.scan(step, carry, stacked, length, recomputes(partition_fn))
    elif length == 0:
        raise ValueError("scan expected xs with at least one row, or xla tensors, but got neither")
    else:
        steps = [carry]
        for rows in zip(*stacked, strict=True):
            steps.append(step([*steps[-1][:count], *rows]))
        results = [*steps[-1][:count], *map(torch.stack, zip(*(each[count:] for each in steps[1:]), strict=True))]
    return with_tensors(init, results[:count]), with_tensors(returned[0], results[count:])


@outside_dynamo
def fori_loop(lower: int | Tensor, upper: int | Tensor, body_fun: Callable[..., Any], *input_value: Tensor) -> Any:
    """Replace the values by `body_fun(*values)`, `upper - lower` times. Return the count that is left, 0, and them."""

    def step(left: Any, *values: Tensor) -> tuple[Any, ...]:
        return left - 1, *tensors_in(body_fun(*values))

    count = upper - lower
    start = [torch.as_tensor(count, device=input_value[0].device if input_value else None).clamp(min=0), *input_value]
    if isinstance(count, int) and stays_on_device(start):  # Its gradient then needs no host read.
        return tuple(control_flow.scan(lambda now: step(*now), start, [], max(count, 0)))
    return while_loop(lambda left, *_: left > 0, step, start)
