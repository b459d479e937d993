"""Finds the PJRT plugin for a device type other than the CPU."""

import os


def find(device_type: str) -> tuple[str, dict[str, object]]:
    """Return the path of the plugin's library, and the options for its client."""
    path = os.environ.get("PJRT_LIBRARY_PATH", "")
    if not os.path.isfile(path):
        raise ValueError(
            f"PJRT_DEVICE is {device_type!r}, so PJRT_LIBRARY_PATH should name its plugin, but is {path!r}"
        )
    return path, {}
