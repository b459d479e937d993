"""Builds and loads `simulated_device.cpp`, and makes it the ATen device of the CPU's plugin."""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

import torch

from torch_xla.experimental import plugins


class Plugin(plugins.DevicePlugin):
    def library_path(self):
        return os.environ["PJRT_LIBRARY_PATH"]

    def aten_device(self):
        return "privateuseone"


def install():
    """Return a function that reads one of the device's counters."""
    root = Path(torch.__file__).parent
    flags = ["-std=c++20", "-shared", "-fPIC", "-isystem", root / "include", "-L", root / "lib", "-lc10", "-ltorch_cpu"]
    with tempfile.TemporaryDirectory() as folder:
        command = [
            os.environ.get("CXX", "c++"),
            Path(__file__).with_suffix(".cpp"),
            *flags,
            "-o",
            f"{folder}/device.so",
        ]
        subprocess.run(command, check=True)
        loaded = ctypes.CDLL(f"{folder}/device.so")
    plugins.register_plugin("ACME", Plugin())
    return lambda name: ctypes.c_int64.in_dll(loaded, name).value
