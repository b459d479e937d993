"""Planners with which each process writes and reads only the shards of its own devices."""

from torch_xla._src.checkpoint import planners as _planners
from torch_xla._src.checkpoint.planners import *  # noqa: F403
from torch_xla._src.util import publish as _publish

_publish(__name__, _planners)
