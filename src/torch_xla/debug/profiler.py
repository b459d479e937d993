"""XLA's profiler. Its traces show each fusion and kernel beside your own spans, and open in XProf and Perfetto."""

from torch_xla._src.diagnostics import profiler as _profiler
from torch_xla._src.diagnostics.profiler import *  # noqa: F403
from torch_xla._src.util import publish as _publish

_publish(__name__, _profiler)
