"""Replaces files so that a failure, a kill or a power cut leaves either the old content or the new.

New content goes to a hidden partial file beside the target, which is then renamed over it. The writer holds a lock on
the partial file, which is how others tell a write in progress from one whose process was killed.
"""

import contextlib
import fcntl
import os
import shutil
import socket
import time
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

_LONGEST_WRITE = 24 * 3600  # Seconds after which a partial file is abandoned. Another host's locks may not show.


def _partial_name(target: str = "*", host: str = "*", token: str = "*") -> str:
    return f".torch_xla-{target}-{host}-{token}.partial"


def _digest(name: str) -> str:
    return f"{zlib.crc32(os.fsencode(name)):08x}"


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def flush(path: Path) -> None:
    """Make a file's content, or the names in a folder, durable, if the file system can."""
    with contextlib.suppress(OSError), _opened(path) as descriptor:
        os.fsync(descriptor)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Wait for an exclusive lock on a folder, and hold it, if its file system has locks."""
    with _opened(folder) as descriptor:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # Closing would not unlock while a forked child has the descriptor.
                fcntl.flock(descriptor, fcntl.LOCK_UN)


def can_replace(path: Path) -> bool:
    """Return whether `path` is a writable regular file, or none yet, in a writable folder."""
    is_ordinary = not path.exists() or (path.is_file() and os.access(path, os.W_OK))
    return is_ordinary and os.access(path.parent, os.W_OK)


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` if the block succeeds. The mode is kept. A link is not followed.

    Unless it is `durable`, nothing waits for the disk, so a power cut may leave it incomplete.
    """
    partial = path.with_name(_partial_name(_digest(path.name), _digest(socket.gethostname()), os.urandom(8).hex()))
    try:
        with partial.open("xb") as file:
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
            with contextlib.suppress(OSError):
                shutil.copymode(path, partial)
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
            os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
    if durable:
        flush(path.parent)


def remove_abandoned(folder: Path) -> None:
    """Delete the partial files that killed processes have left in a folder."""
    of_this_host = _partial_name(host=_digest(socket.gethostname()))
    for partial in folder.glob(_partial_name()):
        with contextlib.suppress(OSError):  # It is locked, gone, or another user's.
            if time.time() - partial.stat().st_mtime > _LONGEST_WRITE:
                partial.unlink()
            elif partial.match(of_this_host):
                with partial.open("r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    partial.unlink()


def replace_index(
    path: Path, write: Callable[[BinaryIO], Collection[Path]], stored: Callable[[], Iterable[Path]]
) -> None:
    """Replace a file that names other files, and only then delete those of `stored()` that it does not name.

    `write(index)` writes the index and its files, and returns those. It must change no file that the old index names.
    If several processes save at once, the last to finish deletes the stale files.
    """
    with replacing(path) as index:
        wanted = set(write(index))
        index.flush()
        ours = os.fstat(index.fileno())
    # List first: the writer of a listed file then still has a partial index, has replaced the index, or has failed.
    stale = set(stored()) - wanted
    remove_abandoned(path.parent)
    if any(path.parent.glob(_partial_name(_digest(path.name)))):
        return
    current = path.stat()
    if (current.st_ino, current.st_mtime_ns) == (ours.st_ino, ours.st_mtime_ns):
        for file in stale:
            file.unlink(missing_ok=True)
