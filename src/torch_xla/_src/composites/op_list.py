"""Which of PyTorch's ops are emitted as `stablehlo.composite`."""

import difflib
from collections.abc import Iterable

from torch_xla import _XLAC
from torch_xla._src import config
from torch_xla._src.config import Undo

PREFIX = "composite."
DEFAULT = {"batch_norm", "group_norm", "layer_norm", "rms_norm", "scaled_dot_product_attention"}
DEFAULT |= {"cross_entropy_loss", "gelu", "log_softmax", "rope", "silu", "softmax", "swiglu"}
DEFAULT |= {"int_mm", "scaled_mm", "scaled_mm_v2", "linear_cross_entropy"}


def check_op_name(name: str, origin: str) -> None:
    """Raise ValueError, with the nearest name, unless `composite.<name>` is an op or a family of ops."""
    known = {full.removeprefix(PREFIX) for full in _XLAC.composite_names() if full.startswith(PREFIX)}
    known |= {other.removesuffix("_forward") for other in known}
    if name not in known:
        nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
        raise ValueError(f"{origin} names the op {name!r}, which cannot be a composite. Did you mean {nearest!r}?")


def select(selection: str | Iterable[str], origin: str) -> Undo:
    """Choose the ops that are composites. `origin` is the variable or function to name in errors."""
    items = selection.split(",") if isinstance(selection, str) else selection
    names = {"".join(item.split()).lower().removeprefix(PREFIX) for item in items} - {""}
    if names == {"0"}:
        names = set()
    ops = names - {"all", "default"}
    for name in sorted(ops - DEFAULT):
        check_op_name(name, origin)
    if names & {"all", "default"}:  # A loss that is asked for by name is not joined with its Linear.
        ops |= DEFAULT - ({"linear_cross_entropy"} if "cross_entropy_loss" in ops else set())
    return config.change(all_composites="all" in names, composites=ops)


def set_composites(selection: str | Iterable[str]) -> Undo:
    """Choose the ops that become composites in later graphs, as `XLA_COMPOSITE_OP` does. Also a context manager.

    `selection` is "0" for none, "all", "default", or op names such as "gelu, softmax", in a string or a list. A name
    covers its backward op too.
    """
    return select(selection, "set_composites")


def get_composites() -> list[str]:
    """Return the selection in force, in a form that `set_composites` takes."""
    return ["all"] if _XLAC.settings().all_composites else sorted(_XLAC.settings().composites)
