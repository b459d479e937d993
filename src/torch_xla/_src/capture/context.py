"""When ops can be captured, and the state of the thread while they are."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torch_xla import _XLAC


def is_transformed() -> bool:
    """Return whether a tracer, a functorch transform or forward AD is active, each of which must see every op."""
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._is_tracing()
    )


def can_record(tensors: Sequence[Tensor]) -> bool:
    """Return whether these are plain xla tensors, and their ops may be recorded as one."""
    return (
        any(tensor.device.type == "xla" for tensor in tensors)
        and all(type(tensor) in (Tensor, torch.nn.Parameter) for tensor in tensors)
        and not is_transformed()
    )


def random_keys(count: int) -> list[int]:
    """Draw this many keys from the device's default generator."""
    return [_XLAC.next_random_key() for _ in range(count)]


def _detach(tensor: Tensor) -> Tensor:
    return tensor.detach()


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Disable autocast's cast cache and outer saved-tensor hooks, through which a captured tensor would escape."""
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        if torch._C._autograd._top_saved_tensors_default_hooks(False) is not None:
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_detach, _detach))
        yield


@contextlib.contextmanager
def capturing(capture: "_XLAC.Capture") -> Iterator[None]:
    """Record this thread's ops in `capture`. Backward passes run on this thread too, so that they are included."""
    capture.enter()
    try:
        with isolated(), torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        capture.leave()
