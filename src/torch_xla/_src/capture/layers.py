"""`scan_layers`: records each layer, and makes a loop of each stretch of layers whose graphs are equal."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.modules import module as modules

from torch_xla import _XLAC
from torch_xla._src.capture import control_flow
from torch_xla._src.capture.function import Derivative, Function
from torch_xla._src.capture.loops import recomputes, stays_on_device
from torch_xla._src.trees import tensors_in, with_tensors
from torch_xla._src.util import T, outside_dynamo

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def _has_hooks(layer: nn.Module) -> bool:
    own = (getattr(each, name) for each in layer.modules() for name in _HOOKS)
    return any(own) or any(getattr(modules, f"_global{name}") for name in _HOOKS)


class _Layer:
    """`body` takes the input's tensors and the `state`, and returns the result's, then the buffers that it writes."""

    def __init__(self, layer: nn.Module, state: dict[str, Tensor], model: object) -> None:
        given, self.state = tensors_in(model), list(state.values())
        written: list[str] = []

        def run(arguments: Sequence[Tensor]) -> list[Tensor]:
            inner = dict(zip(state, arguments[len(given) :], strict=True))
            tensors = inner | {name: inner[name].clone() for name, _ in layer.named_buffers()}
            self.result = torch.func.functional_call(layer, tensors, (with_tensors(model, arguments),))
            written.extend(name for name in state if not _XLAC.same_content(tensors[name], inner[name]))
            return [*tensors_in(self.result), *(tensors[name].detach() for name in written)]

        (self.body,) = control_flow.record_bodies("scan_layers", [run], [*given, *self.state], len(given))
        self.written = [state[name] for name in written]
        self.identity = _identity_of(self.body), list(map(list(state).index, written))


def _identity_of(body: Function) -> object:
    """Equal for bodies that compute the same values and gradients."""
    with body.opened(), torch.no_grad(), torch.autocast("xla", enabled=False):
        backward = Derivative(body, body.outputs)
        graphs = [body.capture.identity(each.arguments, each.outputs, each.checks) for each in (body, backward)]
    return graphs, backward.reached, [get_gradient_edge(outer)[:2] for _, outer in body.closed_over]


def _record(layer: nn.Module, model: object) -> _Layer | None:
    """Return None if the layer needs tensors with values: for its hooks, or to keep in an attribute."""
    state = dict(layer.named_parameters()) | dict(layer.named_buffers())
    if _has_hooks(layer) or not stays_on_device(tensors_in(model), state):
        return None
    attributes = [(vars(each), dict(vars(each))) for each in layer.modules()]
    recorded = _Layer(layer, state, model)
    changed = [value for now, before in attributes for name, value in now.items() if value is not before.get(name)]
    if not tensors_in(changed):
        return recorded
    for now, before in attributes:
        now.clear()
        now.update(before)
    return None


def _run(stretch: Sequence[_Layer], data: Any, recompute: bool) -> Any:
    if not stretch:
        return data
    first, carry, count = stretch[0], tensors_in(data), len(tensors_in(stretch[0].result))
    if len(stretch) == 1:
        results = first.body([*carry, *first.state])
        rows: Sequence[Sequence[Tensor]] = [results[count:]]
    else:
        stacked = [torch.stack(column) for column in zip(*(each.state for each in stretch), strict=True)]
        results = control_flow.scan(first.body, carry, stacked, len(stretch), recompute)
        rows = list(zip(*results[count:], strict=True))
    if first.written:
        targets = [tensor for each in stretch for tensor in each.written]
        torch._foreach_copy_(targets, list(itertools.chain(*rows)))
    return with_tensors(stretch[-1].result, results[:count])


def _continues(stretch: Sequence[_Layer], layer: _Layer) -> bool:
    """A layer that uses a buffer which an earlier one writes must wait for that."""
    written = {_XLAC._xla_get_tensor_id(tensor) for each in stretch for tensor in each.written}
    return layer.identity == stretch[0].identity and written.isdisjoint(map(_XLAC._xla_get_tensor_id, layer.state))


@outside_dynamo
def scan_layers(
    layers: Iterable[nn.Module],
    input_data: T,
    partition_fn: Callable[..., object] | None = None,
    is_layer_pure: bool = False,
) -> T:
    """Run the layers in turn. Each stretch of them that records the same ops is one loop. The rest is as for `scan`.

    A layer that has hooks, or keeps a tensor in an attribute, runs outside any loop.
    """
    stretch: list[_Layer] = []
    for layer in layers:
        recorded = _record(layer, stretch[-1].result if stretch else input_data)
        if stretch and (recorded is None or not _continues(stretch, recorded)):
            input_data, stretch = _run(stretch, input_data, recomputes(partition_fn)), []
        if recorded is None:
            input_data = layer(input_data)
        else:
            stretch.append(recorded)
    result: T = _run(stretch, input_data, recomputes(partition_fn))
    return result
