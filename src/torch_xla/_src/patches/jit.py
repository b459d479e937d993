"""Loads TorchScript modules onto the device, which PyTorch's loader refuses."""

import contextlib
import io
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from torch_xla._src.patches.import_hooks import wrap


def _move(module: Any, device: torch.device) -> Any:
    """`Module.to` leaves the tensors in plain attributes and in the code, such as a traced or a frozen module has."""
    for each in module.to(device).modules():
        for name in each._concrete_type.get_attributes():
            value = each._c.getattr(name)
            if pytree.tree_any(lambda leaf: isinstance(leaf, Tensor) and leaf.is_cpu, value):
                each._c.setattr(name, pytree.tree_map_only(Tensor, lambda tensor: tensor.to(device), value))
        for method in each._c._method_names():
            for node in each._c._get_method(method).graph.findAllNodes("prim::Constant"):
                if node.hasAttribute("value") and node.kindOf("value") == "t" and node.t("value").dim() > 0:
                    node.t_("value", node.t("value").to(device))
    return module


def _load(original: Any, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    device = None if map_location is None else torch.jit._serialization.validate_map_location(map_location)
    if hasattr(f, "read"):
        f = io.BytesIO(f.read())  # It may be read twice.
    if device is None or device.type != "xla":
        try:
            return original(f, device, *args, **kwargs)
        except RuntimeError as error:  # It was saved from the device.
            if not str(error).endswith("however got XLA"):
                raise
        with contextlib.suppress(AttributeError):
            f.seek(0)
    return _move(original(f, "cpu", *args, **kwargs), device or torch.device("xla"))


def allow_loading() -> None:
    """`torch.jit.load` may be a program's first use of the device."""
    wrap(torch.jit._serialization, "load", _load)
    torch.jit.load = torch.jit._serialization.load
