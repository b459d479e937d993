"""The end of a step: an explicit `sync`, or an optimizer's step in a program that never syncs."""

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence

import torch

from torch_xla import _XLAC
from torch_xla._src.util import outside_dynamo


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.closures: list[tuple[Callable[..., object], Sequence[object]]] = []


_thread = _ThreadState()
_explicit_syncs = 0
_syncs_at_last_step: weakref.WeakKeyDictionary[torch.optim.Optimizer, int] = weakref.WeakKeyDictionary()


@outside_dynamo
def sync(wait: bool = False, reset_scope: bool = True) -> None:
    """End the step: launch all pending work as one graph, then run the step closures.

    It returns while the graph runs, unless `wait` is true. `reset_scope` is accepted, and has no effect.
    """
    end_step(wait, "torch_xla.sync()")


def end_step(wait: bool, cause: str) -> None:
    """End the step on an explicit request. `cause` appears in explanations of compiles."""
    global _explicit_syncs
    _explicit_syncs += 1
    _launch(wait, cause)


def _launch(wait: bool, cause: str) -> None:
    _XLAC.sync(bool(wait), cause)
    closures, _thread.closures = _thread.closures, []
    for closure, args in closures:
        closure(*args)


def add_step_closure(closure: Callable[..., object], args: Sequence[object] = (), run_async: bool = False) -> None:
    """Call `closure(*args)` when this step ends, so that it can read tensors without forcing an early launch.

    Closures always run on the thread that ends the step, in order, whatever `run_async` says.
    """
    _thread.closures.append((closure, args))


def drop_closures() -> None:
    """Forget the closures of this thread's step, which has failed."""
    _thread.closures.clear()


def pending_closures() -> int:
    """Return how many closures wait for the end of this thread's step."""
    return len(_thread.closures)


def sync_if_overdue(optimizer: torch.optim.Optimizer) -> None:
    """End the step if the program has not synced since this optimizer's previous step."""
    if _XLAC.in_bad_fork() or not _XLAC.anything_pending():
        return
    if _syncs_at_last_step.get(optimizer) == _explicit_syncs:
        _launch(wait=False, cause="optimizer.step() in a loop that does not sync")
    _syncs_at_last_step[optimizer] = _explicit_syncs


def optimization_barrier_(tensors: Iterable[torch.Tensor]) -> None:
    """Put an optimization barrier on `tensors`, in place: XLA neither merges nor moves work across it."""
    # `.data` has its own version counter, so tensors that autograd has saved stay valid.
    values = [tensor.data for tensor in tensors]
    if values:
        for value, fenced in zip(values, torch.ops.lazuli.optimization_barrier(values), strict=True):
            value.copy_(fenced)
