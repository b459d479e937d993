"""Patches of `torch.distributed`, so that meshes, DTensor and `fully_shard` treat replicas as they treat CUDA's."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torch_xla import _XLAC
from torch_xla._src import config
from torch_xla._src.cluster import process_group, shard_rules, sharding_ops, sync_batch_norm
from torch_xla._src.patches import accelerator
from torch_xla._src.patches.import_hooks import after_import, wrap, wrap_after_import
from torch_xla._src.runtime import world

Function = Callable[..., Any]


def _meshes_are_of_processes() -> bool:
    """Otherwise a mesh is one of SPMD's devices. A job of one process and one device is a small job of replicas."""
    if world.is_spmd():
        return False
    is_job = config.RANK.is_set() or dist.is_initialized()
    return world.process_count() > 1 or (is_job and _XLAC.device_type() in ("CPU", "CUDA") and _has_one_device())


def _has_one_device() -> bool:
    return len(_XLAC.local_devices()) == 1 if _XLAC.runtime_started() else config.CPU_DEVICES.get() == 1


class _UnlessAmongReplicas(str):
    """Stands for "xla" in a function that would take PyTorch/XLA's path for that device."""

    __slots__ = ()
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return other == "xla" and not _meshes_are_of_processes()

    def __ne__(self, other: object) -> bool:
        return not self == other


def _take_general_path(function: Any) -> None:
    """The function itself is changed, since modules import it by name, and its branch is in the middle of it."""
    constants = (_UnlessAmongReplicas(each) if each == "xla" else each for each in function.__code__.co_consts)
    function.__code__ = function.__code__.replace(co_consts=tuple(constants))


def _start_default_group(original: Function, mesh: Any) -> Any:
    if mesh.device_type == "xla" and not dist.is_initialized():
        dist.init_process_group("xla")
    return original(mesh)


def _available_device_type(original: Function) -> Any:
    return "xla" if accelerator.is_chosen() else original()


def allow_meshes() -> None:
    """PyTorch gives a mesh of xla devices no process groups, and sends its tensors to SPMD."""

    def patch_mesh(module: ModuleType) -> None:
        _take_general_path(module.DeviceMesh.__init__)
        wrap(module.DeviceMesh, "_setup_world_group_and_device", _start_default_group)

    def patch_dtensor(module: ModuleType) -> None:
        _take_general_path(module.distribute_tensor)
        _take_general_path(module.distribute_module)

    process_group.register()
    after_import("torch.distributed.device_mesh", patch_mesh)
    after_import("torch.distributed.tensor._api", patch_dtensor)
    wrap(torch._utils, "_get_available_device_type", _available_device_type)


def _wrap_result(original: Function, kind: type, result: Tensor) -> Any:
    """It has been recorded, so there is nothing to wait for. But PyTorch would keep it until somebody did."""
    if type(result) is Tensor and result.device.type == "xla":
        torch.ops._c10d_functional.wait_tensor(result.detach())
    return original(kind, result)


def serve_sharding() -> None:
    """What DTensor and `fully_shard` call must stay in the graph, and whole ops must stay whole on the shards."""
    after_import("torch.distributed.fsdp._fully_shard._fsdp_collectives", lambda _: sharding_ops.serve_fsdp())
    after_import("torch.distributed.tensor", lambda _: sharding_ops.serve_dtensor())
    wrap_after_import("torch.distributed._functional_collectives", "AsyncCollectiveTensor.__new__", _wrap_result)
    # DTensor infers shapes with fake tensors, of which those on `xla` and on `xla:0` would not mix.
    fakes = "torch._subclasses.fake_tensor"
    wrap_after_import(fakes, "_is_indexed_device_type", lambda original, name: name == "xla" or original(name))
    wrap(torch.nn.SyncBatchNorm, "forward", sync_batch_norm.forward)


@functools.cache
def _register_shard_rules() -> None:
    shard_rules.register()


def passes_whole_ops_on(tensor: Tensor) -> bool:
    """Return whether the tensor's subclass would call a whole op on the plain tensor that it holds."""
    if type(tensor) is getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None):
        _register_shard_rules()
        return True
    return type(tensor) is getattr(
        sys.modules.get("torch.distributed._functional_collectives"), "AsyncCollectiveTensor", None
    )
