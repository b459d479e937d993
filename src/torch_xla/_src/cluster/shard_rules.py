"""How DTensor may split the whole ops along one axis of a mesh. It chooses the way that moves least.

A way is written as the results' placements, and then the arguments': a number is the dimension that is sharded.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

_R, _P = "replicated", "partial"
_Way = tuple[Sequence[object], Sequence[object]]


def _linear(x: Any, *_: Any) -> Iterator[_Way]:
    last = x.ndim - 1
    yield from (([dim], [dim, _R, _R]) for dim in range(last))
    yield [last], [_R, 0, 0]
    yield [_P], [last, 1, _P]


def _linear_backward(grad: Any, *_: Any) -> Iterator[_Way]:
    last = grad.ndim - 1
    yield from (([dim, _P, _P], [dim, dim, _R]) for dim in range(last))
    yield [_P, 0, 0], [last, _R, 0]
    yield [last, 1, _R], [_R, last, 1]


def _rms_norm(x: Any, shape: list[int], *_: Any) -> Iterator[_Way]:
    yield from (([dim], [dim, _R]) for dim in range(x.ndim - len(shape)))


def _rms_norm_backward(grad: Any, x: Any, shape: list[int], *_: Any) -> Iterator[_Way]:
    yield from (([dim, _P], [dim, dim, _R]) for dim in range(x.ndim - len(shape)))


# With the results that a call has.
_RULES: dict[str, tuple[Callable[..., Iterator[_Way]], Callable[..., list[bool]]]] = {
    "linear": (_linear, lambda *_: [True]),
    "linear_backward": (_linear_backward, lambda *arguments: arguments[3]),
    "rms_norm": (_rms_norm, lambda *_: [True]),
    "rms_norm_backward": (_rms_norm_backward, lambda *arguments: [True, arguments[3] is not None]),
}


def register() -> None:
    """Give DTensor the rules."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
    from torch.distributed.tensor._op_schema import RuntimeSchemaInfo
    from torch.distributed.tensor.experimental import register_sharding

    def placement(word: object) -> Any:
        return Shard(word) if isinstance(word, int) else Replicate() if word == _R else Partial()

    def add(op: Any, rule: Callable[..., Iterator[_Way]], results_of: Callable[..., list[bool]]) -> None:
        tensors = [i for i, each in enumerate(op._schema.arguments) if "Tensor" in str(each.type)]

        def ways(*arguments: Any) -> list[tuple[list[Any], list[Any]]]:
            has_results, given = results_of(*arguments), [arguments[i] is not None for i in tensors]
            whole: _Way = [_R] * len(has_results), [_R] * len(given)
            return [
                (
                    [placement(word) if has else None for word, has in zip(results, has_results, strict=True)],
                    [placement(word) for word, has in zip(operands, given, strict=True) if has],
                )
                for results, operands in (whole, *rule(*arguments))
            ]

        register_sharding(op)(ways)
        # Every argument that is no tensor takes part in the key of DTensor's cache.
        DTensor._op_dispatcher.sharding_propagator.op_to_schema_info[op] = RuntimeSchemaInfo(0, needs_pytree=False)

    for name, parts in _RULES.items():
        add(getattr(torch.ops.lazuli, name).default, *parts)
