"""Turns the marks in an FX graph back into composites."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from torch_xla import _markers
from torch_xla.experimental.mark_pattern_utils import StableHLOCompositeBuilder


def parts(module: fx.GraphModule) -> Iterator[fx.GraphModule]:
    """Yield the module and its subgraphs."""
    return (part for part in module.modules() if isinstance(part, fx.GraphModule))


def build_composites(module: fx.GraphModule) -> None:
    """Make the module build a composite between each pair of marks."""
    builders: dict[str, StableHLOCompositeBuilder] = {}

    def begin(tensors: Sequence[Tensor], mark: str) -> list[Tensor]:
        name, version, attributes = _markers.decode(mark)
        builders[mark] = StableHLOCompositeBuilder(name, attributes, version=version)
        return pytree.tree_leaves(builders[mark].mark_inputs(*tensors))

    def end(tensors: Sequence[Tensor], mark: str) -> list[Tensor]:
        return pytree.tree_leaves(builders.pop(mark).mark_outputs(*tensors))

    replacements = {torch.ops.lazuli.mark_inputs.default: begin, torch.ops.lazuli.mark_outputs.default: end}
    for part in parts(module):
        for node in part.graph.nodes:
            node.target = replacements.get(node.target, node.target)
        part.recompile()
