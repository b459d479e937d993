"""Every setting: the environment variables, which no other module touches, and the switches of the C++ core."""

import os
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Self

from torch_xla import _XLAC
from torch_xla._src.util import T

getenv = os.environ.get  # For the user's own variables.


@dataclass
class Variable(Generic[T]):
    """An environment variable. It is read at each use, because programs often set it after their imports.

    `parse` returns None for a bad value, and `expected` describes the good ones. An empty value means the default.
    """

    name: str
    default: T
    doc: str
    parse: Callable[[str], T | None]
    expected: str = ""
    override: T | None = None  # A value for this process alone, which wins over the environment's.

    def get(self) -> T:
        """Return the value. A bad one is an error that names the variable."""
        if self.override is not None:
            return self.override
        text = os.environ.get(self.name, "")
        value = self.parse(text) if text.strip() else self.default
        if value is None:
            raise ValueError(f"the environment variable {self.name} should be {self.expected}, but is {text!r}")
        return value

    def is_set(self) -> bool:
        """Return whether the environment has the variable, even if it is empty."""
        return self.name in os.environ

    def set(self, value: T) -> None:
        """Change the environment, so that other libraries and child processes see the value too."""
        os.environ[self.name] = str(int(value) if isinstance(value, bool) else value)


def _text(name: str, default: str, doc: str) -> Variable[str]:
    return Variable(name, default, doc, str)


def _flag(name: str, doc: str, default: bool = False) -> Variable[bool]:
    values = {"0": False, "false": False, "1": True, "true": True}
    return Variable(name, default, doc, lambda text: values.get(text.strip().lower()), "0 or 1")


def _count(name: str, default: int, doc: str, least: int = 1) -> Variable[int]:
    def parse(text: str) -> int | None:
        return int(text) if text.isascii() and text.strip().isdigit() and least <= int(text) < 2**40 else None

    return Variable(name, default, doc, parse, f"a whole number, {least} or more")


def _fraction(text: str) -> float | None:
    return float(text) if re.fullmatch(r"0?\.\d*[1-9]\d*|1\.?0*", text.strip()) else None


def _choice(name: str, options: list[str], doc: str) -> Variable[str]:
    values = {option: option for option in options}
    return Variable(name, options[0], doc, lambda text: values.get(text.strip().lower()), f"one of {', '.join(values)}")


COMPOSITE_OPS = _text("XLA_COMPOSITE_OP", "default", "The ops that are emitted as composites")
COMPILE_POLICY = _choice("XLA_COMPILE_POLICY", ["auto", "always", "never"], "When graphs are compiled, not interpreted")
STRICT = _flag("XLA_STRICT", "A fallback to the CPU is an error")
VERIFY_KERNELS = _flag("XLA_VERIFY_KERNELS", "Check each kernel against its decomposition")
VERIFY_REPLAY = _flag("XLA_VERIFY_REPLAY", "Run a replayed step's code again, and check the recording against it")
HLO_DEBUG = _flag("XLA_HLO_DEBUG", "Put source lines in the HLO")
DEBUG_LEVEL = _count("PT_XLA_DEBUG_LEVEL", 0, "Above 0, explain each compile", least=0)
DUMP_FILE = _text("XLA_SAVE_TENSORS_FILE", "", "Append each new graph to this file")
DUMP_FORMAT = _choice("XLA_SAVE_TENSORS_FMT", ["text", "hlo", "stablehlo"], "The format of those graphs")
MAX_PROGRAMS = _count("XLA_COMPILATION_CACHE_SIZE", 512, "The most compiled programs that stay in memory")
DISK_CACHE_PATH = _text("XLA_PERSISTENT_CACHE_PATH", "", "The disk cache's folder; without one it is off")
DISK_CACHE_READ_ONLY = _flag("XLA_PERSISTENT_CACHE_READ_ONLY", "Load from the disk cache, and store nothing")
DISK_CACHE_MAX_MIB = _count("XLA_PERSISTENT_CACHE_MAX_MIB", 2048, "The disk cache's size limit")
PLATFORM = _text("PJRT_DEVICE", "CPU", "The platform")
ATEN_DEVICE = _choice("XLA_ATEN_DEVICE", ["auto", "none"], "Whether a device of PyTorch's interprets new graphs")
PLUGIN_PATH = _text("PJRT_LIBRARY_PATH", "", "The platform's PJRT plugin")
TPU_LIBRARY = _text("TPU_LIBRARY_PATH", "", "The TPU's plugin; by default libtpu's")
NEURON_LIBRARY = _text("NEURON_LIBRARY_PATH", "", "Neuron's plugin; by default libneuronxla's")
NEURON_CORES = _count("NEURONCORE_NUM_DEVICES", 1, "The processes that `launch` starts on Neuron")
CPU_DEVICES = _count("CPU_NUM_DEVICES", 1, "The devices of a process on the CPU platform")
BLOCK_CACHE = _flag("XLA_CPU_BLOCK_CACHE", "Patch jaxlib's allocator to reuse large blocks", default=True)
GPU_DEVICES = _count("GPU_NUM_DEVICES", 0, "The processes that `launch` starts on CUDA; by default one for each GPU")
USE_SPMD = _flag("XLA_USE_SPMD", "One program runs on all devices")
PEER_TIMEOUT = _count("XLA_PEER_TIMEOUT", 600, "The seconds that a process waits for another")

# The variables of torchrun and of other libraries.
RANK = _count("RANK", 0, "This process's index", least=0)
WORLD_SIZE = _count("WORLD_SIZE", 1, "The number of processes, if RANK is set")
LOCAL_RANK = _count("LOCAL_RANK", -1, "This process's index on its host; by default its rank", least=0)
SLURM_LOCAL_RANK = _count("SLURM_LOCALID", -1, "Stands in for LOCAL_RANK", least=0)
MPI_LOCAL_RANK = _count("OMPI_COMM_WORLD_LOCAL_RANK", -1, "Stands in for both", least=0)
LOCAL_WORLD_SIZE = _count("LOCAL_WORLD_SIZE", 0, "The number of processes on this host, if it is known", least=0)
GROUP_RANK = _count("GROUP_RANK", 0, "This host's index", least=0)
MASTER_ADDR = _text("MASTER_ADDR", "127.0.0.1", "The address of rank 0's host")
MASTER_PORT = _count("MASTER_PORT", 0, "The port of rank 0's store; by default 29500, or for `launch` a free one")
TORCHRUN_ID = _text("TORCHELASTIC_RUN_ID", "", "Set in the processes that torchrun starts")
TORCHRUN_HOSTS_STORE = _text("TORCHELASTIC_USE_AGENT_STORE", "", "True if torchrun hosts the store, not rank 0")
TORCHRUN_RESTARTS = _text("TORCHELASTIC_RESTART_COUNT", "0", "How often torchrun has restarted the job")
OMP_THREADS = _text("OMP_NUM_THREADS", "", "If it is set, `launch` does not divide the threads among its processes")
USE_TORCH_XLA = _text("USE_TORCH_XLA", "", "0 hides the device from torch.accelerator and from libraries")
XLA_FLAGS = _text("XLA_FLAGS", "", "XLA's own flags")
XLA_THREADS = _text("PJRT_NPROC", "", "XLA's threads; in a job of several processes, by default as many as PyTorch's")
GPU_PREALLOCATE = _flag("XLA_PYTHON_CLIENT_PREALLOCATE", "Take the GPU's memory at the start, and not as it is needed")
GPU_MEMORY_FRACTION = Variable(
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    0.0,
    "The most of it to take; 0.95, or 0.75 at the start",
    _fraction,
    "from 0 to 1",
)
GPU_ALLOCATOR = _choice("XLA_PYTHON_CLIENT_ALLOCATOR", ["default", "platform", "bfc", "cuda_async"], "XLA's allocator")
GPU_COLLECTIVE_MIB = _count("XLA_PYTHON_CLIENT_COLLECTIVE_MEM_SIZE_MB", 0, "The memory set aside for NCCL", least=0)
XLA_LOG_LEVEL = _text("TF_CPP_MIN_LOG_LEVEL", "1", "The least severity that jaxlib logs")

# PyTorch/XLA's variables that have no effect, by what to do instead.
_IGNORED = {
    "use torch.autocast('xla'), or convert the model": (
        "XLA_USE_BF16 XLA_DOWNCAST_BF16 XLA_USE_F16 XLA_USE_FP16 XLA_DOWNCAST_FP16 XLA_USE_32BIT_LONG"
    ),
    "set PJRT_DEVICE": "XRT_TPU_CONFIG XRT_DEVICE_MAP XRT_WORKERS",
    "set PT_XLA_DEBUG_LEVEL=2, XLA_HLO_DEBUG=1 or XLA_SAVE_TENSORS_FILE": (
        "PT_XLA_DEBUG PT_XLA_DEBUG_FILE XLA_IR_DEBUG XLA_METRICS_FILE XLA_SAVE_HLO_FILE"
    ),
    "use torch_xla.experimental.eager_mode": "XLA_USE_EAGER_DEBUG_MODE XLA_SYNC_WAIT XLA_GET_TENSORS_OPBYOP",
    "unset it": (
        "XLA_AUTO_SPMD XLA_DISABLE_FUNCTIONALIZATION XLA_EXPERIMENTAL XLA_NO_SPECIAL_SCALARS RATE_TRACKER_SMOOTHING"
    ),
}


def hides_device() -> bool:
    """Return whether `USE_TORCH_XLA` turns the device off, by the rule of transformers and accelerate."""
    return USE_TORCH_XLA.is_set() and USE_TORCH_XLA.get().upper() not in ("1", "ON", "YES", "TRUE")


def set_unless_set(**values: object) -> None:
    """Give a plugin's own variables these values, where the user has given none."""
    os.environ.update({name: str(value) for name, value in values.items() if name not in os.environ})


def warn_of_ignored_variables() -> None:
    """Warn of each variable of PyTorch/XLA's that is turned on, and has no effect here."""
    for advice, names in _IGNORED.items():
        for name in names.split():
            if getenv(name, "").lower() not in ("", "0", "false"):
                warnings.warn(
                    f"the environment variable {name} has no effect on the xla device; {advice}", stacklevel=2
                )


class Undo:
    """A change of a setting, which is already in force. `remove()`, or the end of a `with` block, takes it back."""

    def __init__(self, undo: Callable[[], None], affects_compiles: bool = True) -> None:
        self._undo: Callable[[], None] | None = undo
        self._affects_compiles = affects_compiles

    def remove(self) -> None:
        """Take the change back. Later calls do nothing."""
        undo, self._undo = self._undo, None
        if undo is not None:
            undo()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            # The setting is read when a graph is compiled, so what the block recorded must be launched now.
            if error is None and self._affects_compiles and _XLAC.anything_pending():
                _XLAC.sync(True, "the end of a block that changed a setting")
        finally:
            self.remove()


def change(affects_compiles: bool = True, **settings: object) -> Undo:
    """Change fields of the core's `Settings`, and return a way to restore them."""
    previous = {name: getattr(_XLAC.settings(), name) for name in settings}
    _XLAC.change_settings(**settings)
    return Undo(lambda: _XLAC.change_settings(**previous), affects_compiles)


def apply_at_import() -> None:
    """Hand the core the variables that it needs to record ops, and report bad values of the others early."""
    _XLAC.change_settings(source_locations=HLO_DEBUG.get(), strict=STRICT.get(), verify_kernels=VERIFY_KERNELS.get())
    _XLAC.change_settings(verify_replay=VERIFY_REPLAY.get())
    _XLAC.change_settings(compile_policy=_XLAC.CompilePolicy.__members__[COMPILE_POLICY.get()])
    cache_variables = (MAX_PROGRAMS, DISK_CACHE_READ_ONLY, DISK_CACHE_MAX_MIB)
    for variable in (*cache_variables, DEBUG_LEVEL, DUMP_FORMAT, PEER_TIMEOUT, CPU_DEVICES, BLOCK_CACHE):
        variable.get()


def disk_cache_folder() -> str:
    """Return the disk cache's absolute path, or "" if it is off."""
    return DISK_CACHE_PATH.get() and os.path.abspath(os.path.expanduser(DISK_CACHE_PATH.get()))


def apply_cache_settings() -> None:
    """Set up the two caches of compiled programs, in memory and on disk."""
    _XLAC.change_settings(
        max_cached_programs=MAX_PROGRAMS.get(),
        disk_cache_folder=os.fsencode(disk_cache_folder()),
        disk_cache_read_only=DISK_CACHE_READ_ONLY.get(),
        disk_cache_bytes=DISK_CACHE_MAX_MIB.get() << 20,
    )
