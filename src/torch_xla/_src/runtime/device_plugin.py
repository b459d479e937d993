"""The platforms other than the CPU: each is a PJRT plugin, and a `DevicePlugin` that describes it."""

import importlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

from torch_xla._src import config
from torch_xla._src.runtime import world

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE, _TPUS = 0x1AE0, (0x27, 0x5E, 0x62, 0x63, 0x6F, 0x76)


def library_in(package: str) -> str | None:
    """Return the plugin in a package's folder, without importing the package, which would import JAX."""
    try:
        spec = importlib.util.find_spec(package)
    except ModuleNotFoundError:
        return None
    folders = [] if spec is None else list(spec.submodule_search_locations or [os.path.dirname(spec.origin or "")])
    libraries = [path for folder in folders for path in Path(folder).glob("*.so") if ".cpython-" not in path.name]
    return str(max(libraries, key=lambda path: path.stat().st_size)) if libraries else None


def cuda_device_count() -> int:
    """Return how many GPUs the driver shows. This needs no CUDA build of torch, and makes no context."""
    # In another process, because a child that is forked after `cuInit` cannot use CUDA.
    source = "from ctypes import *; d, n = CDLL('libcuda.so.1'), c_int(); d.cuInit(0); d.cuDeviceGetCount(byref(n))"
    asked = subprocess.run([sys.executable, "-Sc", f"{source}; print(n.value)"], capture_output=True, check=False)
    return int(asked.stdout or 0)


class DevicePlugin:
    """Describes a platform. A subclass gives `library_path`; the other hooks suit a host with one device."""

    def library_path(self) -> str:
        """Return the path of the PJRT plugin's library."""
        raise NotImplementedError(f"{type(self).__name__} should define library_path()")

    def client_create_options(self) -> dict[str, object]:
        """Return the options for the PJRT client: booleans, numbers, strings and lists of integers."""
        return {}

    def host_index(self) -> int:
        """Return this host's index, for a job whose launcher gives none."""
        return 0

    def physical_chip_count(self) -> int:
        """Return how many processes `launch` starts on this host."""
        return 1

    def configure_single_process(self) -> None:
        """Prepare a process that `launch` runs alone. It is called before the client starts."""

    def configure_multiprocess(self, local_rank: int, local_world_size: int) -> None:
        """Prepare one of several processes of `launch` or torchrun. It is called before the client starts."""

    def requires_xla_coordinator(self) -> bool:
        """Return whether the clients of a job find each other through XLA's coordination service."""
        return True

    def has_64_bit_types(self) -> bool:
        """Return whether the compiler takes f64, i64 and complex128. If not, tensors of those are kept in 32 bits."""
        return True

    def aten_device(self) -> str | None:
        """Return the PyTorch device that addresses the plugin's memory, or None to compile new graphs in segments.

        The default, `"auto"`, is the CPU if that memory is the host's, and `"cuda"` for CUDA if torch has that.
        """
        return "auto"

    def needs_safeguards(self) -> bool:
        """Return whether the compiler may change values, as by contracting a multiply into an add.

        If so, its modules get the safeguards against that: subtractions of zero, and optimization barriers.
        """
        return True


class Library(DevicePlugin):
    """A plugin of which only the path is known."""

    def __init__(self, path: str) -> None:
        self._path = path

    def library_path(self) -> str:
        return self._path


class _Packaged(DevicePlugin):
    """One of JAX's own plugins, which a pip extra installs in one of these packages."""

    def __init__(self, extra: str, *packages: str) -> None:
        self._extra, self._packages = extra, packages

    def library_path(self) -> str:
        if path := next(filter(None, map(library_in, self._packages)), None):
            return path
        raise ValueError(
            f"PJRT_DEVICE is {self._extra.upper()!r}, but its plugin is not installed; "
            f"in Lazuli's source folder, run: pip install '.[{self._extra}]'"
        )


class _Cuda(_Packaged):
    def physical_chip_count(self) -> int:
        return config.GPU_DEVICES.get() or max(cuda_device_count(), 1)


class _Tpu(_Packaged):
    def library_path(self) -> str:
        return config.TPU_LIBRARY.get() or super().library_path()

    def physical_chip_count(self) -> int:
        ids = [[int((each / name).read_text(), 16) for name in ("vendor", "device")] for each in _PCI_DEVICES.glob("*")]
        return max(sum(vendor == _GOOGLE and device in _TPUS for vendor, device in ids), 1)

    def configure_multiprocess(self, local_rank: int, local_world_size: int) -> None:
        if world.launched_count() > local_world_size and not config.getenv("TPU_PROCESS_ADDRESSES"):
            raise NotImplementedError("a job on several TPU hosts needs TPU_PROCESS_ADDRESSES and TPU_PROCESS_BOUNDS")
        ports = range(8476, 8476 + local_world_size)
        config.set_unless_set(
            TPU_CHIPS_PER_PROCESS_BOUNDS="1,1,1",
            TPU_PROCESS_BOUNDS=f"{min(local_world_size, 2)},{max(local_world_size // 2, 1)},1",
            TPU_PROCESS_ADDRESSES=",".join(f"localhost:{port}" for port in ports),
            TPU_PROCESS_PORT=ports[local_rank],
            TPU_VISIBLE_CHIPS=local_rank,
            CLOUD_TPU_TASK_ID=world.launched_rank(),
        )

    def requires_xla_coordinator(self) -> bool:
        return False


class _Neuron(DevicePlugin):
    def library_path(self) -> str:
        if not (config.NEURON_LIBRARY.get() or importlib.util.find_spec("libneuronxla")):
            raise ValueError("PJRT_DEVICE is 'NEURON', but its plugin is not installed; install AWS's libneuronxla")
        return (
            config.NEURON_LIBRARY.get()
            or importlib.import_module("libneuronxla.libneuronpjrt_path").libneuronpjrt_path()
        )

    def physical_chip_count(self) -> int:
        return config.NEURON_CORES.get()

    def configure_multiprocess(self, local_rank: int, local_world_size: int) -> None:
        config.set_unless_set(
            NEURON_PJRT_PROCESS_INDEX=world.launched_rank(),
            NEURON_PJRT_PROCESSES_NUM_DEVICES=",".join("1" * world.launched_count()),
            NEURON_RT_VISIBLE_CORES=local_rank,
            NEURON_RT_ROOT_COMM_ID=f"{config.MASTER_ADDR.get()}:62182",
        )

    def requires_xla_coordinator(self) -> bool:
        return False

    def has_64_bit_types(self) -> bool:
        return False


BUILT_IN: dict[str, DevicePlugin] = {
    "CUDA": _Cuda("cuda", "jax_plugins.xla_cuda13", "jax_plugins.xla_cuda12"),
    "TPU": _Tpu("tpu", "libtpu"),
    "NEURON": _Neuron(),
}
