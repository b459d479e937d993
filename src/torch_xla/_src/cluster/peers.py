"""Connects to the job's other processes, exchanges small messages with them, and explains gloo's errors."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from torch_xla import _XLAC
from torch_xla._src import config
from torch_xla._src.cluster import kv_store
from torch_xla._src.runtime import world


@dataclass(frozen=True)
class Peers:
    """What XLA's client needs to know, and this process's connections."""

    host: str
    coordinator_host: str
    coordinator_address: str
    group: "dist.ProcessGroupGloo"
    coordinator_socket: int  # A bare descriptor, so that it stays open until the process exits.


_lock = threading.Lock()
_joined: Peers | None = None
_exit_notices = b""  # From the coordinator: a line for each rank that has exited.


def gloo_group(store: dist.Store, rank: int, size: int, timeout: timedelta) -> "dist.ProcessGroupGloo":
    """Return a group for CPU tensors. PyTorch's own would listen on the address of the host's name."""
    host = kv_store.own_address()
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices = [_XLAC.with_batch_scheduling(lambda: dist.ProcessGroupGloo.create_device(hostname=host))]
    options._timeout = timeout
    with explained():
        return dist.ProcessGroupGloo(store, rank, size, options)


def _start_coordinator(host: str) -> bytes:
    program = os.path.join(os.path.dirname(__file__), "coordinator.py")
    with kv_store.listen(host) as listener, warnings.catch_warnings(action="ignore", category=ResourceWarning):
        arguments = map(str, (listener.fileno(), world.process_count(), config.PEER_TIMEOUT.get()))
        subprocess.Popen(
            [sys.executable, "-P", program, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,  # Signals to the job must not end it before the ranks.
        )
        return f"{host} {listener.getsockname()[1]}".encode()


def join() -> Peers | None:
    """Wait for the job's other processes, if it has any."""
    global _joined
    rank, size = world.launched_rank(), world.launched_count()
    if size == 1 or _joined is not None:
        return _joined
    host = kv_store.own_address()
    kv_store.barrier(range(size), "to start the xla device")
    timeout = config.PEER_TIMEOUT.get()
    group = gloo_group(dist.PrefixStore("peers", kv_store.store()), rank, size, timedelta(seconds=timeout))
    coordinator_host, port = _gather(group, _start_coordinator(host) if rank == 0 else b"")[0].decode().split()
    connection = socket.create_connection((coordinator_host, int(port)), timeout)
    connection.sendall(f"{rank}\n".encode())
    with connection.makefile("rb", buffering=0) as lines:
        address = lines.readline().decode().strip()
    if not address:
        raise RuntimeError("XLA's coordination service, which rank 0 starts, has failed")
    _gather(group, b"")  # A barrier: XLA would abort if one rank connected and another had failed.
    _joined = Peers(host, coordinator_host, address, group, connection.detach())
    return _joined


def _all_gather(group: "dist.ProcessGroupGloo", tensor: torch.Tensor) -> list[torch.Tensor]:
    parts = [torch.empty_like(tensor) for _ in range(group.size())]
    with explained():
        group.allgather([parts], [tensor]).wait()  # type: ignore[attr-defined]
    return parts


def _synchronize_at(group: "dist.ProcessGroupGloo", point: int, number: int) -> list[int]:
    """Gather each rank's `number`, and raise unless all passed the same `point`, which identifies the caller."""
    headers = [part.tolist() for part in _all_gather(group, torch.tensor([point, number], device="cpu"))]
    if others := [rank for rank, header in enumerate(headers) if header[0] != point]:
        raise RuntimeError(
            f"rank {group.rank()} and {kv_store.describe(others)} are at different points of the program. "
            "Under SPMD all processes must record the same work, and sync and read tensors at the same points"
        )
    return [header[1] for header in headers]


def _gather(group: "dist.ProcessGroupGloo", payload: bytes) -> list[bytes]:
    lengths = _synchronize_at(group, 0, len(payload))
    if max(lengths) == 0:
        return [b""] * len(lengths)
    parts = _all_gather(group, torch.frombuffer(bytearray(payload.ljust(max(lengths))), dtype=torch.uint8))
    return [part.numpy()[:length].tobytes() for part, length in zip(parts, lengths, strict=True)]


def meet_group(ranks: list[int]) -> None:
    """Wait for a group's other processes. Those that no launcher has started are left to their plugin."""
    if world.launched_count() > 1:
        kv_store.barrier(ranks, "at a group's first collective")


def exchange(payload: bytes) -> list[bytes]:
    """Wait for all processes, and return their payloads. The runtime must have started."""
    if _joined is None:  # No launcher started the job.
        ranks = range(world.process_count())
        return kv_store.barrier(ranks, "at a meeting of the processes", payload) if len(ranks) > 1 else [payload]
    with _lock:
        return _gather(_joined.group, payload)


@contextlib.contextmanager
def _deferring_interrupts() -> Iterator[list[int]]:
    """Collect SIGINTs in the list instead of handling them. If the block fails, the signal is raised again."""
    held: list[int] = []
    if threading.current_thread() is not threading.main_thread() or not callable(signal.getsignal(signal.SIGINT)):
        yield held
        return
    handler = signal.signal(signal.SIGINT, lambda number, _: held.append(number))
    try:
        try:
            yield held
        finally:
            signal.signal(signal.SIGINT, handler)
    except BaseException:
        if held:
            signal.raise_signal(signal.SIGINT)
        raise


def agree_on_program(program: int, uploads: int) -> bool:
    """Wait until all processes are about to run the program with this digest. The runtime calls this.

    Return whether Ctrl-C came meanwhile. The others now run the program, so this process must start it before it stops.
    """
    if _joined is None:  # The client found its peers by itself.
        return False
    with _lock, _deferring_interrupts() as interrupts:
        all_uploads = _synchronize_at(_joined.group, program >> 1 | 1, uploads >> 1)
    if len(set(all_uploads)) > 1:
        warnings.warn(
            "the processes have uploaded different values, or drawn from different seeds, for what SPMD takes to be "
            "one tensor, so results are wrong. Seed all processes alike, and load their own rows with minibatch=True",
            stacklevel=2,
        )
    return bool(interrupts)


def _ended_ranks() -> list[int]:
    global _exit_notices
    if _joined is not None:
        waiting = select.poll()
        waiting.register(_joined.coordinator_socket, select.POLLIN)
        with contextlib.suppress(OSError):
            if waiting.poll(0 if _exit_notices else 500):
                _exit_notices += os.read(_joined.coordinator_socket, 1 << 16)
    return [int(rank) for rank in _exit_notices.split()]


def explain(text: str) -> str:
    """Return an error's text, prefixed with the cause if that is another process's exit or time-out."""
    if "a peer " in text:  # An inner call has explained it already.
        return text
    if "nccl" in text.lower() and (ranks := _ended_ranks()):
        return f"a peer has died or left the job ({kv_store.describe(ranks)} ended): {text}"
    if "gloo" not in text.lower():
        return text
    if any(sign in text.lower() for sign in ("timed out", "timeout")):
        ended = f" ({kv_store.describe(ranks)} ended)" if (ranks := _ended_ranks()) else ""
        limit = f"{config.PEER_TIMEOUT.name}={config.PEER_TIMEOUT.get()}"
        return f"a peer did not join a collective within the time-out, {limit}{ended}: {text}"
    if any(sign in text for sign in ("by peer", "Socket closed", "Broken pipe", "Connection refused")):
        who = kv_store.describe(ranks) if (ranks := _ended_ranks()) else "its connection"
        return f"a peer has died or left the job ({who} ended): {text}"
    return text


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Prefix an error that gloo raises in the block with its cause."""
    try:
        yield
    except RuntimeError as error:
        if (text := explain(str(error))) == str(error):
            raise
        raise RuntimeError(text) from None
