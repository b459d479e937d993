"""A function's forward and backward passes, captured once, after which each call is one graph node for each pass.

They are recorded on placeholders by the ordinary recorder, so autocast, composites and random draws behave as usual.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from torch_xla import _XLAC
from torch_xla._src.capture.context import capturing, random_keys
from torch_xla._src.util import gradients_of

Function = Callable[[Sequence[Tensor]], Sequence[object]]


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


class RecordedForwardBackward:
    """Equivalent to calling the function, for tensors and modes with the same `_XLAC.call_key`."""

    def __init__(self, function: Function, tensors: Sequence[Tensor]) -> None:
        self._function = function
        forward = _XLAC.Capture("a compiled function")
        try:
            with _restoring_modes():
                self._record(forward, tensors)
        finally:
            forward.set_open(False)

    def _record(self, forward: "_XLAC.Capture", tensors: Sequence[Tensor]) -> None:
        generator = _XLAC.default_generator()
        start, seed, offset, modes = generator.get_state(), generator.initial_seed(), generator.get_offset(), _modes()
        arguments = [forward.argument(tensor) for tensor in tensors]
        with capturing(forward):
            # Placeholders are read-only, and the function may write to its inputs.
            inputs = [each.clone().requires_grad_(tensors[i].requires_grad) for i, each in enumerate(arguments)]
            returned = list(self._function(inputs))
        self._forward_draws = generator.get_offset() - offset
        if _modes() != modes or generator.initial_seed() != seed or self._forward_draws < 0:
            raise Unrepeatable("it changes the gradient mode, autocast or the random state")

        outputs = [each for each in returned if isinstance(each, Tensor)]
        self._returned = [Tensor if isinstance(each, Tensor) else each for each in returned]
        self._written = [i for i, each in enumerate(inputs) if not _XLAC.same_content(each, arguments[i])]
        self._differentiable = [each.requires_grad for each in outputs]
        self._like = [(each.shape, each.dtype) for each in outputs]
        storages = _storages([*inputs, *outputs])
        if len(set(storages)) < len(storages):
            raise Unrepeatable("an output shares its memory with an input or another output")
        for i, (each, argument) in enumerate(zip(inputs, arguments, strict=True)):
            reshaped = each.shape != argument.shape or each.stride() != argument.stride()
            if reshaped or (i in self._written and (each.grad_fn or each.stride() != tensors[i].stride())):
                raise Unrepeatable("it reshapes an input, or writes to one that has gaps or needs a gradient")

        backward = _XLAC.Capture("the backward pass of a compiled function")
        incoming = [backward.argument(each) for each in outputs if each.requires_grad]
        gradients: list[Tensor | None] = [None] * len(inputs)
        if incoming:
            with capturing(backward), torch.autocast("xla", enabled=False):
                gradients = gradients_of(outputs, inputs, incoming)
        self._has_gradient = [each is not None for each in gradients]
        self._backward_draws = generator.get_offset() - offset - self._forward_draws
        generator.set_state(start)
        keys = random_keys(self._forward_draws + self._backward_draws)
        self._backward = _XLAC.RecordedFunction(
            backward, incoming, [each for each in gradients if each is not None], keys
        )
        results = [*outputs, *(inputs[i] for i in self._written), *self._backward.saved()]
        self._forward = _XLAC.RecordedFunction(forward, arguments, results, keys)
        if self._forward.saved():
            raise Unrepeatable("it uses a tensor from inside a composite")

    def __call__(self, tensors: Sequence[Tensor]) -> Sequence[object]:
        if self._written and self._writes_an_alias(tensors):
            return self._function(tensors)
        count = len(self._differentiable)
        if any(self._differentiable):
            with contextlib.nullcontext() if torch.is_grad_enabled() else torch.enable_grad():
                results: Sequence[Tensor] = _apply(self, *tensors)
        else:
            results = self._forward(tensors, random_keys(self._forward_draws))
        if self._written:
            with torch.no_grad():
                torch._foreach_copy_([tensors[i] for i in self._written], list(results[count:]))
        outputs = iter(results)
        return [next(outputs) if each is Tensor else each for each in self._returned]

    def _writes_an_alias(self, tensors: Sequence[Tensor]) -> bool:
        storages = _storages(tensors)
        return len(set(storages)) < len(storages) and any(storages.count(storages[i]) > 1 for i in self._written)


class _AutogradNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: RecordedForwardBackward, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.call, ctx.keys = call, random_keys(call._forward_draws)
        results, ctx.kept = call._forward.call_and_save(tensors, ctx.keys, len(call._like) + len(call._written))
        if torch._C._autograd._top_saved_tensors_default_hooks(False) is not None:
            ctx.save_for_backward(*ctx.kept.tensors)
            ctx.kept = None
        if constants := [each for each, wanted in zip_longest(results, call._differentiable) if not wanted]:
            ctx.mark_non_differentiable(*constants)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("torch.compile with the backend 'openxla' does not support create_graph=True")
        call: RecordedForwardBackward = ctx.call
        incoming = [
            torch.zeros(shape, dtype=dtype, device="xla") if grad is None else grad
            for grad, (shape, dtype), wanted in zip(grads, call._like, call._differentiable, strict=False)
            if wanted
        ]
        saved = ctx.saved_tensors  # This raises if an earlier backward pass has freed the graph.
        kept = ctx.kept or _XLAC.SavedTensors(saved)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.kept = None
        found = iter(call._backward.call_with(incoming, kept, ctx.keys + random_keys(call._backward_draws)))
        return None, *[next(found) if has else None for has in call._has_gradient]


# Skips `Function.apply`'s scan of the arguments for functorch's wrappers, which `can_record` has ruled out.
_apply: Callable[..., tuple[Tensor, ...]] = super(torch.autograd.Function, _AutogradNode).apply
