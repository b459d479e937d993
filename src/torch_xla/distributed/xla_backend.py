"""The `xla` backend of `torch.distributed`. Not supported."""

from torch_xla._unsupported import unsupported

__getattr__ = unsupported(__name__, several_replicas="ProcessGroupXla")
