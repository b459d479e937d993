"""Counts and times of what the device did: compiles, runs, transfers and fallbacks."""

from torch_xla._src.diagnostics import metrics as _metrics
from torch_xla._src.diagnostics.metrics import *  # noqa: F403
from torch_xla._src.util import publish as _publish

_publish(__name__, _metrics)
