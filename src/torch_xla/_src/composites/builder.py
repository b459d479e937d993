"""Makes the code between two calls a composite."""

import contextlib
from collections.abc import Mapping

import torch
from torch import Tensor

from torch_xla import _XLAC
from torch_xla._src.capture.context import can_record, isolated
from torch_xla._src.composites import markers
from torch_xla._src.composites.attributes import check_attributes, check_name
from torch_xla._src.composites.call import CompositeCall


class StableHLOCompositeBuilder:
    """One occurrence of the composite `name`: the ops between `mark_inputs` and `mark_outputs`.

    Each method is called once, and returns tensors that the caller must use in place of its arguments. The body may
    write to a marked input that needs no gradient. As in PyTorch/XLA, floats are `f32`, and lists of numbers `dense`.
    """

    def __init__(self, name: str, attr: Mapping[str, object] | None = None, *, version: int = 1) -> None:
        self.name = check_name(name)
        self.attr = check_attributes(name, attr or {})
        self._version = version
        self._narrow_attributes = True
        self._expected = "mark_inputs"
        self._operands: list[Tensor] = []
        self._inputs: list[Tensor] = []  # Copies of the placeholders, which the body may write.
        self._call: CompositeCall | None = None
        self._mark: str | None = None
        self._versions: tuple[int, ...] = ()  # Of the inputs, while they are traced.
        self._cleanup = contextlib.ExitStack()

    def mark_inputs(self, *tensors: Tensor) -> Tensor | tuple[Tensor, ...]:
        """Start the composite, and return the tensors that its body must use."""
        self._check("mark_inputs", tensors, then="mark_outputs")
        marked = list(tensors)
        if markers.wanted(tensors):
            self._mark = markers.encode(self.name, self._version, self.attr, self._narrow_attributes)
            self._operands = marked
            marked = self._inputs = list(torch.ops.lazuli.mark_inputs.default(marked, self._mark))
            self._versions = markers.versions(marked)
        elif can_record(tensors):
            self._operands, self._call = marked, CompositeCall(self.name, self._version, self.attr)
            self._call.arguments = self._call.placeholders(tensors)
            self._call.narrow_attributes = self._narrow_attributes
            marked = self._inputs = [each if each.requires_grad else each.clone() for each in self._call.arguments]
            self._cleanup.enter_context(isolated())
        return marked[0] if len(marked) == 1 else tuple(marked)

    def mark_outputs(self, *tensors: Tensor) -> Tensor | tuple[Tensor, ...]:
        """End the composite, and return its results."""
        self._cleanup.close()
        self._check("mark_outputs", tensors, then="nothing more")
        marked = list(tensors)
        if self._inputs:
            marked = self._finish(marked)[: len(tensors)]
            self._operands, self._inputs, self._call = [], [], None
        return marked[0] if len(marked) == 1 else tuple(marked)

    def _finish(self, outputs: list[Tensor]) -> list[Tensor]:
        """An input that the body has written is among the results, last if it is no output, and is written outside."""
        if self._call is None:
            kept = [old == new for old, new in zip(self._versions, markers.versions(self._inputs), strict=True)]
        else:
            kept = list(map(_XLAC.same_content, self._call.arguments, self._inputs))
        written = []
        for operand, now, is_kept in zip(self._operands, self._inputs, kept, strict=True):
            if not is_kept:
                outputs += [] if any(each is now for each in outputs) else [now]
                written.append((operand, next(i for i, each in enumerate(outputs) if each is now)))
        if self._call is None:
            results = list(torch.ops.lazuli.mark_outputs.default(outputs, self._mark))
        else:
            saved = [each if is_kept else each.clone() for each, is_kept in zip(self._operands, kept, strict=True)]
            results = self._call.finish(saved, outputs)
        for operand, index in written:
            results[index] = operand.copy_(results[index])
        return results

    def _check(self, method: str, tensors: tuple[object, ...], then: str) -> None:
        if self._expected != method:
            raise RuntimeError(f"the builder for {self.name} expected {self._expected}, but {method} was called")
        if not tensors or not all(isinstance(tensor, Tensor) for tensor in tensors):
            kinds = [type(tensor).__name__ for tensor in tensors]
            raise ValueError(f"{method} of {self.name} expected one or more tensors, but got {kinds}")
        self._expected = then
