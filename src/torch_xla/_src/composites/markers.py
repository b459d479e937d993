"""Marker ops, which delimit a composite in the FX graphs of `torch.export` and `torch.compile`.

To any other backend they are copies.
"""

import json
import uuid
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_xla._src.composites.attributes import Attributes


def _copies(tensors: Sequence[Tensor], mark: str) -> list[Tensor]:
    return [tensor.clone() for tensor in tensors]


_library = torch.library.Library("lazuli", "FRAGMENT")


def define_ops() -> None:
    """A saved `torch.export` program with composites names these ops, and can be loaded before any tensor exists."""
    for name in ("mark_inputs", "mark_outputs"):
        _library.define(f"{name}(Tensor[] tensors, str mark) -> Tensor[]")
        _library.impl(name, _copies, "CompositeExplicitAutograd")
        torch.library.register_autograd(f"lazuli::{name}", lambda ctx, grads: (grads, None), lib=_library)


def is_exporting() -> bool:
    """Under torch 2.11's Dynamo, `torch.compiler.is_exporting()` is true for `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def wanted(tensors: Sequence[Tensor]) -> bool:
    """Return whether a composite of these operands is being traced into a graph, and so needs markers."""
    on_xla = any(tensor.device.type == "xla" for tensor in tensors)
    return is_exporting() or (torch.compiler.is_dynamo_compiling() and on_xla)


def encode(name: str, version: int, attributes: Attributes) -> str:
    """Return the `mark` argument for one occurrence of a composite."""
    return json.dumps({"id": uuid.uuid4().hex, "name": name, "version": version, "attributes": attributes})


vars(encode)["_dynamo_marked_constant"] = True  # `torch.compiler.assume_constant_result`, which would import Dynamo.


def decode(mark: str) -> tuple[str, int, Attributes]:
    """Return the name, version and attributes in a `mark` argument."""
    fields = json.loads(mark)
    return fields["name"], fields["version"], fields["attributes"]
