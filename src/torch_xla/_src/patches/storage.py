"""Makes an xla tensor's storage work like any other in copies, saves and storage methods."""

import copy
import functools
from collections import OrderedDict
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing import reductions
from torch.overrides import TorchFunctionMode

from torch_xla import _XLAC
from torch_xla._src.patches.import_hooks import wrap

Method = Callable[..., Any]


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and torch._C._has_storage(tensor)


def _deepcopy(original: Method, tensor: Tensor, memo: dict[Any, Any]) -> Any:
    known = id(tensor) in memo
    duplicate = original(tensor, memo)
    if not known and _is_plain(tensor) and not tensor.is_conj() and not tensor.is_neg():  # As on the CPU.
        storage = copy.deepcopy(tensor.untyped_storage(), memo)
        with torch.no_grad():
            duplicate.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return duplicate


def _reduce(original: Method, tensor: Tensor, protocol: int) -> Any:
    if not _is_plain(tensor):
        return original(tensor, protocol)
    torch.utils.hooks.warn_if_has_hooks(tensor)
    hooks: OrderedDict[int, Any] = OrderedDict()
    view = tensor.storage_offset(), tuple(tensor.shape), tensor.stride(), tensor.requires_grad, hooks
    metadata = torch._utils.get_tensor_metadata(tensor)
    if tensor.dtype in torch.storage._new_dtypes():
        storage = _as_bytes(tensor.untyped_storage())._typed_storage()
        return torch._utils._rebuild_tensor_v3, (storage, *view, tensor.dtype, metadata)
    return torch._utils._rebuild_tensor_v2, (tensor._typed_storage(), *view, metadata)


def _resize(_: Method, storage: UntypedStorage, size: int) -> UntypedStorage:
    if size < 0:
        raise RuntimeError(f"resize_ expected a size of at least 0 bytes, but got {size}")
    _XLAC.resize_storage(_as_bytes(storage), size)
    return storage


def _index(original: Method, storage: UntypedStorage, index: object) -> Any:
    if isinstance(index, slice):
        raise NotImplementedError("a storage on the xla device cannot be sliced; slice a tensor that uses it")
    return original(storage, index)


def _read_on_host(original: Method, storage: UntypedStorage, *args: object) -> Any:
    return original(storage.cpu(), *args)


def _write_on_host(original: Method, storage: UntypedStorage, *args: object) -> UntypedStorage:
    original(on_host := storage.cpu(), *args)
    storage.copy_(on_host)
    return storage


def _override(owner: type, name: str, for_xla: Method) -> None:
    def method(original: Method, self: Tensor | UntypedStorage, *args: object, **kwargs: object) -> Any:
        if self.device.type == "xla":
            return for_xla(original, self, *args, **kwargs)
        return original(self, *args, **kwargs)

    wrap(owner, name, method)


def _export(original: Method, tensor: Tensor, stream: object = None, copy: bool | None = None, **options: Any) -> Any:
    if copy is False:
        raise BufferError("DLPack gets a copy of an xla tensor, on the CPU, but copy=False was given")
    return original(tensor.cpu(), **options)


def _send(storage: UntypedStorage) -> Any:
    if storage.device.type == "xla":
        return _restore, (storage.cpu(), "xla")
    return reductions.reduce_storage(storage)


def _new_storage(cls: type[UntypedStorage], *args: Any, **kwargs: Any) -> Any:
    device = kwargs.get("device")
    if not isinstance(device, str | torch.device) or torch.device(device).type != "xla":
        return torch._C.StorageBase.__new__(cls, *args, **kwargs)
    if len(args) == 1 and isinstance(args[0], int):
        return torch.empty(args[0], dtype=torch.uint8, device=device).untyped_storage()
    return _as_bytes(cls(*args, **kwargs | {"device": "cpu"})).to(device).untyped_storage()


def _tag(storage: torch.types.Storage) -> str | None:
    return str(storage.device) if storage.device.type == "xla" else None


def _restore(storage: UntypedStorage, location: str) -> UntypedStorage | None:
    return storage.to(device=torch.device(location)) if location.partition(":")[0] == "xla" else None


class _Uploads(TorchFunctionMode):
    """Collects the tensors that are moved to the device, each with its source."""

    def __init__(self) -> None:
        self.pairs: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(self, func: Method, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is Tensor.to and result.device.type == "xla" and args[0].is_cpu:
            self.pairs.append((result.data, args[0]))
        return result


def _with_late_uploads(legacy_load: Method) -> Method:
    # Unpatched PyTorch pickles an xla tensor as a CPU tensor and a call of `.to(device)`. The legacy format fills its
    # storages after unpickling, so that upload has to be repeated.
    @functools.wraps(legacy_load)
    def load(f: object, map_location: Any, *args: object, **kwargs: object) -> Any:
        # The upload reads `map_location` from this thread-local, which only the zip format's loader sets.
        settings = torch.serialization._serialization_tls
        outer, settings.map_location = settings.map_location, map_location
        try:
            with _Uploads() as uploads:
                loaded = legacy_load(f, map_location, *args, **kwargs)
        finally:
            settings.map_location = outer
        for moved, source in uploads.pairs:
            moved.copy_(source.detach())
        return loaded

    return load


def wrap_methods() -> None:
    """PyTorch takes xla to have no storages, so it would separate aliases, refuse, or read through the data pointer."""
    _override(Tensor, "__deepcopy__", _deepcopy)
    _override(Tensor, "_reduce_ex_internal", _reduce)
    _override(UntypedStorage, "resize_", _resize)
    _override(UntypedStorage, "__getitem__", _index)
    _override(UntypedStorage, "_write_file", _read_on_host)
    _override(UntypedStorage, "_set_from_file", _write_on_host)
    _override(UntypedStorage, "_byteswap", _write_on_host)


def allow_exchange() -> None:
    """DLPack and `torch.multiprocessing` would share memory. Others get a copy of an xla tensor, through the host."""
    _override(Tensor, "__dlpack__", _export)
    _override(Tensor, "__dlpack_device__", lambda *_: (torch.utils.dlpack.DLDeviceType.kDLCPU, 0))
    ForkingPickler.register(UntypedStorage, _send)


def wrap_to_dlpack() -> None:
    """A program may import it by name before it uses the device."""

    def to_dlpack(original: Any, x: Any, *args: object, **kwargs: object) -> Any:
        if isinstance(x, Tensor):  # A weight's memory is shared with the device unless a second tensor has it.
            x = x.cpu() if x.device.type == "xla" else x.detach() if x.requires_grad else x
        return original(x, *args, **kwargs)

    wrap(torch.utils.dlpack, "to_dlpack", to_dlpack)
    vars(torch)["to_dlpack"] = vars(torch.utils.dlpack)["to_dlpack"]


def wrap_constructor() -> None:
    """`UntypedStorage(device="xla")` would be refused, and it can be a program's first use of the device."""
    UntypedStorage.__new__ = staticmethod(_new_storage)  # type: ignore[method-assign, assignment]


def wrap_loading() -> None:
    """`torch.load` must restore xla storages, and its legacy format would move a tensor before reading its data."""
    torch.serialization.register_package(137, _tag, _restore)  # type: ignore[arg-type]
    torch.serialization._legacy_load = _with_late_uploads(torch.serialization._legacy_load)
