"""What a CUDA script calls on `torch` and on tensors, and PyTorch keeps for the devices that it was built for."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_xla import _XLAC
from torch_xla._src import config
from torch_xla._src.patches.import_hooks import wrap
from torch_xla._src.runtime import device_module, devices
from torch_xla._src.runtime.devices import DeviceLike

_EXTENSION_DEVICE = 12, 0  # DLPack's code for a device that it does not know, and its index.
_DTYPES = (
    *("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"),
    *("complex64", "complex128", "uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2"),
)


def _exchange_device(index: int) -> int:
    device_module.device(index)
    return device_module.current_device()


def _default_generator(index: int) -> torch.Generator:
    device_module.device(index)
    return _XLAC.default_generator()


# By their names in `torch._C`.
_ANSWERS: dict[str, Callable[..., object]] = {
    "_get_accelerator": lambda *_, **__: torch.device("xla"),
    "_accelerator_getAccelerator": lambda: torch.device("xla"),
    "_accelerator_getDeviceIndex": device_module.current_device,
    "_accelerator_setDeviceIndex": device_module.device,
    "_accelerator_exchangeDevice": _exchange_device,
    "_accelerator_maybeExchangeDevice": _exchange_device,
    "_accelerator_getDeviceCapability": lambda _: {"supported_dtypes": {getattr(torch, name) for name in _DTYPES}},
    "_accelerator_getDefaultGenerator": _default_generator,
    "_accelerator_getStream": lambda index: torch.Stream(devices.resolve(index)),
    "_accelerator_setStream": device_module.set_stream,
    "_accelerator_synchronizeDevice": device_module.synchronize,
    "_accelerator_isAllocatorInitialized": lambda: True,
    "_accelerator_emptyCache": device_module.empty_cache,
    "_accelerator_emptyHostCache": lambda: None,
    "_accelerator_getDeviceStats": device_module.memory_stats,
    "_accelerator_getMemoryInfo": device_module.mem_get_info,
    "_accelerator_resetPeakStats": device_module.reset_peak_memory_stats,
    "_accelerator_resetAccumulatedStats": device_module.set_device,  # No statistic accumulates.
}


def is_chosen() -> bool:
    """Return whether the device is the program's accelerator. Programs may set the variable after their imports."""
    return bool(config.getenv(config.PLATFORM.name)) and not config.hides_device()


def answer_for_the_device() -> None:
    """`torch.accelerator` knows only the devices that PyTorch was built for. With PJRT_DEVICE, it names ours."""

    def answer(ours: Callable[..., object], original: Callable[..., object], *args: object, **kwargs: object) -> object:
        return (ours if is_chosen() else original)(*args, **kwargs)

    for name, ours in _ANSWERS.items():
        wrap(torch._C, name, functools.partial(answer, ours))

    def on_our_device(args: tuple[object, ...], kwargs: dict[str, object]) -> dict[str, object]:
        names_device = args or kwargs.get("device") is not None or "stream_id" in kwargs
        return kwargs if names_device or not is_chosen() else kwargs | {"device": "xla"}

    for kind in (torch.Event, torch.Stream):
        _XLAC.change_keywords_of(kind, on_our_device)


def _tensor_to_xla(self: Tensor, device: DeviceLike = None, non_blocking: bool = False, **options: Any) -> Tensor:
    """Return the tensor on the xla device."""
    return self.to(devices.resolve(device), non_blocking=non_blocking, **options)


def _module_to_xla(self: torch.nn.Module, device: DeviceLike = None) -> torch.nn.Module:
    """Move the module to the xla device."""
    return self.to(devices.resolve(device))


def _pin_memory(original: Callable[..., Tensor], tensor: Tensor, *args: object, **kwargs: object) -> Tensor:
    """An upload copies at once, so for this device any memory will do."""
    if not tensor.is_cpu or tensor.layout != torch.strided or _can_pin():
        return original(tensor, *args, **kwargs)
    if not tensor.is_pinned():
        tensor = tensor.clone()
        vars(tensor.untyped_storage())["_pinned_for_xla"] = True
    return tensor


def _is_pinned(original: Callable[..., bool], tensor: Tensor, *args: object, **kwargs: object) -> bool:
    marked = torch._C._has_storage(tensor) and hasattr(tensor.untyped_storage(), "_pinned_for_xla")
    return marked or original(tensor, *args, **kwargs)


def _can_pin() -> bool:
    return not is_chosen() and torch.accelerator.is_available()


def _save_on_cpu(original: Any, hooks: object, pin_memory: bool = False, *args: object, **kwargs: object) -> None:
    original(hooks, pin_memory and _can_pin(), *args, **kwargs)


def add_moves() -> None:
    """The ways to the device that CUDA has. Pinning would raise where PyTorch has no accelerator of its own."""
    Tensor.xla, torch.nn.Module.xla = _tensor_to_xla, _module_to_xla  # type: ignore[attr-defined]
    wrap(Tensor, "pin_memory", _pin_memory)
    wrap(Tensor, "is_pinned", _is_pinned)
    wrap(torch.autograd.graph.save_on_cpu, "__init__", _save_on_cpu)
    wrap(
        torch._C, "_torchDeviceToDLDevice", lambda original, to: _EXTENSION_DEVICE if to.type == "xla" else original(to)
    )


def accept_type_names() -> None:
    """`x.type()` gives a name such as "torch.xla.FloatTensor", which `y.type(name)` would refuse."""
    dtypes = (getattr(torch, name) for name in _DTYPES)

    @functools.cache
    def by_name() -> dict[str, torch.dtype]:
        return {torch.empty(0, dtype=dtype, device="xla").type(): dtype for dtype in dtypes}

    def convert(original: Any, tensor: Tensor, dtype: Any = None, *args: object, **kwargs: object) -> Any:
        if isinstance(dtype, str) and dtype.startswith("torch.xla.") and dtype in by_name():
            return tensor.to("xla", by_name()[dtype])
        return original(tensor, dtype, *args, **kwargs)

    wrap(Tensor, "type", convert)
