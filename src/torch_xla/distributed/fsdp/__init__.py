"""Checkpointing of modules. The names of FSDP v1 can be imported, and raise when used."""

from torch_xla._unsupported import unsupported
from torch_xla.distributed.fsdp.utils import checkpoint_module

__all__ = ["checkpoint_module"]
__getattr__ = unsupported(__name__, FSDP_v1="XlaFullyShardedDataParallel consolidate_sharded_model_checkpoints")
