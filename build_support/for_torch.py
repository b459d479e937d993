"""Builds against the torch and the jaxlib of the environment that the package goes into, so that pip replaces neither.

Libraries expect torch_xla to be numbered as that torch is, and the extension links to no other.
"""

import functools
import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from importlib import metadata, util
from typing import NamedTuple

RELEASE = 0  # The patch number: counts Lazuli's releases for one minor version of torch.
TORCH_MINORS = ("2.11", "2.12", "2.13", "2.14")
OLDEST_JAXLIB, JAXLIB_LIMIT = "0.10.2", "0.13"
NEWEST_CUDA_PLUGIN = "0.12.1"  # jaxlib may be ahead of it. The two work together only at one version.
# For an environment that has none.
REQUIREMENTS = {"torch": "torch==2.13.0", "jaxlib": f"jaxlib>={OLDEST_JAXLIB},<={NEWEST_CUDA_PLUGIN}"}


class Package(NamedTuple):
    """An installed package. The version has no local part, such as `+cpu`."""

    version: str
    folder: str


def _visible(name: str) -> Package | None:
    """It is not imported: importing torch would load an installed torch_xla, and is slow."""
    spec = util.find_spec(name)
    folders = spec and spec.origin and spec.submodule_search_locations
    return Package(metadata.version(name).partition("+")[0], folders[0]) if folders else None


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


@functools.cache
def _users(name: str) -> Package | None:
    """pip isolates a build by these two variables, and runs it with the environment's own interpreter.

    FFI handlers work with a newer jaxlib than their headers', and not with an older one. So the headers of one that is
    ahead of the CUDA plugin are not used, and the extra `cuda` can still be installed.
    """
    environment = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    found = json.loads(subprocess.check_output([sys.executable, __file__, name], env=environment))
    if found and name == "jaxlib" and not _numbers(OLDEST_JAXLIB) <= _numbers(found[0]) <= _numbers(NEWEST_CUDA_PLUGIN):
        return None
    return found and Package(*found)


def package(name: str) -> Package:
    """Return the torch or the jaxlib to build against: the user's, or else the build environment's."""
    if (found := _users(name) or _visible(name)) is None:
        sys.exit(f"Lazuli needs {name} to build. Run: pip install '{REQUIREMENTS[name]}'")
    if name == "torch" and not found.version.startswith(tuple(f"{minor}." for minor in TORCH_MINORS)):
        sys.exit(
            f"Lazuli builds for torch {TORCH_MINORS[0]} to {TORCH_MINORS[-1]}, but this environment has "
            f"{found.version}. To replace that, run: pip install '{REQUIREMENTS[name]}'"
        )
    return found


def version() -> str:
    """Return this package's version."""
    major, minor, *_ = package("torch").version.split(".")
    return f"{major}.{minor}.{RELEASE}"


def paired_extras() -> dict[str, list[str]]:
    """Return the requirements of the extras that must have jaxlib's version."""
    paired = min(package("jaxlib").version, NEWEST_CUDA_PLUGIN, key=_numbers)
    return {
        "cuda": [f"jaxlib=={paired}", f"jax-cuda13-plugin[with-cuda]=={paired}"],
        "test": [f"jax-cuda13-pjrt=={paired}; platform_machine == 'x86_64'"],
    }


def get_requires_for_dynamic_metadata(settings: Mapping[str, object]) -> list[str]:
    """Return what the build environment must add. scikit-build-core calls this hook."""
    return [requirement for name, requirement in REQUIREMENTS.items() if not _users(name)]


def dynamic_metadata(settings: Mapping[str, object], project: Mapping[str, object]) -> dict[str, object]:
    """Return the dynamic fields of pyproject.toml. scikit-build-core calls this hook."""
    bound = [f"torch=={package('torch').version}", f"jaxlib>={package('jaxlib').version},<{JAXLIB_LIMIT}"]
    return {"version": version(), "dependencies": bound, "optional-dependencies": paired_extras()}


if __name__ == "__main__":
    print(json.dumps(_visible(sys.argv[1])))
