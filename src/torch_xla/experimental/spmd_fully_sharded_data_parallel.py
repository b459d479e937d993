"""FSDP on SPMD. Not supported."""

from torch_xla._unsupported import unsupported

__getattr__ = unsupported(__name__, SPMD="SpmdFullyShardedDataParallel")
