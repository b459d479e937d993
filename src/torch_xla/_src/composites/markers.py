"""Marker ops, which delimit a composite in the FX graphs of `torch.export` and `torch.compile`.

They are copies, except on real xla tensors, where `marker_kernels` builds the composite or the whole op.
"""

import json
import uuid
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_xla._src.composites.attributes import Attributes

library = torch.library.Library("lazuli", "FRAGMENT")
_traced_versions: list[int] = []


def copies(tensors: Sequence[Tensor], mark: str = "") -> list[Tensor]:
    """Return a copy of each tensor."""
    return [tensor.clone() for tensor in tensors]


def define_ops() -> None:
    """A saved `torch.export` program with composites names these ops, and can be loaded before any tensor exists."""
    for name in ("mark_inputs", "mark_outputs"):
        library.define(f"{name}(Tensor[] tensors, str mark) -> Tensor[]")
        library.impl(name, copies, "CompositeExplicitAutograd")
        torch.library.register_autograd(f"lazuli::{name}", lambda ctx, grads: (grads, None), lib=library)
    library.define("as_whole_op(Tensor result, Tensor[] inputs, str kind) -> Tensor")
    library.impl("as_whole_op", lambda result, inputs, kind: result.clone(), "CompositeExplicitAutograd")
    torch.library.register_autograd(
        "lazuli::as_whole_op",
        lambda ctx, grad: (grad, [None] * ctx.count, None),
        setup_context=lambda ctx, inputs, output: setattr(ctx, "count", len(inputs[1])),
        lib=library,
    )


def is_exporting() -> bool:
    """Under torch 2.11's Dynamo, `torch.compiler.is_exporting()` is true for `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def wanted(tensors: Sequence[Tensor]) -> bool:
    """Return whether a composite of these operands is being traced into a graph, and so needs markers."""
    on_xla = any(tensor.device.type == "xla" for tensor in tensors)
    return is_exporting() or (torch.compiler.is_dynamo_compiling() and on_xla)


def encode(name: str, version: int, attributes: Attributes, narrow_attributes: bool) -> str:
    """Return the `mark` argument for one occurrence of a composite."""
    fields = {"name": name, "version": version, "attributes": attributes, "narrow": narrow_attributes}
    return json.dumps({"id": uuid.uuid4().hex, **fields})


def decode(mark: str) -> tuple[str, int, Attributes, bool]:
    """Return what `encode` was given."""
    fields = json.loads(mark)
    return fields["name"], fields["version"], fields["attributes"], fields.get("narrow", False)


def _note_versions(tracer: Any) -> None:
    _traced_versions[:] = [each.node.meta["example_value"]._version for each in tracer.get_local("tensors").as_proxy()]


def _noted_versions() -> tuple[int, ...]:
    return tuple(_traced_versions)


def versions(tensors: list[Tensor]) -> tuple[int, ...]:
    """Return how often each traced tensor has been written. To Dynamo, `_version` is a number that it cannot know."""
    if not torch.compiler.is_dynamo_compiling():
        return tuple(0 if each.is_inference() else each._version for each in tensors)
    from torch._dynamo.comptime import comptime

    comptime(_note_versions)
    return _noted_versions()


for _constant in (encode, _noted_versions):  # `torch.compiler.assume_constant_result`, which would import Dynamo.
    vars(_constant)["_dynamo_marked_constant"] = True
