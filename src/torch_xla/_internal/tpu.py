"""What Lightning asks in order to find the device, which it calls a TPU. Nothing here starts the runtime."""

import os

import torch

from torch_xla import _launch, runtime


def num_available_devices() -> int:
    """Return how many replicas Lightning may start: none, if it is not to use the device.

    Lightning prefers it to every other accelerator, so it steps back for a GPU unless `PJRT_DEVICE` asks for it.
    `USE_TORCH_XLA=0` hides it, as it does from transformers and accelerate.
    """
    if os.environ.get("USE_TORCH_XLA", "1").upper() not in ("1", "ON", "YES", "TRUE"):
        return 0
    return _launch.process_count() if "PJRT_DEVICE" in os.environ or not torch.cuda.is_available() else 0


def get_tpu_env() -> dict[str, str]:
    """Describe the hardware, without asking any service."""
    return {"TYPE": runtime.device_type(), "ACCELERATOR_TYPE": runtime.device_type()}
