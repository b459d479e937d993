"""What importing the package does: read the environment, and hook into PyTorch. It starts no runtime."""

import atexit
import os

from torch_xla import (
    _XLAC,
    _cache,
    _composite_list,
    _custom_ops,
    _explain,
    _hub_kernels,
    _shutdown,
    _torch_hooks,
    _world,
)
from torch_xla._environment import flag


def run() -> None:
    """Apply the environment's settings and install the hooks."""
    _XLAC.trace_sources(flag("XLA_HLO_DEBUG"))
    _XLAC.set_strict(flag("XLA_STRICT"))
    _XLAC.set_verify_kernels(flag("XLA_VERIFY_KERNELS"))
    _composite_list.apply(os.environ.get("XLA_COMPOSITE_OP", "").strip() or "default", "XLA_COMPOSITE_OP")
    for read_later in (_cache.settings, _explain.debug_level, _explain.dump_format, _world.timeout, _world.cpu_devices):
        read_later()  # A bad value is better reported now.
    _torch_hooks.install()
    _hub_kernels.install()
    _custom_ops.install()
    atexit.register(_shutdown.finish_work_in_flight)
