"""When ops can be captured, and the state of the thread while they are."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.utils import _python_dispatch as dispatch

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
def without_caching_modes() -> Iterator[None]:
    """Hide ops from selective checkpointing, whose cache would keep a body's placeholders. It recomputes the call."""

    def swap(modes: Sequence[dispatch.TorchDispatchMode]) -> None:
        for _ in range(torch._C._len_torch_dispatch_stack()):
            torch._C._pop_torch_dispatch_stack(None)
        for mode in modes:
            torch._C._push_on_torch_dispatch_stack(mode)

    modes = dispatch._get_current_dispatch_mode_stack()
    with contextlib.ExitStack() as stack:
        if hidden := [mode for mode in modes if mode.ignore_compile_internals() and not mode.is_infra_mode()]:
            swap([mode for mode in modes if mode not in hidden])
            stack.callback(swap, modes)
        yield


@contextlib.contextmanager
def capturing(capture: "_XLAC.Capture") -> Iterator[None]:
    """Record this thread's ops in `capture`. Backward passes run on this thread too, so that they are included."""
    capture.enter()
    try:
        with isolated(), without_caching_modes(), torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        capture.leave()
