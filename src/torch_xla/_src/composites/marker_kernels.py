"""Builds composites where marker ops meet real xla tensors: in any FX graph that runs, or in `xla::mark_tensor`."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_xla import _XLAC
from torch_xla._src.capture.context import can_record
from torch_xla._src.composites import known_ops, markers
from torch_xla._src.composites.attributes import check_attributes, check_name
from torch_xla._src.composites.builder import StableHLOCompositeBuilder
from torch_xla._src.composites.call import CompositeCall
from torch_xla._src.trees import tensors_in


class _Thread(threading.local):
    def __init__(self) -> None:
        self.endings: dict[str, Callable[[Sequence[Tensor]], list[Tensor]]] = {}  # By mark.
        self.one_by_one: dict[str, _OneByOne] = {}  # By id.


_thread = _Thread()


def _begin(tensors: Sequence[Tensor], mark: str) -> list[Tensor]:
    name, version, attributes, narrow = markers.decode(mark)
    if torch.is_grad_enabled():
        builder = StableHLOCompositeBuilder(name, attributes, version=version)
        builder._narrow_attributes = narrow
        _thread.endings[mark] = lambda outputs: tensors_in(builder.mark_outputs(*outputs))
        return tensors_in(builder.mark_inputs(*tensors))
    # AOTAutograd's forward graph returns values from inside the composite. So its body is recorded like any other ops,
    # and is then cut out. Those stay, as dead code unless something else uses them.
    operands = markers.copies([each.to("xla") for each in tensors])
    call = CompositeCall(name, version, attributes)
    call.arguments, call.narrow_attributes = operands, narrow
    _thread.endings[mark] = functools.partial(call.finish, operands)
    return markers.copies(operands)


def _end(tensors: Sequence[Tensor], mark: str) -> list[Tensor]:
    return _thread.endings.pop(mark, markers.copies)(tensors)


def _as_whole_op(result: Tensor, inputs: Sequence[Tensor], kind: str) -> Tensor:
    return result.clone() if (found := known_ops.replacement(result, inputs, kind)) is None else found


def _kernel(build: Any, otherwise: Any, keys: torch.DispatchKeySet, *args: object) -> Any:
    return build(*args) if can_record(tensors_in(args)) else otherwise.call_boxed(keys, *args)


def install() -> None:
    """Without these kernels, only our own backend and exporter would see the composites in a graph."""
    for name, build in (("mark_inputs", _begin), ("mark_outputs", _end), ("as_whole_op", _as_whole_op)):
        for key in ("AutogradXLA", "XLA"):
            general = torch.library.get_kernel(f"lazuli::{name}", key.replace("XLA", "CPU"))
            markers.library.impl(name, functools.partial(_kernel, build, general), key, with_keyset=True)


class _OneByOne:
    """Nothing says which output is the last, so each makes the composite anew, and the earlier ones move over to it."""

    def __init__(self, name: str) -> None:
        self.name, self.capture = check_name(name), _XLAC.Capture(name)
        self.attributes: dict[str, object] = {}
        self.inputs: dict[int, tuple[Tensor, Tensor]] = {}  # By position, the tensor outside and the one inside.
        self.outputs: dict[int, Tensor] = {}
        self.results: dict[int, torch.utils.weak.TensorWeakRef] = {}

    def mark(self, x: Tensor, position: int, is_input: bool) -> Tensor:
        call = CompositeCall(self.name, 1, self.attributes, self.capture)
        if is_input:
            self.inputs[position] = x, call.placeholders([x])[0]
            return self.inputs[position][1]
        self.outputs[position] = x
        call.arguments, call.narrow_attributes = [self.inputs[i][1] for i in sorted(self.inputs)], True
        order = sorted(self.outputs)
        made = call.finish([self.inputs[i][0] for i in sorted(self.inputs)], [self.outputs[i] for i in order])
        self.capture.set_open(True)
        if call.closed_over and len(order) > 1:
            raise NotImplementedError(f"{self.name} has several outputs, so mark each tensor that needs a gradient")
        for earlier, reference in self.results.items():
            if (result := reference()) is not None:
                result.data.copy_(made[order.index(earlier)].detach())
        self.results[position] = torch.utils.weak.TensorWeakRef(made[order.index(position)])
        return made[order.index(position)]


def mark_tensor(x: Tensor, name: str, pos: int, id: str, is_input: bool, attr: Any = None) -> Tensor:
    """The kernel of `torch.ops.xla.mark_tensor`. `attr` is a dict, or its items."""
    if not can_record([x]):
        return x.clone()
    if is_input:
        _thread.one_by_one = {key: each for key, each in _thread.one_by_one.items() if not each.outputs}
        if id not in _thread.one_by_one:
            _thread.one_by_one[id] = _OneByOne(name)
    elif id not in _thread.one_by_one:
        raise RuntimeError(f"mark_tensor expected an input of {name} with the id {id!r} before its output")
    composite = _thread.one_by_one[id]
    composite.attributes |= check_attributes(name, dict(attr or {}))
    return composite.mark(x, pos, is_input)
