"""Branches and loops on nests of tensors. Where those are not all plain xla tensors, they are Python's own."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from torch_xla import _XLAC
from torch_xla._src.capture import control_flow
from torch_xla._src.capture.context import can_record
from torch_xla._src.util import T, flatten_tensors, outside_dynamo, tensors_in

Carry = TypeVar("Carry")


def _stays_on_device(*trees: object) -> bool:
    leaves = [leaf for leaf in pytree.tree_leaves(trees) if leaf is not None]
    return all(isinstance(leaf, Tensor) and leaf.device.type == "xla" for leaf in leaves) and can_record(leaves)


def _outline(tree: object) -> object:
    return pytree.tree_map_only(Tensor, lambda _: Tensor, tree)


def _expect_alike(caller: str, first: object, second: object) -> None:
    outlines = [pytree.tree_leaves(_outline(each)) for each in (first, second)]
    if outlines[0] != outlines[1]:
        raise ValueError(f"{caller} of one structure, but got {_outline(first)} and {_outline(second)}")


def cond(predicate: Any, if_true: Callable[..., T], if_false: Callable[..., T], operands: Sequence[object]) -> T:
    """As `torch.cond`."""
    tensors, rebuild = flatten_tensors(operands)
    if not _stays_on_device(predicate, tensors):
        return (if_true if predicate else if_false)(*operands)
    returned: list[T] = []

    def branch(function: Callable[..., T]) -> control_flow.Body:
        def body(arguments: Sequence[Tensor]) -> list[Tensor]:
            returned.append(function(*rebuild(arguments)))
            _expect_alike("cond expected branches with results", returned[0], returned[-1])
            return tensors_in(returned[-1])

        return body

    results = control_flow.cond(predicate, branch(if_true), branch(if_false), tensors)
    return flatten_tensors(returned[0])[1](results)


def while_loop(
    condition: Callable[..., Any], step: Callable[..., Any], carry: Sequence[Any], others: Sequence[object] = ()
) -> Any:
    """As `torch.while_loop`, on a flat carry. The functions take `others` after it."""
    if not _stays_on_device(carry):
        while condition(*carry, *others):
            carry = pytree.tree_leaves(step(*carry, *others))
        return tuple(carry)
    returned: list[object] = []

    def test(now: Sequence[Tensor]) -> list[Tensor]:
        return [torch.as_tensor(condition(*now, *others), device="xla")]

    def body(now: Sequence[Tensor]) -> list[Tensor]:
        returned.append(step(*now, *others))
        return tensors_in(returned[0])

    results = control_flow.while_loop(test, body, carry)
    return flatten_tensors(returned[0])[1](results)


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
    (carry, with_carry), (stacked, with_rows) = flatten_tensors(init), flatten_tensors(xs)
    if len(lengths := {each.shape[:1] for each in stacked}) != 1 or () in lengths:
        raise ValueError(f"scan expected xs of one length, but got the shapes {[list(each.shape) for each in stacked]}")
    length, returned = len(stacked[0]), []

    def step(arguments: Sequence[Tensor]) -> list[Tensor]:
        following, y = fn(with_carry(arguments[: len(carry)]), with_rows(arguments[len(carry) :]))
        _expect_alike("scan expected carries", init, following)
        returned.append(y)
        return tensors_in((following, y))

    if _stays_on_device(carry, stacked):
        recompute = partition_fn is not None and getattr(partition_fn, "__name__", "") != "default_partition"
        results = control_flow.scan(step, carry, stacked, length, recompute)
    elif length == 0:
        raise ValueError("scan expected xs with at least one row, or xla tensors, but got neither")
    else:
        results = carry
        for rows in zip(*stacked, strict=True):
            results = step([*results[: len(carry)], *rows])
        results[len(carry) :] = map(torch.stack, zip(*map(tensors_in, returned), strict=True))
    return with_carry(results[: len(carry)]), flatten_tensors(returned[0])[1](results[len(carry) :])


def _state_of(layer: nn.Module) -> dict[str, Tensor]:
    return dict(layer.named_parameters()) | dict(layer.named_buffers())


def _structure_of(layer: nn.Module) -> object:
    tensors = [(name, each.shape, each.dtype) for name, each in _state_of(layer).items()]
    return tensors, [(name, type(each), each.training, each.extra_repr()) for name, each in layer.named_modules()]


@outside_dynamo
def scan_layers(
    layers: Iterable[nn.Module],
    input_data: T,
    partition_fn: Callable[..., object] | None = None,
    is_layer_pure: bool = False,
) -> T:
    """Run the layers in turn, as one loop whose body is the first layer's code. The other arguments are `scan`'s.

    The layers must differ only in the values of their parameters and buffers.
    """
    layers = list(layers)
    if odd := [i for i, layer in enumerate(layers) if _structure_of(layer) != _structure_of(layers[0])]:
        raise ValueError(f"scan_layers expected layers of one structure, but layer {odd[0]} differs from the first")
    states = [_state_of(layer) for layer in layers]
    if len(layers) < 2 or not states[0] or not _stays_on_device(tensors_in(input_data), states):
        for layer in layers:
            input_data = layer(input_data)
        return input_data

    def step(carry: T, state: dict[str, Tensor]) -> tuple[T, dict[str, Tensor]]:
        buffers = {name: state[name].clone() for name, _ in layers[0].named_buffers()}  # The layer may write these.
        tensors = state | buffers
        result = torch.func.functional_call(layers[0], tensors, (carry,))
        return result, {name: tensors[name] for name in buffers if not _XLAC.same_content(tensors[name], state[name])}

    stacked = {name: torch.stack([state[name] for state in states]) for name in states[0]}
    result: T
    try:
        result, written = scan(step, input_data, stacked, partition_fn)
    except control_flow.TypeMismatch:  # Under autocast, the first layer may take float32 and return less.
        result = layers[0](input_data)
        return scan_layers(layers[1:], result, partition_fn)
    for name, rows in written.items():
        torch._foreach_copy_([state[name] for state in states], rows.detach().unbind())
    return result


@outside_dynamo
def fori_loop(lower: int | Tensor, upper: int | Tensor, body_fun: Callable[..., Any], *input_value: Tensor) -> Any:
    """Replace the values by `body_fun(*values)`, `upper - lower` times. Return the count that is left, 0, and them."""

    def step(left: Any, *values: Tensor) -> tuple[Any, ...]:
        return left - 1, *tensors_in(body_fun(*values))

    count = upper - lower
    start = [torch.as_tensor(count, device=input_value[0].device if input_value else None).clamp(min=0), *input_value]
    if isinstance(count, int) and _stays_on_device(start):  # Its gradient then needs no host read.
        return tuple(control_flow.scan(lambda now: step(*now), start, [], max(count, 0)))
    return while_loop(lambda left, *_: left > 0, step, start)
