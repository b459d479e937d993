"""A custom call by name, for a compiler or plugin that implements it."""

from collections.abc import Sequence

import torch
from torch import Tensor


def stablehlo_custom_call(
    args: Sequence[Tensor],
    call_target: str,
    output_shapes: Sequence[Sequence[int]],
    output_dtypes: Sequence[torch.dtype],
    has_side_effect: bool = False,
    backend_config: str = "",
    api_version: int = 0,
) -> Tensor | list[Tensor]:
    """Emit `stablehlo.custom_call @call_target` on xla tensors. It has no gradient.

    `api_version` 4 is XLA's FFI, which takes no `backend_config` text. A call whose results are unused is dropped.
    """
    if not args or not output_shapes or len(output_shapes) != len(output_dtypes):
        raise ValueError(
            f"stablehlo_custom_call expected operands, and a dtype for each output shape, but got "
            f"{len(args)} operands, {len(output_shapes)} shapes and {len(output_dtypes)} dtypes"
        )
    like = [args[0].new_empty(shape, dtype=dtype) for shape, dtype in zip(output_shapes, output_dtypes, strict=True)]
    results: list[Tensor] = torch.ops.lazuli.custom_call(
        [arg.detach() for arg in args], like, call_target, has_side_effect, backend_config, api_version
    )
    return results[0] if len(results) == 1 else results


_library = torch.library.Library("lazuli", "FRAGMENT")
_library.define(
    "custom_call(Tensor[] args, Tensor[] like_results, str call_target, bool has_side_effect, str backend_config, "
    "int api_version) -> Tensor[]"
)
_library.impl("custom_call", lambda args, like, *_: [torch.empty_like(each) for each in like], "Meta")
