"""Makes each `torch.library.custom_op` a composite of its own name on the xla device."""

from typing import Any

from torch._library import custom_ops

from torch_xla import _XLAC

_recorded: set[str] = set()


def _record(definition: custom_ops.CustomOpDef) -> None:
    # PyTorch's `prims` are defined in this way too, and are the plain calls that its decompositions end in.
    if definition._namespace != "prims" and definition._qualname not in _recorded:
        _recorded.add(definition._qualname)
        _XLAC.record_custom_op(definition._namespace, definition._name)


def install() -> None:
    """Record the ops that exist, and those that are defined later."""
    original = custom_ops.CustomOpDef._register_to_dispatcher

    def register_to_dispatcher(self: custom_ops.CustomOpDef, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        _record(self)

    custom_ops.CustomOpDef._register_to_dispatcher = register_to_dispatcher  # type: ignore[method-assign]
    for definition in list(custom_ops.OPDEFS.values()):
        _record(definition)
