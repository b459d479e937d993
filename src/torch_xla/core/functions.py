"""Differentiable collectives. Not supported."""

from torch_xla._unsupported import unsupported

__getattr__ = unsupported(__name__, several_replicas="all_gather all_reduce")
