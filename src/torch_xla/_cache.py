"""Sets up the two caches of compiled programs, in memory and on disk. The environment holds their settings."""

import os
from dataclasses import dataclass

from torch_xla import _XLAC, _environment

_PATH = "XLA_PERSISTENT_CACHE_PATH"
_READ_ONLY = "XLA_PERSISTENT_CACHE_READ_ONLY"


@dataclass(frozen=True)
class Settings:
    """`folder` is empty if there is no disk cache."""

    max_programs: int
    folder: str
    read_only: bool
    max_mib: int


def settings() -> Settings:
    """Return what the environment asks for."""
    folder = os.environ.get(_PATH, "")
    return Settings(
        _environment.integer("XLA_COMPILATION_CACHE_SIZE", 512, least=1),
        folder and os.path.abspath(os.path.expanduser(folder)),
        _environment.flag(_READ_ONLY),
        _environment.integer("XLA_PERSISTENT_CACHE_MAX_MIB", 2048, least=1),
    )


def configure() -> None:
    """Apply the settings. The runtime calls this as it starts."""
    chosen = settings()
    _XLAC.set_max_cached_programs(chosen.max_programs)
    if chosen.folder:
        _XLAC.set_disk_cache(os.fsencode(chosen.folder), chosen.read_only, chosen.max_mib << 20)


def initialize_cache(path: str | os.PathLike[str], readonly: bool = False) -> None:
    """Keep compiled programs in the folder `path`, for this process and those that it starts.

    Call it before the first graph is compiled. With `readonly`, programs are loaded and none is stored.
    """
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise TypeError(f"initialize_cache expected the path of a folder, but got {path!r}")
    if os.path.exists(path) and not os.path.isdir(path):
        raise NotADirectoryError(f"initialize_cache expected the path of a folder, but {os.fspath(path)} is a file")
    if _XLAC.programs_made():
        raise RuntimeError("initialize_cache must be called before the first graph is compiled")
    os.environ[_PATH] = os.path.abspath(os.path.expanduser(path))
    os.environ[_READ_ONLY] = str(int(bool(readonly)))
    configure()
