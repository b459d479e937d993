"""Pictures of shardings, and what a partitioned step would cost."""

from torch_xla._src.spmd import debugging as _debugging
from torch_xla._src.spmd.debugging import *  # noqa: F403
from torch_xla._src.util import publish as _publish

_publish(__name__, _debugging)
