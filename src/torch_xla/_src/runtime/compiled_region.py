"""Compiled regions (`torch_xla.compile`), which run as graphs of their own, and eager mode, which runs op by op."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import NamedTuple

from torch_xla import _XLAC
from torch_xla._src import config
from torch_xla._src.config import Undo
from torch_xla._src.runtime.step import end_step
from torch_xla._src.util import P, R, bullets

_END = "the end of torch_xla.compile"

_Variants = list[list["_XLAC.Graph"]]  # A variant is the list of graphs that one call of the function ran.
_variants_by_id: dict[int, dict[object, _Variants]] = {}


def variants_of(function: object, name: str | None) -> _Variants:
    """Return the variants that all wrappers of this function under this name share, for as long as it lives."""
    # A bound method is a new object at each access, so it is keyed by its instance.
    owner, method = (function.__self__, function.__func__) if inspect.ismethod(function) else (function, None)
    if id(owner) not in _variants_by_id:
        try:
            weakref.finalize(owner, _variants_by_id.pop, id(owner), None)
        except TypeError:  # The object does not support weak references.
            return []
    return _variants_by_id.setdefault(id(owner), {}).setdefault((method, name), [])


class CompiledRegion:
    """What `torch_xla.compile()` returns: a context manager, and a decorator."""

    def __init__(
        self, full_graph: bool, name: str | None, max_different_graphs: int | None, requests_compile: bool = True
    ) -> None:
        self._requests_compile = requests_compile
        self._full_graph, self._name, self._limit = full_graph, name, max_different_graphs
        self._variants: _Variants = []

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        return self.wrap(function, [])

    def wrap(self, function: Callable[P, R], variants: _Variants) -> Callable[P, R]:
        """Return the function inside a region like this one, which counts its graphs among `variants`."""
        name = self._name or getattr(function, "__name__", None)
        region = CompiledRegion(self._full_graph, name, self._limit, self._requests_compile)
        region._variants = variants

        # `function` may be an nn.Module, whose `__dict__` must not be copied.
        @functools.wraps(function, updated=())
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
            with region:
                return function(*args, **kwargs)

        return wrapper

    def __enter__(self) -> None:
        if not open_regions:
            end_step(wait=False, cause="the start of torch_xla.compile")
        request = {"compile_requested": True} if self._requests_compile else {}
        open_regions.append(_Entry(self, config.change(affects_compiles=False, eager=False, **request), []))
        _watch_runs_if_needed(self)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None and len(open_regions) == 1:
                end_step(wait=False, cause=_END)
        finally:
            open_regions.pop().settings.remove()
            _watch_runs_if_needed(self)

    def _check(self, graphs: list["_XLAC.Graph"], cause: str) -> None:
        title = f"torch_xla.compile({self._name})" if self._name else "torch_xla.compile"
        if self._full_graph and cause != _END:
            raise RuntimeError(f"{title} expected to run one graph, as full_graph=True asks, but {cause} splits it")
        if self._limit is None:
            return
        for index, variant in enumerate(self._variants):
            if all(ours.same_ops(theirs) for ours, theirs in zip(graphs, variant, strict=False)):
                self._variants[index] = max(variant, list(graphs), key=len)
                return
        if len(self._variants) >= self._limit:
            pairs = zip(self._variants[-1], graphs, strict=False)
            differences = next(old.differences(new) for old, new in pairs if not old.same_ops(new))
            raise RuntimeError(
                f"{title} expected at most {self._limit} different graphs (max_different_graphs), but got one more. "
                f"Against the previous one:{bullets(differences)}"
            )
        self._variants.append(list(graphs))


class _Entry(NamedTuple):
    region: CompiledRegion
    settings: Undo
    graphs: list["_XLAC.Graph"]  # Those that have run since the region was entered.


open_regions: list[_Entry] = []  # Outermost first. Like the pending work, it is shared by all threads.


def _watch_runs_if_needed(changed: CompiledRegion) -> None:
    if changed._full_graph or changed._limit:
        _XLAC.change_settings(watch_runs=any(entry.region._full_graph or entry.region._limit for entry in open_regions))


def before_run(graph: "_XLAC.Graph", cause: str) -> None:
    """Raise if an open region's limits forbid this graph. The C++ core calls this before a launch."""
    for entry in open_regions:
        entry.region._check([*entry.graphs, graph], cause)
        entry.graphs.append(graph)


def eager_mode(enable: bool) -> None:
    """Run each op as it is called and wait for it, outside `torch_xla.compile`, so that it raises at its own line."""
    if enable and _XLAC.anything_pending():
        _XLAC.sync(True, "the start of eager mode")
    _XLAC.change_settings(eager=bool(enable))


def is_eager_mode() -> bool:
    """Return whether ops run as they are called."""
    return _XLAC.settings().eager


def eager_mode_context(enable: bool) -> Undo:
    """Turn eager mode on or off for a `with` block."""
    previous = is_eager_mode()
    eager_mode(enable)
    return Undo(lambda: _XLAC.change_settings(eager=previous), affects_compiles=False)
