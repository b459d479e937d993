"""What DTensor's `distribute_tensor` and `distribute_module` call for a `DeviceMesh` of xla devices."""

from torch_xla._src.spmd import dtensor as _dtensor
from torch_xla._src.spmd.dtensor import *  # noqa: F403
from torch_xla._src.util import publish as _publish

_publish(__name__, _dtensor)
