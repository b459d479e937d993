"""Checks that jaxlib, JAX's GPU plugins and this build fit together. A pair that does not would crash the process."""

import contextlib
import importlib
import importlib.util
import os
import re
from importlib import metadata
from pathlib import Path

from torch_xla._built_for import JAXLIB_VERSION

_LIBRARY_VERSIONS = (
    "cuda_driver_get_version",
    "cuda_runtime_get_version",
    "cudnn_get_version",
    "cublas_get_version",
)


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version.partition("+")[0])]


def _toolkit_of(library: str) -> str | None:
    """Return "cuda13" or the like for one of JAX's own GPU plugins."""
    found = re.fullmatch(r"xla_((?:cuda|rocm)\d+)", Path(library).parent.name)
    return found[1] if found else None


def check(library: str) -> None:
    """Raise unless the installed jaxlib suits this build, and the PJRT plugin in `library`, if there is one."""
    jaxlib = metadata.version("jaxlib")
    if _numbers(jaxlib) < _numbers(JAXLIB_VERSION):
        raise RuntimeError(
            f"torch_xla was built against jaxlib {JAXLIB_VERSION}, and needs that or a later one, but jaxlib {jaxlib} "
            f"is installed. Run: pip install 'jaxlib=={JAXLIB_VERSION}', or build torch_xla again with `pip install .`"
        )
    if (toolkit := _toolkit_of(library)) is None:
        return
    runtime = metadata.distributions(name=f"jax-{toolkit}-pjrt", path=[str(Path(library).parents[2])])
    for part in (*runtime, *list(metadata.distributions(name=f"jax-{toolkit}-plugin"))[:1]):
        if _numbers(part.version) != _numbers(jaxlib):
            plugin = f"jax-{toolkit}-plugin" + "[with-cuda]" * toolkit.startswith("cuda")
            # Plugins can be behind jaxlib, so the version is the plugin's wherever this build allows that.
            both = max(part.version, JAXLIB_VERSION, key=_numbers)
            raise RuntimeError(
                f"jaxlib and its GPU plugin must have one version, but jaxlib is {jaxlib} and {part.name} is "
                f"{part.version}. Run: pip install 'jaxlib=={both}' '{plugin}=={both}'"
            )


def _cuda_package(library: str) -> str | None:
    package = f"jax_{_toolkit_of(library)}_plugin"
    return package if package.startswith("jax_cuda") and importlib.util.find_spec(package) else None


def extension_for(library: str) -> str:
    """Return the module that registers FFI handlers with JAX's CUDA plugin, or "" for any other library."""
    return f"{package}.cuda_plugin_extension" if (package := _cuda_package(library)) else ""


def identity_of(library: str) -> str:
    """Return a text that changes with a plugin's file, and for CUDA's with the driver, cuDNN and cuBLAS."""
    file = os.stat(library)
    facts = [file.st_size, file.st_mtime_ns]
    if package := _cuda_package(library):
        versions = importlib.import_module(f"{package}._versions")
        for name in _LIBRARY_VERSIONS:
            with contextlib.suppress(RuntimeError):  # A library is missing, which the client reports if it matters.
                facts.append(getattr(versions, name)())
    return repr(facts)
