"""Tells PyTorch and libraries about the device. Where they have no registry for that, a function is wrapped."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch._library import custom_ops
from torch.utils import _pytree as pytree

from torch_xla import _XLAC
from torch_xla._src.patches.import_hooks import after_import, wrap
from torch_xla._src.runtime import device_module, devices
from torch_xla._src.util import publish


def add_device_module() -> None:
    """PyTorch and libraries look for `torch.xla` before they make a tensor."""
    if not hasattr(torch, "xla"):
        torch._register_device_module("xla", device_module)
        publish("torch.xla", device_module)


def seed_with_torch() -> None:
    """`torch.manual_seed` must reach the device, and programs call it first."""

    def seed_custom_device(original: Callable[[int], None], seed: int) -> None:
        devices.manual_seed(seed)
        original(seed)

    wrap(torch.random, "_seed_custom_device", seed_custom_device)


def launch_before_denormal_mode() -> None:
    """A graph runs in the mode of its launch, so what was recorded in the old mode must not wait for the new one."""

    def set_flush_denormal(original: Callable[[bool], bool], mode: bool) -> bool:
        if not _XLAC.in_bad_fork():
            _XLAC.sync(True, "torch.set_flush_denormal")
        return original(mode)

    wrap(torch, "set_flush_denormal", set_flush_denormal)


def _openxla(module: torch.fx.GraphModule, example_inputs: list[object]) -> Callable[..., object]:
    from torch_xla._src.dynamo import extract_compiled_graph

    return extract_compiled_graph(module, example_inputs)


def take_over_from_inductor() -> None:
    """`torch.compile`'s default backend cannot compile for the device. Graphs without xla tensors still go to it."""

    def compile_graph(original: Any, self: object, module: Any, inputs: list[object], **options: object) -> Any:
        values = pytree.tree_leaves([inputs, [node.meta.get("example_value") for node in module.graph.nodes]])
        if any(isinstance(value, torch.Tensor) and value.device.type == "xla" for value in values):
            return _openxla(module, inputs)
        return original(self, module, inputs, **options)

    wrap(torch._TorchCompileInductorWrapper, "__call__", compile_graph)


def fork_with_torch() -> None:
    """A plain `fork_rng()` restores only the generators of the CPU and of one kind of accelerator."""

    @contextlib.contextmanager
    def fork_rng(original: Any, devices: Any = None, enabled: bool = True, *args: Any, **kwargs: Any) -> Iterator[None]:
        given = None if devices is None else list(devices)
        ours = [each for each in given or () if str(each).startswith("xla")]
        plain = "device_type" not in kwargs and len(args) < 3
        on_xla = enabled and plain and (given is None or bool(ours))
        if given and plain:
            given = [each for each in given if each not in ours]
        with original(given, enabled, *args, **kwargs), original([0], on_xla, device_type="xla"):
            yield

    wrap(torch.random, "fork_rng", fork_rng)


def replace_openxla() -> None:
    """PyTorch's own `openxla` backend runs AOTAutograd first, which decomposes the ops that must stay whole."""

    def replace(_: ModuleType) -> None:
        sys.modules["torch._dynamo.backends.registry"]._COMPILER_FNS.update(openxla=_openxla, openxla_eval=_openxla)

    after_import("torch._dynamo.backends.torchxla", replace)


def record_quantization_ops() -> None:
    """PyTorch's quantize and dequantize ops would bypass the recorder too."""

    def record(_: ModuleType) -> None:
        for name in ("quantize_per_tensor", "quantize_per_channel", "dequantize_per_tensor", "dequantize_per_channel"):
            _XLAC.record_custom_op("quantized_decomposed", name)

    after_import("torch.ao.quantization.fx._decomposed", record)


def record_custom_ops() -> None:
    """A `torch.library.custom_op` for all devices would bypass the recorder, and not become a composite of its name."""
    original = custom_ops.CustomOpDef._register_to_dispatcher
    recorded: set[str] = set()

    def record(definition: custom_ops.CustomOpDef) -> None:
        # PyTorch's `prims` are custom ops too, but its decompositions end in them, so they must stay plain calls.
        # So must the op that wraps a functional collective's result.
        if definition._namespace not in ("prims", "_c10d_functional") and definition._qualname not in recorded:
            recorded.add(definition._qualname)
            _XLAC.record_custom_op(definition._namespace, definition._name)

    def register_to_dispatcher(self: custom_ops.CustomOpDef, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        record(self)

    custom_ops.CustomOpDef._register_to_dispatcher = register_to_dispatcher  # type: ignore[method-assign]
    for definition in list(custom_ops.OPDEFS.values()):
        record(definition)
