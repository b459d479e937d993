"""What Lightning asks in order to find the device, which it calls a TPU. Nothing here starts the runtime."""

import torch

from torch_xla._src import config
from torch_xla._src.cluster import launcher
from torch_xla._src.runtime import platform


def num_available_devices() -> int:
    """Return how many replicas Lightning may start: none, if it is not to use the device.

    Lightning prefers it to every other accelerator, so it is hidden if there is a GPU and no `PJRT_DEVICE`.
    `USE_TORCH_XLA=0` hides it, as it does from transformers and accelerate.
    """
    if config.hides_device():
        return 0
    return launcher.replicas_to_start() if config.PLATFORM.is_set() or not torch.cuda.is_available() else 0


def get_tpu_env() -> dict[str, str]:
    """Describe the hardware, without asking any service."""
    return {"TYPE": platform.device_type(), "ACCELERATOR_TYPE": platform.device_type()}
