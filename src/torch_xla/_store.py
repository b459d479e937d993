"""The key-value store through which a job's processes find each other, and the addresses that they listen on."""

import collections
import contextlib
import ipaddress
import os
import socket
import time
from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist

from torch_xla import _world
from torch_xla._environment import integer

_store: dist.Store | None = None
_meetings: collections.Counter[tuple[int, ...]] = collections.Counter()


def _master() -> tuple[str, int]:
    return os.environ.get("MASTER_ADDR") or "127.0.0.1", integer("MASTER_PORT", 29500, least=1)


def _resolve(host: str) -> str:
    try:
        return str(min(socket.getaddrinfo(host, None), key=lambda found: found[0] != socket.AF_INET)[4][0])
    except socket.gaierror as error:
        raise ValueError(
            f"MASTER_ADDR should be the address of rank 0's host, but {host!r} is unknown: {error}"
        ) from None


def listen(host: str, port: int = 0) -> socket.socket:
    """Return a socket that listens on this one address."""
    address = _resolve(host)
    return socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)


def own_address() -> str:
    """Return the address at which the other processes reach this one: loopback, unless some are on other hosts."""
    if _world.size() == integer("LOCAL_WORLD_SIZE", 0):  # torchrun then puts the host's own name in MASTER_ADDR.
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(_master()[0]).is_loopback:
                return _master()[0]
        return "127.0.0.1"
    server = store()
    while isinstance(server, dist.PrefixStore):
        server = server.underlying_store
    master = _resolve(server.host if isinstance(server, dist.TCPStore) else _master()[0])
    if ipaddress.ip_address(master).is_loopback:
        return master
    with socket.socket(socket.AF_INET6 if ":" in master else socket.AF_INET, socket.SOCK_DGRAM) as route:
        route.connect((master, _master()[1]))  # This only looks up the route.
        return str(route.getsockname()[0])


def _await_server(host: str, port: int) -> None:
    deadline = time.monotonic() + _world.timeout()
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection((_resolve(host), port), timeout=1):
            return
        time.sleep(0.05)
    raise RuntimeError(
        f"rank 0 did not arrive within {_world.timeout()} seconds ({_world.TIMEOUT}): nothing listens at {host}:{port}"
    )


def _open() -> dist.Store:
    host, port = _master()
    timeout = timedelta(seconds=_world.timeout())
    if _world.rank() > 0 or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        _await_server(host, port)
        return dist.TCPStore(host, port, timeout=timeout)
    # Left to itself, the store would listen on all addresses.
    with listen(host, port) as listener:
        return dist.TCPStore(
            host,
            port,
            None,
            True,
            timeout,
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=listener.detach(),
        )


def adopt(given: dist.Store) -> None:
    """Use the store that `torch.distributed` has made, unless there is one already."""
    global _store
    while isinstance(given, dist.PrefixStore):
        given = given.underlying_store
    if _store is None:  # torchrun's own store outlives a restart, with all its keys.
        _store = dist.PrefixStore(f"xla/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", given)


def store() -> dist.Store:
    """Return the store, which rank 0 hosts unless torchrun does."""
    if _store is None:
        adopt(dist.distributed_c10d._get_default_store() if dist.is_initialized() else _open())
    assert _store is not None
    return _store


def meet(ranks: Sequence[int], purpose: str, payload: bytes = b"") -> list[bytes]:
    """Wait until these ranks have all called this, and return their payloads."""
    _meetings[tuple(ranks)] += 1
    name = f"meeting {_meetings[tuple(ranks)]} of {hash(tuple(ranks))}"
    keys = {rank: f"{name}: {rank}" for rank in ranks}
    deadline, pause = time.monotonic() + _world.timeout(), 0.001
    try:
        store().multi_set([keys[_world.rank()]], [payload])  # type: ignore[attr-defined]
        while not store().check(list(keys.values())):  # `wait` would be deaf to Ctrl-C.
            if time.monotonic() > deadline and (late := [rank for rank in ranks if not store().check([keys[rank]])]):
                raise RuntimeError(
                    f"{describe(late)} did not arrive {purpose} within {_world.timeout()} seconds ({_world.TIMEOUT})"
                )
            time.sleep(pause := min(2 * pause, 0.05))
        return store().multi_get(list(keys.values()))
    except dist.DistError as error:
        raise RuntimeError(f"the store at rank 0 is gone, so that process has ended: {error}") from None


def describe(ranks: Sequence[int]) -> str:
    """Return "rank 1", or "ranks 1, 2"."""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
