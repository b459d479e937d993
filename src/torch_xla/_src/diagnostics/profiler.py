"""XLA's profiler. Its traces show each fusion and kernel beside your own spans, and open in XProf and Perfetto."""

import contextlib
import functools
import importlib
import os
import threading
import time
from collections.abc import Iterator
from types import ModuleType
from typing import Any, Self

from torch_xla import _XLAC
from torch_xla._src import config
from torch_xla._src.cluster import kv_store
from torch_xla._src.runtime import world
from torch_xla._src.runtime.step import sync

_lock = threading.Lock()
_running: tuple[Any, str] | None = None  # The session, and its folder.
_ports: set[int] = set()


@functools.cache
def _profiler() -> ModuleType:
    config.XLA_LOG_LEVEL.set(config.XLA_LOG_LEVEL.get())  # jaxlib reads it as it loads, and has a noisier default.
    return importlib.import_module("jaxlib._profiler")


def start_trace(log_dir: str | os.PathLike[str]) -> None:
    """Start recording. `stop_trace` writes the trace under `log_dir`."""
    global _running
    with _lock:
        if _running is not None:
            raise RuntimeError("start_trace: a trace is already being recorded; call stop_trace first")
        os.makedirs(log_dir, exist_ok=True)
        if _XLAC.device_type() != "CPU":
            _XLAC.local_devices()  # Loads the plugin, whose profiler must be there before the session.
        options = _profiler().ProfileOptions()
        options.python_tracer_level = 0  # Tracing every Python call would make recording several times slower.
        _running = _profiler().ProfilerSession(options), os.path.abspath(log_dir)


def stop_trace() -> None:
    """Wait for the running graph, then write `plugins/profile/<time>/`: an `.xplane.pb` and a `.trace.json.gz`."""
    global _running
    with _lock:
        if _running is None:
            raise RuntimeError("stop_trace: no trace is being recorded; call start_trace first")
        (session, folder), _running = _running, None
        try:
            _XLAC.wait()
        finally:
            session.stop_and_export(folder)


class Trace:
    """A context manager that shows a block as a span named `name`, with the keywords as its details."""

    def __init__(self, name: str, **kwargs: object) -> None:
        self.name, self._details = name, kwargs
        self._spans = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._spans.enter_context(_profiler().TraceMe(self.name, **self._details))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._spans.close()


class StepTrace(Trace):
    """A span that XProf counts as a step, numbered by `step_num`. It ends with `torch_xla.sync()`."""

    def __init__(self, name: str, **kwargs: object) -> None:
        super().__init__(name, _r=1, **kwargs)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._spans:
            if error is None:
                sync()


@contextlib.contextmanager
def trace_me(scope: str) -> Iterator[None]:
    """As a decorator, show each call of a function as a span named `scope`."""
    with Trace(scope):
        yield


def start_server(port: int, only_on_master: bool = True, address: str = "127.0.0.1") -> object:
    """Let XProf capture traces of this process, for as long as the result is kept.

    The server listens on `address` alone, and asks for no password. `start_trace` opens no port. With `only_on_master`,
    only the first process on each host starts one.
    """
    if type(port) is not int or not 0 < port < 2**16:
        raise ValueError(f"start_server expected a port from 1 to 65535, but got {port!r}")
    _ports.add(port)
    if only_on_master and world.local_rank() > 0:
        return None
    with kv_store.listen(address, port) as probe:  # XLA would not report a port that is taken.
        numeric = probe.getsockname()[0]
    profiler = _profiler()
    if not _XLAC.confine_servers_to(numeric):
        raise NotImplementedError("start_server cannot keep this jaxlib's server to one address; use start_trace")
    try:
        return profiler.start_server(port)
    finally:
        _XLAC.confine_servers_to("")


def _check_address(service_addr: str) -> None:
    if service_addr not in (f"{host}:{port}" for host in ("localhost", "127.0.0.1") for port in _ports):
        raise NotImplementedError(
            f"only this process can be traced, at localhost and the port given to start_server, but got "
            f"{service_addr!r}; use XProf to capture another"
        )


def trace(service_addr: str, logdir: str | os.PathLike[str], duration_ms: int = 1000, **_: object) -> None:
    """Record what this process's other threads do for `duration_ms`, and write the trace under `logdir`."""
    _check_address(service_addr)
    start_trace(logdir)
    try:
        time.sleep(duration_ms / 1000)
    finally:
        stop_trace()


def trace_detached(
    service_addr: str, logdir: str | os.PathLike[str], duration_ms: int = 1000, **_: object
) -> threading.Thread:
    """Run `trace` on a thread of its own, and return the thread."""
    _check_address(service_addr)
    thread = threading.Thread(target=trace, args=(service_addr, logdir, duration_ms))
    thread.start()
    return thread
