"""A function's forward and backward passes, captured once, after which each call is one graph node for each pass.

They are recorded on placeholders by the ordinary recorder, so autocast, composites and random draws behave as usual.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_xla import _XLAC
from torch_xla._src.capture.context import capturing, random_keys
from torch_xla._src.capture.function import Call, Function, Keys, Mask, defined, mask_of, spread
from torch_xla._src.capture.transforms import Gradients

Code = Callable[[Sequence[Tensor]], Sequence[object]]


class Unrepeatable(Exception):
    """The function has an effect that replaying its recorded ops would not reproduce."""


def _modes() -> tuple[object, ...]:
    depth = torch.autocast_increment_nesting()
    torch.autocast_decrement_nesting()
    autocasts = ((torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "xla"))
    return depth, torch.is_grad_enabled(), torch.is_inference_mode_enabled(), *autocasts


@contextlib.contextmanager
def _restoring_modes() -> Iterator[None]:
    """Restore the grad mode, autocast and the random state, even if the function raises."""
    generator = _XLAC.default_generator()
    with contextlib.ExitStack() as stack:
        stack.callback(generator.set_state, generator.get_state())
        stack.callback(torch._C._set_grad_enabled, torch.is_grad_enabled())
        for kind in ("cpu", "xla"):
            stack.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
            stack.callback(torch.set_autocast_dtype, kind, torch.get_autocast_dtype(kind))
        depth = torch.autocast_increment_nesting()
        try:
            yield
        finally:
            while torch.autocast_decrement_nesting() >= depth:
                pass
            while torch.autocast_increment_nesting() < depth:
                pass
            torch.autocast_decrement_nesting()


def _storages(tensors: Sequence[Tensor]) -> list[int]:
    return [_XLAC._xla_get_tensor_id(tensor) for tensor in tensors]


class _Backward(NamedTuple):
    """The backward pass for one mask of gradients."""

    recorded: "_XLAC.RecordedFunction"
    reached: Mask
    residuals: list[int]  # The positions of those that it takes.
    draws: int


class RecordedForwardBackward(Function):
    """`run` is equivalent to calling the code, for tensors and modes with the same `_XLAC.call_key`."""

    def __init__(self, code: Code, tensors: Sequence[Tensor]) -> None:
        super().__init__("a compiled function")
        self._code = code
        self._backwards: dict[Mask, _Backward] = {}
        self._harmless: set[object] = set()  # Writes between the two passes, for each mask.
        self._residuals: dict[int, tuple[int, Tensor]] = {}  # With their positions, by their content.
        try:
            with _restoring_modes():
                self._record(tensors)
        finally:
            self.capture.set_open(False)

    def _record(self, tensors: Sequence[Tensor]) -> None:
        generator = _XLAC.default_generator()
        self._start = generator.get_state()
        seed, offset, modes = generator.initial_seed(), generator.get_offset(), _modes()
        arguments = self.arguments = [self.capture.argument(tensor) for tensor in tensors]
        with capturing(self.capture):
            # Placeholders are read-only, and the code may write to its inputs.
            inputs = [each.clone().requires_grad_(tensors[i].requires_grad) for i, each in enumerate(arguments)]
            returned = list(self._code(inputs))
        draws = generator.get_offset() - offset
        if _modes() != modes or generator.initial_seed() != seed or draws < 0:
            raise Unrepeatable("it changes the gradient mode, autocast or the random state")

        outputs = [each for each in returned if isinstance(each, Tensor)]
        self._constants = [Tensor if isinstance(each, Tensor) else each for each in returned]
        self._written = [i for i, each in enumerate(inputs) if not _XLAC.same_content(each, arguments[i])]
        storages = _storages([*inputs, *outputs])
        if len(set(storages)) < len(storages):
            raise Unrepeatable("an output shares its memory with an input or another output")
        for i, (each, argument) in enumerate(zip(inputs, arguments, strict=True)):
            reshaped = each.shape != argument.shape or each.stride() != argument.stride()
            if reshaped or (i in self._written and (each.grad_fn or each.stride() != tensors[i].stride())):
                raise Unrepeatable("it reshapes an input, or writes to one that has gaps or needs a gradient")

        self.leaves = inputs
        with torch.enable_grad():
            self.end([*outputs, *(inputs[i].detach() for i in self._written)])
        generator.set_state(self._start)
        self._keys = random_keys(draws)
        self._backward_for(tuple(self.differentiable))  # It needs all residuals that any other does.
        results = [*self.returned, *(tensor for _, tensor in self._residuals.values())]
        self._forward = _XLAC.RecordedFunction(self.capture, arguments, results, self.checks, self._keys)
        if self._forward.saved():
            raise Unrepeatable("it uses a tensor from inside a composite")

    def _backward_for(self, mask: Mask) -> _Backward:
        if mask in self._backwards:
            return self._backwards[mask]
        capture, generator = _XLAC.Capture("the backward pass of a compiled function"), _XLAC.default_generator()
        incoming = [capture.argument(each) for each, has in zip(self.outputs, mask, strict=True) if has]
        with self.opened(), _restoring_modes(), capturing(capture), torch.autocast("xla", enabled=False):
            torch._C._set_grad_enabled(False)
            generator.set_state(self._start)
            keys, offset = random_keys(len(self._keys)), generator.get_offset()
            found = self.gradients(spread(incoming, mask))
            draws = generator.get_offset() - offset
            generator.set_offset(offset)
            keys += random_keys(draws)
            recorded = _XLAC.RecordedFunction(capture, incoming, defined(found), capture.take_checks(), keys)
        known = self._residuals
        positions = [known.setdefault(_XLAC.content_id(each), (len(known), each))[0] for each in recorded.saved()]
        return self._backwards.setdefault(mask, _Backward(recorded, mask_of(found), positions, draws))

    def run(self, tensors: Sequence[Tensor]) -> Sequence[object]:
        """Return what the code would, and write what it would write."""
        if self._written and self._writes_an_alias(tensors):
            return self._code(tensors)
        keys = dict(zip(self._keys, random_keys(len(self._keys)), strict=True))
        with contextlib.nullcontext() if torch.is_grad_enabled() else torch.set_grad_enabled(any(self.differentiable)):
            results = self(tensors, keys)
        if self._written:
            with torch.no_grad():
                torch._foreach_copy_([tensors[i] for i in self._written], results[-len(self._written) :])
        outputs = iter(results)
        return [next(outputs) if each is Tensor else each for each in self._constants]

    def _writes_an_alias(self, tensors: Sequence[Tensor]) -> bool:
        storages = _storages(tensors)
        return len(set(storages)) < len(storages) and any(storages.count(storages[i]) > 1 for i in self._written)

    def forward(self, operands: Sequence[Tensor], keys: Keys) -> tuple[list[Tensor], "_XLAC.SavedTensors"]:
        return self._forward.call_and_save(operands, list(keys.values()), len(self.outputs))

    def backward(self, call: Call, grads: Gradients) -> Gradients:
        if call.residuals is None or torch.is_grad_enabled():  # Residuals have no gradients.
            return super().backward(call, grads)
        recorded, reached, residuals, draws = self._backward_for(mask_of(grads))
        keys = [*call.keys.values(), *random_keys(draws)]
        return spread(recorded.call_with(defined(grads), call.residuals, residuals, keys), reached)

    def check_writes(self, mask: Mask, written: Sequence[int]) -> None:
        others = tuple(each for each in written if each not in self._written)
        if others and (mask, others) not in self._harmless:
            super().check_writes(mask, others)
            self._harmless.add((mask, others))
