"""Sharded checkpoints in the format of `torch.distributed.checkpoint`. They load on any mesh, and on any device."""

from torch_xla.experimental.distributed_checkpoint.manager import CheckpointManager, prime_optimizer
from torch_xla.experimental.distributed_checkpoint.planners import SPMDLoadPlanner, SPMDSavePlanner

__all__ = ["CheckpointManager", "SPMDLoadPlanner", "SPMDSavePlanner", "prime_optimizer"]
