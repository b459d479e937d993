"""A custom call by name, for a compiler or plugin that implements it."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from torch_xla import _XLAC


def _joined(name: str, layouts: Sequence[Sequence[int]] | None, tensors: Sequence[Tensor]) -> list[int]:
    dims = [list(range(tensor.dim())) for tensor in tensors]
    if layouts is not None and [sorted(layout) for layout in layouts] != dims:
        raise ValueError(f"stablehlo_custom_call expected `{name}` to permute {dims}, but got {layouts}")
    return [dim for layout in layouts or [each[::-1] for each in dims] for dim in layout]


def stablehlo_custom_call(
    args: Sequence[Tensor],
    call_target: str,
    output_shapes: Sequence[Sequence[int]],
    output_dtypes: Sequence[torch.dtype],
    has_side_effect: bool = False,
    backend_config: str = "",
    api_version: int = 0,
    frontend_attributes: Mapping[str, str] | None = None,
    operand_layouts: Sequence[Sequence[int]] | None = None,
    result_layouts: Sequence[Sequence[int]] | None = None,
) -> Tensor | list[Tensor]:
    """Emit `stablehlo.custom_call @call_target` on xla tensors. It has no gradient.

    `api_version` 4 is XLA's FFI, which takes no `backend_config` text. A call whose results are unused is dropped.
    `frontend_attributes` become `mhlo.frontend_attributes`.

    A layout lists a tensor's dimensions from minor to major. If one of the two lists is given, the other's tensors are
    row-major; with neither, the compiler chooses.
    """
    if not args or not output_shapes or len(output_shapes) != len(output_dtypes):
        raise ValueError(
            f"stablehlo_custom_call expected operands, and a dtype for each output shape, but got "
            f"{len(args)} operands, {len(output_shapes)} shapes and {len(output_dtypes)} dtypes"
        )
    texts = [text for entry in (frontend_attributes or {}).items() for text in entry]
    if not all(isinstance(text, str) and "\0" not in text for text in texts) or "" in texts[::2]:
        raise ValueError(f"stablehlo_custom_call expected named strings as attributes, but got {frontend_attributes}")
    like = [args[0].new_empty(shape, dtype=dtype) for shape, dtype in zip(output_shapes, output_dtypes, strict=True)]
    layouts = None
    if operand_layouts is not None or result_layouts is not None:
        layouts = _joined("operand_layouts", operand_layouts, args) + _joined("result_layouts", result_layouts, like)
    results: list[Tensor] = torch.ops.lazuli.custom_call(
        [arg.detach() for arg in args],
        like,
        call_target,
        has_side_effect,
        backend_config,
        api_version,
        layouts,
        "\0".join(texts),
    )
    return results[0] if len(results) == 1 else results


class _Placed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, t: Tensor, memory: str) -> Any:
        if t.device.type != "xla" or _XLAC.device_type() == "CPU":
            return t.clone()
        placement = {"_xla_buffer_placement": memory}
        return stablehlo_custom_call([t], "annotate_device_placement", [t.shape], [t.dtype], True, "", 0, placement)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def place_to_host(t: Tensor) -> Tensor:
    """Return a copy that the compiler keeps in the host's pinned memory. On the CPU platform it is a plain copy."""
    return cast(Tensor, _Placed.apply(t, "pinned_host"))  # type: ignore[no-untyped-call]


def place_to_device(t: Tensor) -> Tensor:
    """Return a copy that the compiler keeps in the device's memory."""
    return cast(Tensor, _Placed.apply(t, "device"))  # type: ignore[no-untyped-call]


_library = torch.library.Library("lazuli", "FRAGMENT")
_library.define(
    "custom_call(Tensor[] args, Tensor[] like_results, str call_target, bool has_side_effect, str backend_config, "
    "int api_version, int[]? layouts=None, str frontend_attributes='') -> Tensor[]"
)
_library.impl("custom_call", lambda args, like, *_: [torch.empty_like(each) for each in like], "Meta")
