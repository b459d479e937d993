"""The key-value store through which a job's processes find each other, and the addresses that they listen on."""

import collections
import contextlib
import ipaddress
import socket
import time
from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist

from torch_xla._src import config
from torch_xla._src.runtime import world

_store: dist.Store | None = None
_barriers: collections.Counter[tuple[int, ...]] = collections.Counter()


def _master() -> tuple[str, int]:
    return config.MASTER_ADDR.get(), config.MASTER_PORT.get() or 29500


def _in_time() -> str:
    return f"within {config.PEER_TIMEOUT.get()} seconds ({config.PEER_TIMEOUT.name})"


def _resolve(host: str) -> str:
    try:
        return str(min(socket.getaddrinfo(host, None), key=lambda found: found[0] != socket.AF_INET)[4][0])
    except socket.gaierror as error:
        message = f"MASTER_ADDR should be the address of rank 0's host, but {host!r} is unknown: {error}"
        raise ValueError(message) from None


def listen(host: str, port: int = 0) -> socket.socket:
    """Return a socket that listens on this one address."""
    address = _resolve(host)
    return socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)


def own_address() -> str:
    """Return the address at which the other processes reach this one: loopback, unless some are on other hosts."""
    if world.process_count() in (1, config.LOCAL_WORLD_SIZE.get()):
        # On a single host, torchrun puts the host's own name in MASTER_ADDR.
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
    deadline = time.monotonic() + config.PEER_TIMEOUT.get()
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection((_resolve(host), port), timeout=1):
            return
        time.sleep(0.05)
    raise RuntimeError(f"rank 0 did not arrive {_in_time()}: nothing listens at {host}:{port}")


def _open() -> dist.Store:
    host, port = _master()
    timeout = timedelta(seconds=config.PEER_TIMEOUT.get())
    if world.process_index() > 0 or config.TORCHRUN_HOSTS_STORE.get() == "True":
        _await_server(host, port)
        return dist.TCPStore(host, port, timeout=timeout)
    # Without a socket of ours, the store would listen on all addresses.
    with listen(host, port) as listener:
        descriptor = listener.detach()
    return dist.TCPStore(
        host, port, None, True, timeout, wait_for_workers=False, multi_tenant=True, master_listen_fd=descriptor
    )


def adopt(given: dist.Store) -> None:
    """Use the store that `torch.distributed` has made, unless there is one already."""
    global _store
    while isinstance(given, dist.PrefixStore):
        given = given.underlying_store
    if _store is None:  # torchrun's own store outlives a restart, with all its keys.
        _store = dist.PrefixStore(f"xla/{config.TORCHRUN_RESTARTS.get()}", given)


def store() -> dist.Store:
    """Return the store, which rank 0 hosts unless torchrun does."""
    if _store is None:
        adopt(dist.distributed_c10d._get_default_store() if dist.is_initialized() else _open())
    assert _store is not None
    return _store


def barrier(ranks: Sequence[int], purpose: str, payload: bytes = b"") -> list[bytes]:
    """Wait until these ranks have all called this, and return their payloads."""
    _barriers[tuple(ranks)] += 1
    name = f"barrier {_barriers[tuple(ranks)]} of {hash(tuple(ranks))}"
    keys = {rank: f"{name}: {rank}" for rank in ranks}
    deadline, pause = time.monotonic() + config.PEER_TIMEOUT.get(), 0.001
    try:
        store().multi_set([keys[world.process_index()]], [payload])  # type: ignore[attr-defined]
        while not store().check(list(keys.values())):  # Ctrl-C cannot interrupt the store's `wait`.
            if time.monotonic() > deadline and (late := [rank for rank in ranks if not store().check([keys[rank]])]):
                raise RuntimeError(f"{describe(late)} did not arrive {purpose} {_in_time()}")
            time.sleep(pause := min(2 * pause, 0.05))
        return store().multi_get(list(keys.values()))
    except dist.DistError as error:
        raise RuntimeError(f"the store at rank 0 is gone, so that process has ended: {error}") from None


def describe(ranks: Sequence[int]) -> str:
    """Return "rank 1", or "ranks 1, 2"."""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
