"""The precision of float32 matrix products and convolutions."""

from torch_xla import _XLAC

_PRECISIONS = ("default", "high", "highest")


def set_mat_mul_precision(precision: str) -> None:
    """Set the precision for later graphs: `"default"`, `"high"` or `"highest"`. On a CPU all three are float32.

    `"default"` follows PyTorch's flags for CUDA: products are float32 and convolutions TF32, unless they say otherwise.
    """
    if precision not in _PRECISIONS:
        raise ValueError(f"set_mat_mul_precision(): expected one of {', '.join(_PRECISIONS)}, got {precision!r}")
    _XLAC.change_settings(matmul_precision=precision)


def get_mat_mul_precision() -> str:
    """Return the precision in force."""
    return _XLAC.settings().matmul_precision
