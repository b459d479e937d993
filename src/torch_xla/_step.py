"""The end of a step: an explicit `sync`, or an optimizer's step in a program that never syncs."""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

import torch

from torch_xla import _XLAC

P = ParamSpec("P")
R = TypeVar("R")


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.closures: list[tuple[Callable[..., object], Sequence[object]]] = []


_thread = _ThreadState()
_explicit_syncs = 0
inside_region = False  # Of `torch_xla.compile`, which ends its own step.
_syncs_at_last_step: weakref.WeakKeyDictionary[torch.optim.Optimizer, int] = weakref.WeakKeyDictionary()


def outside_dynamo(function: Callable[P, R]) -> Callable[P, R]:
    """Make `torch.compile` break its graph at the function. Unlike `torch.compiler.disable`, this imports nothing."""
    disabled = torch._disable_dynamo(function)  # Imports Dynamo at its first call.  # type: ignore[attr-defined]

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return wrapper


@outside_dynamo
def sync(wait: bool = False, reset_scope: bool = True) -> None:
    """End the step: launch all pending work as one graph, then run the step closures.

    It returns while the graph runs, unless `wait` is true. `reset_scope` is accepted, and has no effect.
    """
    end_step(wait, "torch_xla.sync()")


def end_step(wait: bool, cause: str) -> None:
    """End the step at the program's request."""
    global _explicit_syncs
    _explicit_syncs += 1
    _launch(wait, cause)


def _launch(wait: bool, cause: str) -> None:
    _XLAC.sync(bool(wait), cause)
    closures, _thread.closures = _thread.closures, []
    for closure, args in closures:
        closure(*args)


def add_step_closure(closure: Callable[..., object], args: Sequence[object] = (), run_async: bool = False) -> None:
    """Call `closure(*args)` when this step ends, so that it can read tensors without cutting the graph.

    Closures always run on the thread that ends the step, in order, whatever `run_async` says.
    """
    _thread.closures.append((closure, args))


def after_optimizer_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """End the step if no `sync` has come since this optimizer's previous one."""
    if torch.compiler.is_compiling() or inside_region or _XLAC.in_bad_fork() or not _XLAC.anything_pending():
        return
    if _syncs_at_last_step.get(optimizer) == _explicit_syncs:
        _launch(wait=False, cause="optimizer.step() in a loop that does not sync")
    _syncs_at_last_step[optimizer] = _explicit_syncs
