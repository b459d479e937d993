"""`torch_xla.compile`: a compiled region, and with `replay`, a replayer inside it."""

import functools
from collections.abc import Callable, Mapping
from typing import overload

from torch_xla import _XLAC
from torch_xla._src.replay.replayer import Replayer
from torch_xla._src.runtime.compiled_region import CompiledRegion, variants_of
from torch_xla._src.runtime.policy import set_custom_compile_options
from torch_xla._src.util import P, R

_Options = Mapping[str, bool | int | float | str] | None


class _ReplayedRegion(CompiledRegion):
    def wrap(self, function: Callable[P, R], variants: list[list["_XLAC.Graph"]]) -> Callable[P, R]:
        title = f"torch_xla.compile({self._name or getattr(function, '__name__', type(function).__name__)})"
        return super().wrap(functools.wraps(function, updated=())(Replayer(function, title)), variants)

    def __enter__(self) -> None:
        raise TypeError("torch_xla.compile(replay=True) expected a function, but was used for a `with` block")


@overload
def compile(
    f: Callable[P, R],
    full_graph: bool = ...,
    name: str | None = ...,
    max_different_graphs: int | None = ...,
    replay: bool = ...,
    custom_compile_options: _Options = ...,
) -> Callable[P, R]: ...
@overload
def compile(
    f: None = ...,
    full_graph: bool = ...,
    name: str | None = ...,
    max_different_graphs: int | None = ...,
    replay: bool = ...,
    custom_compile_options: _Options = ...,
) -> CompiledRegion: ...
def compile(
    f: Callable[P, R] | None = None,
    full_graph: bool = False,
    name: str | None = None,
    max_different_graphs: int | None = None,
    replay: bool = False,
    custom_compile_options: _Options = None,
) -> Callable[P, R] | CompiledRegion:
    """Run a function, or a `with` block, as a graph of its own: sync before and after it, and record lazily inside.

    Under the default compile policy, such a graph is compiled the second time that it is seen.

    With `full_graph`, anything inside that would run a graph early is an error. With `max_different_graphs`, so is
    recording more than that many variants, which are counted for `f` and `name`, however often `f` is wrapped. `name`
    appears in those errors. A nested region joins the outer one's graph.

    With `replay`, the function is recorded, usually within two calls, and later calls run none of its Python code.
    It is recorded anew, with a `ReplayWarning`, when a shape, a flag or another value that it uses has changed. What a
    replay could not repeat, such as a host read, is an `UnreplayableError`. Results are detached.

    `custom_compile_options` goes to `set_custom_compile_options`, and so holds for all later graphs.
    """
    if f is not None and not callable(f):
        raise TypeError(f"torch_xla.compile expected a function, but got {f!r}")
    if max_different_graphs is not None and (type(max_different_graphs) is not int or max_different_graphs < 1):
        raise ValueError(f"max_different_graphs should be a positive integer, but got {max_different_graphs!r}")
    if custom_compile_options is not None:
        set_custom_compile_options(custom_compile_options)
    region = (_ReplayedRegion if replay else CompiledRegion)(bool(full_graph), name, max_different_graphs, not replay)
    if f is None:
        return region
    return region.wrap(f, [] if max_different_graphs is None else variants_of(f, name))


def step() -> CompiledRegion:
    """Return `compile()`: a context manager, or decorator, for one training step."""
    return compile()
