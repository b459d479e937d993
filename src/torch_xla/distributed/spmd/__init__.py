"""One program on many devices: meshes, shardings, and the patched Linear."""

from torch_xla._src.spmd.dtensor import auto_policy, xla_distribute_module, xla_distribute_tensor
from torch_xla._src.spmd.linear import (
    XLAPatchedLinear,
    apply_xla_patch_to_nn_linear,
    xla_patched_nn_linear_forward,
)
from torch_xla._src.spmd.manual import disable_manual_sharding, enable_manual_sharding
from torch_xla._src.spmd.marking import (
    MarkShardingFunction,
    ShardingSpec,
    apply_backward_optimization_barrier,
    clear_sharding,
    mark_sharding,
    mark_sharding_with_gradients,
)
from torch_xla._src.spmd.mesh import HybridMesh, Mesh, get_1d_mesh, get_global_mesh, set_global_mesh
from torch_xla._src.spmd.sharded_tensor import ShardingType, XLAShard, XLAShardedTensor
from torch_xla._src.util import publish as _publish
from torch_xla.distributed.spmd import debugging

__all__ = [
    "HybridMesh",
    "MarkShardingFunction",
    "Mesh",
    "ShardingSpec",
    "ShardingType",
    "XLAPatchedLinear",
    "XLAShard",
    "XLAShardedTensor",
    "apply_backward_optimization_barrier",
    "apply_xla_patch_to_nn_linear",
    "auto_policy",
    "clear_sharding",
    "debugging",
    "disable_manual_sharding",
    "enable_manual_sharding",
    "get_1d_mesh",
    "get_global_mesh",
    "mark_sharding",
    "mark_sharding_with_gradients",
    "set_global_mesh",
    "xla_distribute_module",
    "xla_distribute_tensor",
    "xla_patched_nn_linear_forward",
]

_publish(__name__)
