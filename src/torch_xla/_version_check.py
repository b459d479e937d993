"""The extension is bound to one release of torch; with another it would fail to link, or crash."""

import torch

from torch_xla._built_for import TORCH_VERSION, VERSION


def check() -> str:
    """Return this package's version, or raise ImportError if it was built for another torch."""
    installed = torch.__version__.partition("+")[0]
    if installed != TORCH_VERSION:
        raise ImportError(
            f"torch_xla was built against torch {TORCH_VERSION}, but torch {installed} is installed. "
            f"Install torch=={TORCH_VERSION}, or build torch_xla again with `pip install --no-build-isolation`."
        )
    return VERSION
