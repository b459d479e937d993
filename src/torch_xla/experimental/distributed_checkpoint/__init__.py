"""Sharded checkpoints in the format of `torch.distributed.checkpoint`. They load on any mesh, and on any device."""

from torch_xla._src.checkpoint.manager import CheckpointManager, prime_optimizer
from torch_xla._src.checkpoint.planners import SPMDLoadPlanner, SPMDSavePlanner
from torch_xla._src.util import publish as _publish

__all__ = ["CheckpointManager", "SPMDLoadPlanner", "SPMDSavePlanner", "prime_optimizer"]

_publish(__name__)
