"""The package's names, under the path by which programs written for PyTorch/XLA also import them."""

from torch_xla.distributed.spmd import *  # noqa: F403
