"""The compile policy, which says when a graph is compiled and when it is interpreted."""

from collections.abc import Mapping

from torch_xla import _XLAC
from torch_xla._src import config
from torch_xla._src.config import Undo


def compile_policy(policy: str) -> Undo:
    """Choose when later graphs are compiled, as `XLA_COMPILE_POLICY` does. Also a context manager.

    Under `"auto"` a graph is interpreted until it has recurred enough to repay a compile. `"always"` compiles it at
    once, and `"never"` keeps interpreting it. A graph that only XLA can run is compiled under any policy.
    """
    policies = _XLAC.CompilePolicy.__members__
    if not isinstance(policy, str) or policy not in policies:
        raise ValueError(f"compile_policy(): expected one of {', '.join(policies)}, got {policy!r}")
    return config.change(compile_policy=policies[policy])


def get_compile_policy() -> str:
    """Return the policy in force."""
    return _XLAC.settings().compile_policy.name


def set_custom_compile_options(options: Mapping[str, bool | int | float | str]) -> Undo:
    """Give the platform's compiler these options for later graphs, in place of any given before.

    They win over Lazuli's own. Also a context manager.
    """
    for name, value in options.items():
        if not isinstance(name, str) or not isinstance(value, int | float | str):
            raise TypeError(
                f"a compile option should be a name and a bool, number or string, but got {name!r}: {value!r}"
            )
    return config.change(compile_options=dict(options))
