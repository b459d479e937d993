"""Marks a stretch of code, between two calls, as a composite."""

import contextlib
from collections.abc import Mapping

import torch
from torch import Tensor

from torch_xla import _markers
from torch_xla._attributes import check_attributes, check_name
from torch_xla._region import Call, can_record, isolated


class StableHLOCompositeBuilder:
    """One occurrence of the composite `name`: all that leads from `mark_inputs` to `mark_outputs`.

    Each is called once, and returns tensors that the caller must use in place of its arguments.
    """

    def __init__(self, name: str, attr: Mapping[str, object] | None = None, *, version: int = 1) -> None:
        self.name = check_name(name)
        self.attr = check_attributes(name, attr or {})
        self._version = version
        self._expected = "mark_inputs"
        self._operands: list[Tensor] = []
        self._call: Call | None = None
        self._mark: str | None = None
        self._cleanup = contextlib.ExitStack()

    def mark_inputs(self, *tensors: Tensor) -> Tensor | tuple[Tensor, ...]:
        """Return the tensors as the composite's body sees them."""
        self._check("mark_inputs", tensors, then="mark_outputs")
        marked = list(tensors)
        if _markers.wanted(tensors):
            self._mark = _markers.encode(self.name, self._version, self.attr)
            marked = torch.ops.lazuli.mark_inputs.default(marked, self._mark)
        elif can_record(tensors):
            self._operands, self._call = marked, Call(self.name, self._version, self.attr)
            marked = self._call.arguments = self._call.placeholders(tensors)
            self._cleanup.enter_context(isolated())
        return marked[0] if len(marked) == 1 else tuple(marked)

    def mark_outputs(self, *tensors: Tensor) -> Tensor | tuple[Tensor, ...]:
        """Return the composite's results."""
        self._cleanup.close()
        self._check("mark_outputs", tensors, then="nothing more")
        marked = list(tensors)
        if self._mark is not None:
            marked = torch.ops.lazuli.mark_outputs.default(marked, self._mark)
        elif self._call is not None:
            marked = self._call.finish(self._operands, tensors)
            self._operands, self._call = [], None
        return marked[0] if len(marked) == 1 else tuple(marked)

    def _check(self, method: str, tensors: tuple[object, ...], then: str) -> None:
        if self._expected != method:
            raise RuntimeError(f"the builder for {self.name} expected {self._expected}, but {method} was called")
        if not tensors or not all(isinstance(tensor, Tensor) for tensor in tensors):
            kinds = [type(tensor).__name__ for tensor in tensors]
            raise ValueError(f"{method} of {self.name} expected one or more tensors, but got {kinds}")
        self._expected = then
