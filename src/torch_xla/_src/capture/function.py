"""A function that was recorded on placeholders, and is one node to autograd.

Composites, branches, loops and the graphs of `torch.compile` are all such functions. The body's own autograd graph is
kept, and is differentiated when a backward pass comes, for just the results that have a gradient by then. So it decides
what eager's would: which gradients stay undefined, and which writes to saved tensors are errors. A derivative is a
recorded function too, and so has derivatives of its own. No Python code of the user's runs twice.
"""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from torch_xla import _XLAC
from torch_xla._src.capture.context import capturing
from torch_xla._src.capture.transforms import Gradients, on_plain_tensors
from torch_xla._src.util import outside_dynamo

Keys = Mapping[int, int]  # The random key to use for each recorded one.
Mask = tuple[bool, ...]  # Which results have a gradient.
Edge = tuple[Any, int]  # A node of autograd's, and which of its results is meant.


def mask_of(grads: Gradients) -> Mask:
    """Return which gradients are defined."""
    return tuple(each is not None for each in grads)


def defined(grads: Gradients) -> list[Tensor]:
    """Return the gradients that are defined."""
    return [each for each in grads if each is not None]


def spread(tensors: Iterable[Tensor], mask: Iterable[bool]) -> list[Tensor | None]:
    """Undo `defined`."""
    remaining = iter(tensors)
    return [next(remaining) if has else None for has in mask]


def zeros_like(tensor: Tensor) -> Tensor:
    """Return contiguous zeros, which do not depend on the tensor."""
    return torch.zeros(tensor.shape, dtype=tensor.dtype, device="xla")


def dense(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return contiguous copies."""
    return [each.clone(memory_format=torch.contiguous_format) for each in tensors]


def edges_from(starts: Iterable[Edge]) -> set[Edge]:
    """Return all edges of the autograd graph that a backward pass from these would take."""
    found, waiting = set(), list(starts)
    while waiting:
        if (edge := waiting.pop())[0] is not None and edge not in found:
            found.add(edge)
            waiting += edge[0].next_functions
    return found


def _may_save_tensors(kind: type) -> bool:
    return kind.__name__ == "CppFunction" or any(name.startswith("_raw_saved_") for name in dir(kind))


class Function:
    """Set `arguments`, record the body on them, and call `end`. Unless a subclass differs, a call repeats its ops."""

    saves_all = False  # Whether a write to any operand or residual before the backward pass is an error.

    def __init__(self, name: str, capture: "_XLAC.Capture | None" = None) -> None:
        self.name, self.capture = name, capture or _XLAC.Capture(name)
        self.arguments: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self.leaves: list[Tensor] = []  # What stands for each operand in the body's autograd graph.
        # (leaf inside the body, outer tensor) for each tensor that the body closes over and that needs a gradient.
        self.closed_over: list[tuple[Tensor, Tensor]] = []
        self.differentiable: list[bool] = []  # For each result.
        self._independent: dict[Mask, Mask] = {}

    def placeholders(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """Return a placeholder for each operand."""
        wanted = torch.is_grad_enabled()
        return [self.capture.argument(each).requires_grad_(wanted and each.requires_grad) for each in operands]

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Let the body's tensors be used. At other times, that means that one has leaked."""
        was_open = self.capture.set_open(True)
        try:
            yield
        finally:
            self.capture.set_open(was_open)

    def end(self, outputs: Sequence[Tensor], contiguous: bool = False) -> None:
        """End the body."""
        self.returned = list(outputs)  # What stands for each result in the body's autograd graph.
        self.leaves = self.leaves or self.arguments
        # A copy or a view gives even a closed-over tensor that is returned as is an edge for `cut_gradients`.
        self.outputs = dense(outputs) if contiguous else [t.view_as(t) if t.requires_grad else t for t in outputs]
        self.checks = self.capture.take_checks()
        self.closed_over = [*self.closed_over, *self.capture.cut_gradients(self.inputs, self.outputs)]
        self._edges = [get_gradient_edge(each) if each.grad_fn else None for each in self.outputs]
        self.differentiable = [each is not None for each in self._edges]

    @property
    def inputs(self) -> list[Tensor]:
        """The leaves of the operands, then those of the closed-over tensors."""
        return [*self.leaves, *(inner for inner, _ in self.closed_over)]

    def __call__(self, operands: Sequence[Tensor], keys: Keys | None = None) -> list[Tensor]:
        if not (torch.is_grad_enabled() and any(self.differentiable)):
            return self.forward(operands, keys or {})[0]
        return list(_apply(self, keys or {}, *operands, *(outer for _, outer in self.closed_over)))

    def forward(self, operands: Sequence[Tensor], keys: Keys) -> tuple[list[Tensor], "_XLAC.SavedTensors"]:
        """Record a call. Return its results, and the residuals, which spare the backward pass some work."""
        with self.opened():
            results = self.capture.inline(self.arguments, self.outputs, self.checks, operands, keys)
        return results, _XLAC.SavedTensors(())

    def backward(self, call: "Call", grads: Gradients) -> Gradients:
        """Record a call's backward pass. Return a gradient, or None, for each of the `inputs`."""
        return Derivative(self, grads).apply(grads, call.operands(), call.keys)

    def roots(self, mask: Mask) -> list[GradientEdge]:
        """Return where a backward pass from these results enters the body's autograd graph."""
        return [edge for edge, has in zip(self._edges, mask, strict=True) if has and edge is not None]

    def stand_ins(self, position: int) -> list[Tensor]:
        """Return the body's tensors for an operand, or after those for a result."""
        return [[*self.leaves, *self.returned][position]]

    def gradients(self, incoming: Gradients) -> Gradients:
        """Differentiate the body. The ops go to whichever capture this thread is in."""
        grads = [grad for grad, edge in zip(incoming, self._edges, strict=True) if grad is not None and edge]
        return self._differentiate(self.roots(mask_of(incoming)), grads)

    def _differentiate(self, roots: Sequence[GradientEdge], grads: Sequence[Tensor]) -> Gradients:
        inputs = self.inputs
        if not roots:
            return [None] * len(inputs)
        leaves, higher = [each for each in inputs if each.requires_grad], torch.is_grad_enabled()
        found = torch.autograd.grad(roots, leaves, grads, retain_graph=True, create_graph=higher, allow_unused=True)
        return spread(found, (each.requires_grad for each in inputs))

    def check_writes(self, mask: Mask, written: Sequence[int]) -> None:
        """Raise autograd's error if the backward pass needs an operand or a result that has been written since."""
        stale, roots = tuple(tensor for each in written for tensor in self.stand_ins(each)), self.roots(mask)
        with self.opened(), capturing(self.capture), torch.no_grad():
            types = [edge.node._input_metadata[edge.output_nr] for edge in roots]
            with torch.autograd.grad_mode._unsafe_preserve_version_counter(stale):
                torch.autograd.graph.increment_version(stale)
                self._differentiate(roots, [torch.zeros(each.shape, dtype=each.dtype, device="xla") for each in types])
        self.capture.take_checks()

    def independent_of(self, mask: Mask) -> Mask:
        """Return the other results that can still be differentiated when the graph behind these has been freed."""

        def saving_nodes(results: Mask) -> set[Any]:
            edges = edges_from((edge.node, edge.output_nr) for edge in self.roots(results))
            saving = set(filter(_may_save_tensors, {type(node) for node, _ in edges}))
            return {node for node, _ in edges if type(node) in saving}

        if mask not in self._independent:
            others = [wanted and not has for wanted, has in zip(self.differentiable, mask, strict=True)]
            freed = saving_nodes(mask) if any(others) else set()
            self._independent[mask] = tuple(
                is_other and freed.isdisjoint(saving_nodes(tuple(i == index for i in range(len(mask)))))
                for index, is_other in enumerate(others)
            )
        return self._independent[mask]


class Derivative(Function):
    """The backward pass of a function, for gradients like these. It takes the defined ones, then values for `given`.

    Those are tensors of the function's body, by default its arguments. What else it needs, it computes again.
    """

    def __init__(self, function: Function, grads: Gradients, given: Sequence[Tensor] | None = None) -> None:
        super().__init__(f"the backward pass of {function.name}", function.capture)
        incoming = self.placeholders(defined(grads))
        self.arguments = [*incoming, *(function.arguments if given is None else given)]
        self.leaves, self.closed_over = [*incoming, *function.leaves], function.closed_over
        with self.opened(), capturing(self.capture):
            found = function.gradients(spread(incoming, mask_of(grads)))
            self.end(defined(found))
        self.reached = mask_of(found)

    def apply(self, grads: Gradients, given: Sequence[Tensor], keys: Keys | None = None) -> list[Tensor | None]:
        """Return a gradient, or None, for each of the function's `inputs`."""
        return spread(self([*defined(grads), *given], keys), self.reached)


class Call:
    """What one call keeps for its backward passes. `residuals` is None once the first has freed them."""

    def __init__(self, function: Function, keys: Keys) -> None:
        self.function, self.keys = function, keys
        self.snapshot: _XLAC.Snapshot
        self.residuals: _XLAC.SavedTensors | None = None
        self.is_saved: Sequence[bool] = ()  # For each operand, if autograd saves any. The snapshot has the others.
        self.unpacked: Sequence[Tensor] = ()
        self.unfreed: Mask = tuple(function.differentiable)

    def operands(self) -> Sequence[Tensor]:
        """Return the operands as they were at the call."""
        sources = iter(self.snapshot.operands()), iter(self.unpacked)
        return [next(sources[is_saved]) for is_saved in self.is_saved] or list(sources[0])


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Function, keys: Keys, *tensors: Tensor) -> tuple[Tensor, ...]:
        operands = tensors[: len(function.arguments)]
        results, residuals = function.forward(operands, keys)
        ctx.call = call = Call(function, keys)
        if function.saves_all or torch._C._autograd._top_saved_tensors_default_hooks(False) is not None:
            # Such hooks are there to free memory, which they could not do for weights.
            call.is_saved = [function.saves_all or not (each.is_leaf and each.requires_grad) for each in operands]
            ctx.save_for_backward(*itertools.compress(operands, call.is_saved), *residuals.tensors)
            call.snapshot = _XLAC.Snapshot(
                [t for t, saved in zip(operands, call.is_saved, strict=True) if not saved], ()
            )
        else:
            call.snapshot, call.residuals = _XLAC.Snapshot(operands, results), residuals
        if not all(call.unfreed):
            ctx.mark_non_differentiable(*(each for each, has in zip(results, call.unfreed, strict=True) if not has))
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @outside_dynamo  # A compiled function may call `backward`.
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call: Call | None = ctx.call
        mask = mask_of(grads)
        if call is None or call.is_saved or any(a > b for a, b in zip(mask, call.unfreed, strict=True)):
            saved = ctx.saved_tensors  # This raises if an earlier backward pass has freed the graph.
            assert call is not None
            call, count = copy.copy(call), sum(call.is_saved)
            call.unpacked, call.residuals = saved[:count], _XLAC.SavedTensors(saved[count:])
        elif written := call.snapshot.written():
            call.function.check_writes(mask, written)
        found: Gradients = [None] * (len(ctx.needs_input_grad) - 2)
        if any(mask):
            found = on_plain_tensors(functools.partial(call.function.backward, call), grads)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            # The call holds the weights' present values, which could then not be updated in place.
            left = call.function.independent_of(mask) if any(mask) else (False,) * len(mask)
            call.unfreed, call.residuals = tuple(map(min, call.unfreed, left)), None
            if call.is_saved or not any(call.unfreed):
                ctx.call = None
        return None, None, *found


# Skips `Function.apply`'s scan of the arguments for functorch's wrappers, which `can_record` has ruled out.
_apply: Callable[..., tuple[Tensor, ...]] = super(torch.autograd.Function, _Node).apply
