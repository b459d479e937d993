"""Tools that show what the device did."""

from torch_xla.debug import metrics, profiler

__all__ = ["metrics", "profiler"]
